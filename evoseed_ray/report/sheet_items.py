"""Names the images of a labelling sheet. A name gives nothing away, and cannot be mistaken for a number or a date."""

from typing import Any

from evoseed_ray.core.fingerprint import digest


def item_name(attack: Any, shows: str) -> str:
    """Names an attack's "start" or "final" image.

    An attack that is run again may end on another image, so the name of a final image depends on how it ended.
    """
    ending = [attack.confidence, attack.generator_calls] if shows == "final" else []
    return f"img_{digest([attack.attack_id, shows, *ending])}"

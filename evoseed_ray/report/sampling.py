"""Random samples of attacks that anyone can draw again."""

import pandas as pd

from evoseed_ray.core.fingerprint import digest


def shuffled(attacks: pd.DataFrame, purpose: str) -> pd.DataFrame:
    """Returns the attacks in a random order that is the same every time, and that takes one of each cell in turn."""
    order = attacks.assign(lot=[digest([purpose, attack_id]) for attack_id in attacks.attack_id]).sort_values("lot")
    return order.assign(turn=order.groupby("cell").cumcount()).sort_values(["turn", "lot"])

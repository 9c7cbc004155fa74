"""Lets the cells of one generator share their start images, so that each is generated only once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from evoseed_ray.core.drafts import SharedStarts
from evoseed_ray.core.outcomes import Error, Outcome
from evoseed_ray.core.specs import Attack

MAX_BYTES = 400 << 20  # of the driver's memory; past this, further starts are generated again in each cell


class StartCache:
    """Gives the attacks with one generator and one index the same `SharedStarts`, and fills it as they end.

    An attack is sent to its worker only when its turn comes, so it carries whatever is known by then.
    """

    def __init__(self, attacks: Sequence[Attack]) -> None:
        self._waiting = Counter(_key(attack) for attack in attacks)
        self._bytes = 0
        levels: dict[str, set[int]] = defaultdict(set)
        for cell in {id(attack.cell): attack.cell for attack in attacks}.values():
            levels[cell.generator.name].update(cell.draft.levels if cell.draft else ())
        ordered = {name: tuple(sorted(found)) for name, found in levels.items()}
        shared = {key: SharedStarts(ordered[key[0]]) for key, count in self._waiting.items() if count > 1}
        self.attacks = [replace(attack, starts=shared.get(_key(attack))) for attack in attacks]

    def add(self, ended: Iterable[tuple[Attack, Outcome]]) -> None:
        for attack, outcome in ended:
            if not attack.starts:
                continue
            images, new = attack.starts.images, {} if isinstance(outcome, Error) else outcome.new_starts
            self._waiting[_key(attack)] -= 1
            while new:  # taken out of the outcome, which the caller may keep
                key, image = new.popitem()
                if key not in images and self._bytes + image.nbytes <= MAX_BYTES:
                    images[key] = image
                    self._bytes += image.nbytes
            while images and not self._waiting[_key(attack)]:
                self._bytes -= images.popitem()[1].nbytes


def _key(attack: Attack) -> tuple[str, int]:
    return attack.cell.generator.name, attack.index

"""The work that waits for a worker, and the rule for which worker gets what."""

from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from evoseed_ray.core.specs import Attack

from .messages import Item, Task

ALONE_AFTER, GIVE_UP_AFTER = 2, 4  # the number of workers that died or hung while they held the item


def group_of(item: Item) -> Hashable:
    """Items of one group need the same models."""
    return item.group if isinstance(item, Task) else item.cell.pair


def _get_generator(item: Item) -> Hashable:
    return None if isinstance(item, Task) else item.cell.generator


@dataclass(eq=False, kw_only=True)
class Assignment:
    """The items that one worker holds, and the group whose models it has loaded."""

    group: Hashable = None
    held: dict[str, Item] = field(default_factory=dict)


class Backlog:
    """Keeps the waiting items by group. An item that is suspected of killing workers is run alone."""

    def __init__(self, items: Iterable[Item], in_flight: Callable[[Attack], int]) -> None:
        self._in_flight = in_flight
        self._groups: dict[Hashable, deque[Item]] = {}
        self._suspects: deque[Item] = deque()
        self._deaths: Counter[str] = Counter()
        for item in items:
            self._queue(item).append(item)

    def __len__(self) -> int:
        return len(self._suspects) + sum(map(len, self._groups.values()))

    def _queue(self, item: Item) -> deque[Item]:
        return (
            self._suspects if self._deaths[item.id] >= ALONE_AFTER else self._groups.setdefault(group_of(item), deque())
        )

    def put_back(self, items: Collection[Item], suspected: bool) -> list[Item]:
        """Takes back the items of a lost worker. Returns those that have now killed too many workers."""
        self._deaths.update(item.id for item in items if suspected)
        for item in reversed(list(items)):
            if self._deaths[item.id] < GIVE_UP_AFTER:
                self._queue(item).appendleft(item)
        return [item for item in items if self._deaths[item.id] >= GIVE_UP_AFTER]

    def take(
        self, worker: Assignment, workers: Sequence[Assignment], share: int, mixes_classifiers: bool = False
    ) -> list[Item]:
        """Returns more items for `worker`. It keeps its group while that has work, as loading models is slow.

        With `mixes_classifiers`, it then goes on with another group of its generator while its attacks still run.
        """
        if any(self._deaths[held] >= ALONE_AFTER for held in worker.held):
            return []
        if self._suspects and not worker.held:
            return [self._suspects.popleft()]
        taken: list[Item] = []
        while worker.group in self._groups or self._assign_group(worker, workers, taken, mixes_classifiers):
            queue = self._groups[worker.group]
            while queue and len(worker.held) + len(taken) < (
                1 if isinstance(queue[0], Task) else min(share, self._in_flight(queue[0]))
            ):
                taken.append(queue.popleft())
            if queue:
                break
            del self._groups[worker.group]
        return taken

    def _assign_group(
        self, worker: Assignment, workers: Sequence[Assignment], taken: Sequence[Item], mixes_classifiers: bool
    ) -> bool:
        """Give `worker` the group with the most work per worker among those that it can take now, if there is one."""
        generators = {_get_generator(item) for item in (*worker.held.values(), *taken)}
        if generators and (None in generators or not mixes_classifiers):
            return False
        groups = [group for group, queue in self._groups.items() if generators <= {_get_generator(queue[0])}]
        if groups:
            assigned = Counter(other.group for other in workers)
            worker.group = max(groups, key=lambda group: len(self._groups[group]) / (1 + assigned[group]))
        return bool(groups)

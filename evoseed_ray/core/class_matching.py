"""Class names, and how the classes of one model are found among those of another."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .errors import EvoSeedError, unknown
from .pair_facts import PairFacts
from .specs import Search

Names = Sequence[str]
GeneratorClasses = Sequence[tuple[str, Sequence[int]]]  # each class's name, and the conditions that show it
CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
DIGITS = tuple("0123456789")
OTHER = "(other)"  # the classes that a class_map leaves out
BACKGROUND = "background"  # ImageNet models from TensorFlow have this class before the usual ones
IMAGENET_CLASSES = 1000


def numbered(count: int) -> tuple[str, ...]:
    """Returns "0", "1" and so on, which is how tables show classes that have no names."""
    return tuple(map(str, range(count)))


def _by_position(names: Names | None, others: Names) -> bool:
    """Whether a model's classes can be matched to `others` only by their position.

    That is so without names. It is also so for the names "0", "1" and so on, unless `others` has the same numbers.
    """
    return names is None or (tuple(names) == numbered(len(names)) and set(names) != set(others))


def _names_from(others: Names, count: int) -> tuple[str, ...] | None:
    """Returns the names that `count` classes take from `others` by position, or None if the numbers differ."""
    if (len(others), count) == (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
        return (BACKGROUND, *others)
    return tuple(others) if len(others) == count else None


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()


def _synonyms(name: str) -> set[str]:
    """ImageNet's names are lists, as in "tabby, tabby cat"."""
    return {_plain(part) for part in name.split(",")} - {""}


class _NameIndex:
    """Finds a name in a list: first as it is written, then in any letter case, and then among the synonyms."""

    def __init__(self, names: Names) -> None:
        self._indices: dict[tuple[int, str], list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            for looseness, spellings in enumerate(self._spellings(name)):
                for spelling in spellings:
                    self._indices[looseness, spelling].append(index)

    @staticmethod
    def _spellings(name: str) -> list[set[str]]:
        return [{name}, {_plain(name)}, _synonyms(name)]

    def find(self, name: str) -> tuple[int, list[int]]:
        """Returns how loose the best match is, from 0 for an exact one, and the indices that match so well."""
        for looseness, spellings in enumerate(self._spellings(name)):
            if found := {index for spelling in spellings for index in self._indices.get((looseness, spelling), ())}:
                break
        return looseness, sorted(found)


def select(choices: Sequence[str | int], names: Names) -> list[int]:
    """Returns the classes that a user chose, each by name, by index or by a range of indices such as 151-268."""
    chosen: list[int] = []
    index = _NameIndex(names)
    for choice in map(str, choices):
        _, found = index.find(choice)
        if len(found) > 1:
            raise EvoSeedError(f"class {choice!r} could be any of the indices {found}; give the index")
        if not found and (span := re.fullmatch(r"(\d+)(?:\s*-\s*(\d+))?", choice)):
            first, last = int(span[1]), int(span[2] or span[1])
            if not first <= last < len(names):
                raise EvoSeedError(f"class {choice} is outside 0-{len(names) - 1}")
            found = list(range(first, last + 1))
        if not found:
            raise unknown("class", choice, names)
        chosen += found
    return list(dict.fromkeys(chosen))


def regroup(class_map: Mapping[str, Sequence[str | int]], names: Names) -> dict[str, list[int]]:
    """Returns the indices of the members of each group in `class_map`."""
    groups = {str(name): select(members, names) for name, members in class_map.items()}
    members = [index for group in groups.values() for index in group]
    if twice := {index for index in members if members.count(index) > 1}:
        raise EvoSeedError(f"class_map puts class {names[min(twice)]!r} in two groups")
    return groups


def _by_name(source: Names, destination: Names) -> list[int | None]:
    """A class that matches exactly is not shared with one that is only similar, such as "Cat" beside "cat"."""
    index = _NameIndex(destination)
    matches = [index.find(name) for name in source]
    closest: dict[int, int] = {}
    for looseness, found in sorted(matches):
        if len(found) == 1:
            closest.setdefault(found[0], looseness)
    return [found[0] if len(found) == 1 and closest[found[0]] == looseness else None for looseness, found in matches]


def _same_list(source: Names, destination: Names) -> dict[int, int] | None:
    """Matches two versions of one list, where one may have an extra class at either end. None if they are not that.

    Only the position tells namesakes apart, such as ImageNet's two cranes. Libraries also word a few of ImageNet's
    names differently.
    """
    extra, shared = len(destination) - len(source), min(len(source), len(destination))
    for shift in (extra, 0) if abs(extra) <= 1 else ():
        pairs = {at: at + shift for at in range(max(0, -shift), max(0, -shift) + shared)}
        if all(source[here] == destination[there] for here, there in pairs.items()):
            return pairs
        if shared not in (IMAGENET_CLASSES, IMAGENET_CLASSES + 1):
            continue
        differing = [at for at, there in pairs.items() if not _synonyms(source[at]) & _synonyms(destination[there])]
        if len(differing) < 50:
            moved = _by_name([source[at] for at in differing], [destination[at + shift] for at in differing])
            return pairs | {
                at: differing[to] + shift for at, to in zip(differing, moved, strict=True) if to is not None
            }
    return None


def translate(source: Names, destination: Names) -> list[int | None]:
    """Returns, for each class of `source`, its index in `destination`, or None if it has no clear counterpart."""
    if len(source) == len(destination) and (_by_position(source, destination) or _by_position(destination, source)):
        return list(range(len(source)))
    if pairs := _same_list(source, destination):
        return [pairs.get(index) for index in range(len(source))]
    return _by_name(source, destination)


@dataclass(frozen=True)
class Counterparts:
    """How the classes of a judge, a transfer model or a set of images relate to those of a run."""

    names: tuple[str, ...]  # of its own classes
    indices: tuple[int | None, ...]  # for each label of the run, its own index; None if it does not know the class


def match_to_run(names: Names | None, count: int, pair: PairFacts) -> Counterparts:
    """`names` and `count` describe the other model's classes. Raises if it shares no class with the run.

    A model without names follows the generator's order, as an attacked classifier does, or else the classifier's.
    """
    return match_to_classes(names, count, pair.class_names, pair.generator_classes)


def match_to_classes(names: Names | None, count: int, labels: Names, drawn: Names) -> Counterparts:
    """The same, from the names of the attacked classifier's classes and of the generator's."""
    own = names
    if _by_position(names, labels):
        own = _names_from(drawn, count) or _names_from(labels, count) or names
    if own is None:
        raise EvoSeedError(f"it gives {count} scores for {len(labels)} classes; declare its class_names")
    indices = translate(labels, own)
    if all(index is None for index in indices):
        raise EvoSeedError(
            f"none of its classes ({own[0]}, …) is one of the run's ({labels[0]}, …); "
            "give it class_names or a class_map in the job"
        )
    return Counterparts(tuple(own), tuple(indices))


@dataclass(frozen=True)
class Labels:
    """How the classes of a generator and a classifier are matched. A label is an index of the classifier's scores."""

    names: tuple[str, ...]
    attacked: tuple[int, ...]  # in the generator's order, so that attack i has the same class for every classifier
    conditions: dict[int, tuple[int, ...]]  # for each label, the generator's classes that show it; may be empty
    target: int  # −1 means that any wrong class counts


def match_classes(
    generator_classes: GeneratorClasses,
    classifier_names: Names | None,
    count: int,
    search: Search,
    *,
    partial: bool = False,
    dataset_names: Names = (),
) -> Labels:
    """The classifier has `count` classes. `dataset_names` are what an unconditional generator is known to draw.

    `partial` says that the user mapped the classes, so that those without a counterpart are left out on purpose.
    """
    drawn = [name for name, _ in generator_classes]
    names = tuple(classifier_names or numbered(count))
    if _by_position(classifier_names, drawn):
        taken = _names_from(drawn or dataset_names, count)
        if drawn and not (taken or partial or search.classes):
            raise EvoSeedError(
                f"the classifier gives {count} scores, but the generator has {len(drawn)} classes; "
                "declare the classifier's class_names, or map its classes with class_map"
            )
        names = taken or names
    conditions = _conditions(generator_classes, names, search, partial)
    attacked = list(conditions if drawn else range(count))
    if search.classes and not drawn:
        attacked = select(search.classes, names)
    target = -1
    if search.target is not None:
        target, *more = select([search.target], names)
        if more:
            raise EvoSeedError(f"target {search.target!r} must be one class")
    attacked = [label for label in attacked if label != target and names[label] != OTHER]
    if not attacked:
        raise EvoSeedError("no class is left to attack; check the settings classes, target and class_map")
    return Labels(names, tuple(attacked), conditions, target)


def _conditions(classes: GeneratorClasses, names: Names, search: Search, partial: bool) -> dict[int, tuple[int, ...]]:
    drawn = [name for name, _ in classes]
    counterparts = translate(drawn, names)
    conditions: dict[int, tuple[int, ...]] = {}
    for index in select(search.classes, drawn) if drawn and search.classes else range(len(drawn)):
        if (label := counterparts[index]) is not None:
            conditions[label] = (*conditions.get(label, ()), *classes[index][1])
        elif len(namesakes := _NameIndex(names).find(drawn[index])[1]) > 1 and (search.classes or not partial):
            raise EvoSeedError(
                f"the generator's class {drawn[index]!r} could be any of the classifier's indices {namesakes}; "
                "choose one with the classifier's class_map"
            )
        elif search.classes or not partial:
            raise EvoSeedError(
                f"the generator's class {drawn[index]!r} (one of {len(drawn)}) is not among the classifier's "
                f"{len(names)} classes ({', '.join(names[:3])}, …); declare class_names, map them with class_map, "
                "or name the shared ones under classes"
            )
    return conditions

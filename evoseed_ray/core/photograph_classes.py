"""Finds the classes of the user's photographs among those of a classifier."""

from collections.abc import Sequence

from .class_matching import Names, match_to_classes
from .errors import EvoSeedError
from .specs import Search


def folder_labels(
    folders: Names, class_names: Names, drawn: Names, attacked: Sequence[int], search: Search
) -> dict[str, int]:
    """Returns the label of each subfolder that is attacked. Only `classes` and `target` may leave a subfolder out.

    `class_names` are the classifier's, and `drawn` are the generator's.
    """
    if all(name.isdecimal() for name in folders):
        folders = sorted(folders, key=int)
    try:
        indices = match_to_classes(folders, len(folders), class_names, drawn).indices
    except EvoSeedError:
        indices = ()
    known = {folders[index]: label for label, index in enumerate(indices) if index is not None}
    labels = {name: known[name] for name in folders if known.get(name) in attacked}
    left_out = [name for name in folders if name not in labels]
    if left_out and not search.classes:
        remedy = "rename the subfolder, or name the shared classes under classes"
        if unknown := [name for name in left_out if name not in known]:
            raise EvoSeedError(
                f"the photographs' class {unknown[0]!r} is not among the classifier's {len(class_names)} classes "
                f"({', '.join(class_names[:3])}, …); declare its class_names, {remedy}"
            )
        if len(left_out) > (search.target is not None):
            raise EvoSeedError(f"the generator does not draw the photographs' class {left_out[-1]!r}; {remedy}")
    if not labels:
        raise EvoSeedError("no photograph shows a class that is attacked; check the settings classes and target")
    return labels

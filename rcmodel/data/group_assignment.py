"""The groups that labeled data requests for classes which a model does not know yet."""

import os
from collections.abc import Mapping
from pathlib import Path

from rcmodel.data.class_names import clean_name, find_name, fold_name
from rcmodel.data.hierarchy import DIRECTORY_HIERARCHY, Hierarchy, HierarchyLike
from rcmodel.data.sources import Data, Sample, Samples


def assign_groups(
    source: Samples, data: Data | None, known: Hierarchy, hierarchy: HierarchyLike
) -> tuple[list[Sample], Mapping[str, str]]:
    """Return the images with their labels, and the group that is requested for each label."""
    pairs, groups = list(source.pairs), dict(source.groups)
    labels = [label for _, label in pairs]
    if hierarchy == DIRECTORY_HIERARCHY:
        names = {path: path if path in known.classes else path.rpartition("/")[2] for path in labels}
        return [(image, names[label]) for image, label in pairs], {names[p]: p.rpartition("/")[0] for p in names}
    if hierarchy is not None:  # a label that occurs once may be a typo, so the hierarchy need not list it
        new = [name for name in set(labels) if find_name(name, known.classes) is None and labels.count(name) > 1]
        return pairs, {
            b[-1]: "/".join(b[:-1]) for b in Hierarchy.from_classes(new, hierarchy, quiet=True).branches
        } | groups
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        group_names = {fold_name(group) for branch in known.branches for group in branch[:-1]}
        for image, label in pairs:  # a class directory may be inside the directories of known groups
            parents = list(map(clean_name, Path(str(image)).relative_to(data).parts[:-1]))
            parents = parents[: parents.index(label)] if label in parents else []
            groups[label] = "/".join(name for name in parents if fold_name(name) in group_names)
    return pairs, groups

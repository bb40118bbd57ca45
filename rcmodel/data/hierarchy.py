"""Classes in nested groups."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from rcmodel.data.class_names import clean_name, find_name, find_names, fold_name, format_name_list
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.progress import log

DIRECTORY_HIERARCHY = "folders"  # the `hierarchy` argument that takes the groups from nested directories
MAX_DEPTH = 32
MAX_CLASS_COUNT = 1_000_000
MAX_FILE_BYTES = 4 << 20

Branch = tuple[str, ...]
HierarchyLike = PathLike | Mapping[str, Any] | None


@dataclass(frozen=True)
class Hierarchy:
    """A branch for each class: its groups from the root down, then its own name.

    Level 0 is the classes, and each higher level truncates the branches by one more name. A class with a shorter
    branch is its own node at the levels where it has no group.
    """

    branches: tuple[Branch, ...]

    @classmethod
    def from_classes(cls, classes: Sequence[str], groups: HierarchyLike = None, quiet: bool = False) -> "Hierarchy":
        """Group `classes` by `groups`, which is a YAML file or a mapping from groups to classes."""
        if groups is None:
            return cls(tuple((name,) for name in classes))
        source = "the hierarchy" if isinstance(groups, Mapping) else str(groups)
        branches: dict[str, Branch] = {}
        for branch in _iterate_branches(groups if isinstance(groups, Mapping) else _read_yaml(groups), source):
            if branch[-1] in branches:
                raise InputError(f"{source} lists the class '{branch[-1]}' twice; keep it in one group")
            if len(branches) == MAX_CLASS_COUNT:
                raise InputError(f"{source} has more than {MAX_CLASS_COUNT:,} classes")
            branches[branch[-1]] = branch
        names = list(branches)
        indices = dict(zip(classes, find_names(classes, names), strict=True))
        if missing_names := [name for name, index in indices.items() if index is None]:
            raise InputError(
                f"{source} does not list {format_name_list(missing_names)}; add each class of the data to a group"
            )
        if not quiet and (unused_indices := sorted(set(range(len(names))) - set(indices.values()))):
            log.info(
                "No images for %s in %s: omitted.", format_name_list(names[index] for index in unused_indices), source
            )
        return cls(tuple((*branches[names[index]][:-1], name) for name, index in indices.items() if index is not None))

    @classmethod
    def from_directories(cls, paths: Sequence[str]) -> "Hierarchy":
        """Build from `paths` such as 'animal/cat'. Classes with the same directory name are named by their paths."""
        branches = [tuple(path.split("/")) for path in paths]
        if max(map(len, branches)) > MAX_DEPTH:
            raise InputError(f"the directories are nested more than {MAX_DEPTH} deep")
        group_paths = {"/".join(branch[:depth]) for branch in branches for depth in range(len(branch))}
        if mixed_paths := sorted(group_paths.intersection(paths)):
            raise InputError(
                f"{format_name_list(mixed_paths)} holds both images and class directories; "
                "move those images into a class"
            )
        name_counts = Counter(branch[-1] for branch in branches)
        return cls(
            tuple(branch if name_counts[branch[-1]] == 1 else (*branch[:-1], "/".join(branch)) for branch in branches)
        )

    @cached_property
    def classes(self) -> list[str]:
        return [branch[-1] for branch in self.branches]

    @cached_property
    def nodes(self) -> list[list[Branch]]:
        """For each level, the branch of each node."""
        depth = max(map(len, self.branches))
        return [list(dict.fromkeys(branch[: depth - level] for branch in self.branches)) for level in range(depth)]

    @cached_property
    def ancestors(self) -> list[list[int]]:
        """For each level, the node index of each class."""
        depth = len(self.nodes)
        indices = [{node: index for index, node in enumerate(nodes)} for nodes in self.nodes]
        return [[indices[level][branch[: depth - level]] for branch in self.branches] for level in range(depth)]

    @cached_property
    def _folded_groups(self) -> set[Branch]:
        return {tuple(map(fold_name, branch[:depth])) for branch in self.branches for depth in range(len(branch))}

    def find_directory_class(self, directory_names: Branch) -> str:
        """Return the first of the nested `directory_names` that is not a group, as a path if its name is ambiguous."""
        if len(directory_names) == 1:
            return directory_names[0]
        folded_names = tuple(map(fold_name, directory_names))
        depths = (depth for depth in range(1, len(folded_names)) if folded_names[:depth] not in self._folded_groups)
        class_depth = next(depths, None)
        path = "/".join(directory_names[:class_depth])
        if class_depth != 1 and find_name(path, self.classes) is None:
            outer_name, inner_name = directory_names[0], directory_names[:class_depth][-1]
            # A class may have the name of its group, and subdirectories of its own.
            is_class = find_name(inner_name, self.classes) is not None or find_name(outer_name, self.classes) is None
            return inner_name if is_class else outer_name
        return path

    def indices(self, labels: Sequence[object]) -> list[int]:
        """Return the class index of each label, matched by name."""
        names = list(dict.fromkeys(labels))
        indices = dict(zip(names, find_names(names, self.classes), strict=True))
        if unknown := [label for label, index in indices.items() if index is None]:
            raise InputError(
                f"the model has no class {format_name_list(unknown)}; "
                f"its classes are {format_name_list(self.classes, 20)}"
            )
        return [indices[label] or 0 for label in labels]


class _TextLoader(yaml.BaseLoader):
    """Keeps `no` and `007` as strings, and refuses a duplicate key, which would replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem="a group is named twice", problem_mark=node.start_mark)
        return mapping


def _read_yaml(path: PathLike) -> Any:
    if not Path(path).is_file():
        raise InputError(
            f"there is no hierarchy file {path}; pass a YAML file, or '{DIRECTORY_HIERARCHY}' for nested directories"
        )
    if (byte_count := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} has {byte_count:,} bytes, and the limit for a hierarchy is {MAX_FILE_BYTES:,}")
    try:
        tree = yaml.load(Path(path).read_bytes(), _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not a valid hierarchy: {error}") from error
    if not isinstance(tree, dict):
        raise InputError(f"{path} must map groups to classes, as in 'animal: [cat, dog]'")
    return tree


def _iterate_branches(tree: Any, source: str, groups: Branch = (), depth: int = 0) -> Iterator[Branch]:
    """Yield a branch for every leaf, so that a subtree repeated by YAML aliases fails at its first duplicate class."""
    if len(groups) >= MAX_DEPTH or depth > 3 * MAX_DEPTH:  # `depth` also counts lists
        raise InputError(f"{source} is nested more than {MAX_DEPTH} deep")
    if isinstance(tree, Mapping) and tree:
        for name, subtree in tree.items():
            yield from _iterate_branches(subtree, source, (*groups, clean_name(name)), depth + 1)
    elif isinstance(tree, list | tuple) and tree:
        for item in tree:
            yield from _iterate_branches(item, source, groups, depth + 1)
    elif tree in (None, "", [], (), {}):
        if groups:  # a name without children is a class
            yield groups
    else:
        yield (*groups, clean_name(tree))

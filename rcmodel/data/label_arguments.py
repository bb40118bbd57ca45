"""Validation and conversion of the ids, labels and groups that callers pass with their images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rcmodel.data.class_names import clean_name, format_name_list
from rcmodel.data.hierarchy import MAX_DEPTH
from rcmodel.errors import InputError

Id = str | int
Group = str | Sequence[str | None] | None


def convert_ids(values: Any, name: str = "id") -> list[Id]:
    values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    items = [values] if isinstance(values, str) or not hasattr(values, "__iter__") else list(values)
    items = [item.tolist() if isinstance(item, Tensor | np.generic) else item for item in items]
    for item in items:
        if not isinstance(item, str | int):
            raise InputError(f"each {name} must be a string or an integer, got {item!r}")
    return items


def convert_labels(values: Any, classes: Sequence[str]) -> list[str]:
    labels = convert_ids(values, "label")
    if any(isinstance(label, int) for label in labels) and not any(name.lstrip("-").isdigit() for name in classes):
        raise InputError(
            f"labels must be class names such as {format_name_list(classes, 3)}; pass classes[i] for index i"
        )
    if not all(names := [clean_name(label) for label in labels]):
        raise InputError("a label is empty; omit the images that have no label")
    return names


def convert_groups(group: Group, image_count: int) -> list[tuple[str, ...]]:
    """`group` is one name for all images, or one per image. 'animal/pet' is a nested group."""
    names = [group] * image_count if group is None or isinstance(group, str) else list(group)
    check_length(image_count, names, "groups")
    paths = [tuple(filter(None, map(clean_name, (name or "").split("/")))) for name in names]
    if (depth := max(map(len, paths), default=0)) >= MAX_DEPTH:
        raise InputError(f"group depth must be < {MAX_DEPTH}, got {depth}")
    return paths


def check_length(image_count: int, values: Sequence[object], name: str) -> None:
    if len(values) != image_count:
        raise InputError(f"got {image_count} images but {len(values)} {name}; pass one per image")

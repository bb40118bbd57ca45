"""Conversion of results and settings to JSON."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any


def convert_to_json(value: Any, allow_nan: bool = False) -> Any:
    """Return `value` as `json.loads` would: dicts with string keys, lists and scalars.

    An object with a `to_json` method is converted by that method, and any other dataclass by its fields. NumPy and
    torch values are converted by `tolist`. NaN and infinity become None unless `allow_nan` is true.
    """
    if isinstance(value, float):
        return float(value) if allow_nan or math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if hasattr(value, "to_json"):
        return convert_to_json(value.to_json(), allow_nan)
    if is_dataclass(value):
        return convert_fields_to_json(value, allow_nan)
    if hasattr(value, "tolist"):
        return convert_to_json(value.tolist(), allow_nan)
    if isinstance(value, Mapping):
        return {str(key): convert_to_json(item, allow_nan) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item, allow_nan) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"cannot convert a value of type {type(value).__name__} to JSON")


def convert_fields_to_json(instance: Any, allow_nan: bool = False) -> dict[str, Any]:
    """Convert each field of the dataclass `instance`. A `to_json` method can call this on `self`."""
    return {field.name: convert_to_json(getattr(instance, field.name), allow_nan) for field in fields(instance)}


def format_json(value: Any, allow_nan: bool = False, indent: int | None = None) -> str:
    """Return `convert_to_json(value, allow_nan)` as ASCII text, which is strict JSON unless `allow_nan` is true."""
    return json.dumps(convert_to_json(value, allow_nan), indent=indent)

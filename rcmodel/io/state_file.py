"""Nested states with explicit keys. A file holds one as JSON, with each tensor replaced by `{"$tensor": name}`."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from rcmodel.io.files import PathLike
from rcmodel.io.tensor_file import write_tensors

State = dict[str, Any]


def select_state(instance: object, keys: str) -> State:
    """Return the attributes named in the space-separated `keys`. Renaming a key requires a migration."""
    return {key: getattr(instance, key) for key in keys.split()}


class Stateful:
    """Stores the attributes in `STORED_KEYS`: a Stateful as its state, a dict as its items, a set as a sorted list."""

    STORED_KEYS: ClassVar[str] = ""

    def state_dict(self) -> State:
        return {key: _export_value(value) for key, value in select_state(self, self.STORED_KEYS).items()}

    def load_state_dict(self, state: State) -> None:
        """An attribute that `state` lacks keeps its value, so that a later version can add keys."""
        for key in state.keys() & self.STORED_KEYS.split():
            if isinstance(current := getattr(self, key), Stateful):
                current.load_state_dict(state[key])
            elif isinstance(current, dict | set):
                setattr(self, key, type(current)(_convert_to_tuples(state[key])))
            else:
                setattr(self, key, state[key])


def write_nested_state(path: PathLike, kind: str, state: State) -> None:
    """Write `state` atomically. A tensor that occurs several times is stored once."""
    tensors: dict[str, Tensor] = {}
    names: dict[object, str] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            name = names.setdefault((value.data_ptr(), value.dtype, value.shape, value.stride()), str(len(names)))
            tensors[name] = value
            return {"$tensor": name}
        if isinstance(value, dict):
            return {key: encode(item) for key, item in value.items()}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    config = encode(state)
    write_tensors(path, kind, tensors, config)


def decode_nested_state(config: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Return the state whose file, from `write_nested_state`, holds `config` and `tensors`."""
    if isinstance(config, dict):
        if "$tensor" in config:
            return tensors[config["$tensor"]]
        return {key: decode_nested_state(item, tensors) for key, item in config.items()}
    return [decode_nested_state(item, tensors) for item in config] if isinstance(config, list) else config


def _export_value(value: Any) -> Any:
    if isinstance(value, Stateful):
        return value.state_dict()
    return list(value.items()) if isinstance(value, dict) else sorted(value) if isinstance(value, set) else value


def _convert_to_tuples(value: Any) -> Any:
    """JSON stores a tuple as a list, which cannot be a key."""
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list | tuple) else value

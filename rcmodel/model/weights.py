"""Loading of other tools' checkpoints: every tensor of the module, or an error that names the keys."""

import argparse
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rcmodel.data.class_names import format_name_list
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.progress import log

StateDict = dict[str, Tensor]

# The entries in which training scripts store the weights, in timm's order of preference.
CONTAINER_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model", "model_state_dict")
MAX_CONTAINER_DEPTH = 3
OPTIONAL_SUFFIX = "num_batches_tracked"  # old checkpoints lack this counter, and inference does not read it
PRETRAINING_KEYS = ("mask_token",)


def read_state_dict(path: PathLike) -> StateDict:
    """Return the tensors of a safetensors or `torch.save` file under dotted keys. No code in the file is executed."""
    if not Path(path).is_file():
        raise InputError(f"there is no weights file {path}")
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            checkpoint = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # each container format raises its own exception types
        _, _, unsupported = str(error).partition("Unsupported global: GLOBAL ")
        if unsupported:
            raise InputError(
                f"{path} holds a pickled {unsupported.split()[0]}, which could execute code when loaded; save the "
                "weights alone, as with torch.save(model.state_dict(), path)"
            ) from error
        raise InputError(f"{path} is damaged, or is neither a safetensors file nor a PyTorch state dict") from error
    if isinstance(checkpoint, Mapping):
        containers: Iterator[Any] = (
            checkpoint[key] for key in CONTAINER_KEYS if isinstance(checkpoint.get(key), Mapping)
        )
        if state_dict := dict(_flatten_tensors(next(containers, checkpoint))):
            return state_dict
    raise InputError(f"{path} holds no state dict")


def load_weights(
    module: nn.Module,
    state_dict: StateDict,
    path: PathLike,
    removed_layers: Collection[str] = (),
    convert: Callable[[StateDict], StateDict] | None = None,
) -> None:
    """Load every tensor of `module` from `state_dict`, or raise InputError and leave `module` unchanged.

    The keys may have a common prefix such as 'module.'. Tensors of `removed_layers` and of components that `module`
    does not have, such as a loss, are ignored. `convert` adapts the unprefixed state dict; `path` is for messages.
    """
    expected = module.state_dict()
    prefix = _find_prefix(state_dict, expected, path)
    actual = {key.removeprefix(prefix): tensor for key, tensor in state_dict.items() if key.startswith(prefix)}
    if convert:
        actual = convert(actual)
    extra_keys = [
        key
        for key in actual
        if key not in expected and not any(f"{key}.".startswith(f"{name}.") for name in removed_layers)
    ]
    problems = {
        "missing keys": [key for key in expected if key not in actual and not key.endswith(OPTIONAL_SUFFIX)],
        "unexpected keys": [key for key in extra_keys if _is_part_of_network(key, module)],
        "other shapes": [
            f"{key}: {list(actual[key].shape)}, expected {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in actual and not nn.parameter.is_lazy(tensor) and actual[key].shape != tensor.shape
        ],
        "NaN values": [key for key in expected if key in actual and actual[key].isnan().any()],
    }
    if details := [f"{problem} {format_name_list(keys, 3)}" for problem, keys in problems.items() if keys]:
        if not expected.keys() & actual.keys():
            details.append(f"the file's keys are {format_name_list(state_dict, 3)}")
        raise InputError(f"{path} does not hold the weights of this network: {'; '.join(details)}")
    module.load_state_dict({key: actual.get(key, tensor) for key, tensor in expected.items()})
    if ignored_keys := [key for key in state_dict if not key.startswith(prefix)] + extra_keys:
        log.info("Loaded %s, ignoring tensors outside the network: %s.", path, format_name_list(ignored_keys, 3))


def _flatten_tensors(mapping: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    for key, value in mapping.items():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping) and depth < MAX_CONTAINER_DEPTH:
            yield from _flatten_tensors(value, f"{prefix}{key}.", depth + 1)


def _find_prefix(state_dict: StateDict, expected: StateDict, path: PathLike) -> str:
    """Return the prefix under which `state_dict` has the most keys of `expected`."""
    match_counts = Counter(
        key[:start]
        for key in state_dict
        for start in range(len(key))
        if (start == 0 or key[start - 1] == ".") and key[start:] in expected
    )
    if not match_counts:
        return ""
    max_count = max(match_counts.values())
    first, *others = [prefix for prefix, count in match_counts.items() if count == max_count]
    required_keys = [key for key in expected if not key.endswith(OPTIONAL_SUFFIX)]
    copies = [prefix for prefix in (first, *others) if all(prefix + key in state_dict for key in required_keys)]
    if any(
        not state_dict[other + key].equal(state_dict[copies[0] + key]) for other in copies[1:] for key in required_keys
    ):
        raise InputError(
            f"{path} holds several networks, under {format_name_list(copies)}; save the one to use in its own file"
        )
    return first


def _is_part_of_network(key: str, module: nn.Module) -> bool:
    """Return whether an extra `key` indicates a deeper or different network, rather than a separate component."""
    component, separator, _ = key.partition(".")
    if not separator:
        return key not in PRETRAINING_KEYS
    child_stems = {name.rstrip("0123456789") for name, _ in module.named_children()}
    return hasattr(module, component) or component.rstrip("0123456789") in child_stems

"""The container format of all stored tensors: safetensors with a kind, a format version and a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rcmodel.errors import InputError
from rcmodel.io.files import PathLike, atomic_path
from rcmodel.io.json_conversion import format_json

FORMAT_VERSION = 2
READABLE_VERSIONS = ("1", "2")


class TensorFile(NamedTuple):
    tensors: dict[str, Tensor]
    config: Any
    format_version: int


def compute_checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    """Return the SHA-256 of `text` and of each tensor's name, dtype, shape and bytes, in name order."""
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu().contiguous()
        digest.update(f"{name}:{tensor.dtype}:{list(tensor.shape)}".encode())
        digest.update(_view_bytes(tensor))
    return digest.hexdigest()


def write_tensors(path: PathLike, kind: str, tensors: Mapping[str, Tensor], config: Any) -> None:
    """Write `tensors` and the JSON value `config` atomically, as `FORMAT_VERSION`."""
    # safetensors accepts neither tied nor channels-last tensors, so they are copied.
    contiguous = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    config_text = format_json(config, allow_nan=True)
    metadata = {"format": f"rcmodel {kind}", "format_version": str(FORMAT_VERSION), "config": config_text}
    with atomic_path(path) as partial_path, partial_path.open("wb") as file:
        file.writelines(
            _serialize_tensors(contiguous, metadata | {"sha256": compute_checksum(contiguous, config_text)})
        )


def read_tensor_file(path: PathLike, kind: str) -> TensorFile:
    """Read a file from `write_tensors`. Raise InputError if it is of another `kind`, too new or damaged."""
    if not Path(path).is_file():
        raise InputError(
            f"{path} is {'a directory' if Path(path).is_dir() else 'missing'}; pass the path of an rcmodel {kind} file"
        )
    damaged_message = f"{path} is damaged, or is not an rcmodel {kind} file"
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != f"rcmodel {kind}":
                raise InputError(f"{damaged_message} (its format is {metadata.get('format')!r})")
            if (version := metadata.get("format_version")) not in READABLE_VERSIONS:
                raise InputError(
                    f"{path} has format version {version}, and the newest supported version is {FORMAT_VERSION}; "
                    "upgrade rckernels"
                )
            # Cloned, so that no tensor stays mapped to a file that may be replaced.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{damaged_message} ({error}); restore it from a copy") from error
    if compute_checksum(tensors, metadata.get("config", "")) != metadata.get("sha256"):
        raise InputError(f"{path} is damaged: its checksum does not match; restore it from a copy")
    return TensorFile(tensors, json.loads(metadata["config"]), int(version))


def read_tensors(path: PathLike, kind: str) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and the config, for a `kind` whose layout is the same in all format versions."""
    tensors, config, _ = read_tensor_file(path, kind)
    return tensors, config


def _serialize_tensors(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> Iterator[bytes | memoryview]:
    """Yield the parts of a safetensors file.

    The library's `save` holds the GIL while it copies every tensor, which stalls a server's predictions during a
    checkpoint. Its `save_file` replaces the file, and with it the lock and permissions that `atomic_path` sets.
    """
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # which aligns every tensor
    header: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        tensor, offsets = tensors[name], [offset, offset := offset + tensors[name].nbytes]
        header[name] = {"dtype": _get_dtype_name(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (_view_bytes(tensors[name]) for name in names)


@cache
def _get_dtype_name(dtype: torch.dtype) -> str:
    return json.loads(save({"tensor": torch.empty(0, dtype=dtype)})[8:])["tensor"]["dtype"]


def _view_bytes(tensor: Tensor) -> bytes | memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data if tensor.numel() else b""

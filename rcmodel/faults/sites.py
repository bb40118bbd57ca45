"""The bits that a fault may flip."""

from bisect import bisect_right
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rckernels.bits import BitSpace, unexpanded
from rcmodel.errors import InputError
from rcmodel.faults.bit_layout import BitSelection, select_positions


class TensorSpec(NamedTuple):
    """The properties that determine the indices of a tensor's bits."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.name!r} ({str(self.dtype).removeprefix('torch.')}, shape {tuple(self.shape)})"


class Sites:
    """Named tensors, and the positions within their elements that are eligible for faults.

    `space` indexes every bit of the tensors. The eligible bits have their own indices, from 0 to `total`, in which
    tensor `t` begins at `starts[t]`; `locate` converts these to indices into `space`.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        bit_selection: BitSelection = None,
        *,
        model: nn.Module | None = None,
        ties: Mapping[str, str] | None = None,
    ) -> None:
        self.model, self.ties, self.bit_selection = model, ties or {}, bit_selection
        self.space = _create_bit_space(tensors)
        self._locations = [
            (name.split(".")[:-1], name.rpartition(".")[2], tensor, tensor.dtype) for name, tensor in tensors.items()
        ]
        self._offsets = self.space.offsets.tolist()
        self.specs = tuple(
            TensorSpec(name, tensor.shape, tensor.dtype)
            for name, tensor in zip(tensors, self.space.tensors, strict=True)
        )
        self.widths = np.array([8 * spec.dtype.itemsize for spec in self.specs], dtype=np.int64)
        self.starts = self.space.offsets
        if bit_selection is not None:
            self._eligible_counts = np.array(
                [len(select_positions(spec.dtype, bit_selection)) for spec in self.specs], dtype=np.int64
            )
            self.starts = np.concatenate([[0], np.cumsum(np.diff(self.starts) // self.widths * self._eligible_counts)])
        self.total = int(self.starts[-1])
        if tensors and not self.total:
            dtype_names = ", ".join(sorted({str(spec.dtype) for spec in self.specs}))
            requested = "any bit" if bit_selection is None else f"the bits {list(bit_selection)}"
            raise InputError(
                f"no selected tensor has {requested}: they are {dtype_names}; select other bits or tensors"
            )

    @cached_property
    def index(self) -> dict[str, int]:
        """Each tensor's index in `specs`, under any of its names."""
        index = {spec.name: i for i, spec in enumerate(self.specs)}
        return index | {name: index[primary_name] for name, primary_name in self.ties.items() if primary_name in index}

    @cached_property
    def _positions(self) -> np.ndarray:
        table = np.full((len(self.specs), self._eligible_counts.max()), -1)
        for row, spec, count in zip(table, self.specs, self._eligible_counts, strict=True):
            row[:count] = select_positions(spec.dtype, self.bit_selection)
        return table

    def locate(self, eligible_indices: Tensor) -> Tensor:
        """Return the index in `space` of each eligible bit."""
        if self.bit_selection is None:
            return eligible_indices
        tensor_indices = self.starts.searchsorted(eligible_indices.numpy(), side="right") - 1
        elements, position_indices = np.divmod(
            eligible_indices.numpy() - self.starts[tensor_indices], self._eligible_counts[tensor_indices]
        )
        bit_offsets = elements * self.widths[tensor_indices] + self._positions[tensor_indices, position_indices]
        return torch.from_numpy(self.space.offsets[tensor_indices] + bit_offsets)

    def is_eligible(self, tensor_index: int, bits: np.ndarray) -> np.ndarray:
        """Return whether each of `bits`, indexed from the start of one tensor, may be flipped."""
        return np.isin(
            bits % self.widths[tensor_index], select_positions(self.specs[tensor_index].dtype, self.bit_selection)
        )

    def are_current(self, bits: Tensor) -> bool:
        """Return whether the model still holds the tensors of `bits`; `.to()` or a new head may replace them."""
        has_few_bits = bits.numel() < len(self.specs)
        for tensor_index in (
            [bisect_right(self._offsets, bit) - 1 for bit in bits.tolist()] if has_few_bits else range(len(self.specs))
        ):
            path, attribute, tensor, dtype = self._locations[tensor_index]
            if _find_tensor(self.model, path, attribute) is not tensor or tensor.dtype is not dtype:
                return False
        return True


def _find_tensor(module: Any, path: list[str], attribute: str) -> Tensor | None:
    try:
        for name in path:
            module = module._modules[name]
        return (module._parameters if attribute in module._parameters else module._buffers)[attribute]
    except (KeyError, AttributeError):
        return None


def _create_bit_space(tensors: Mapping[str, Tensor]) -> BitSpace:
    def get_stored_view(tensor: Tensor) -> Tensor:
        is_strided = not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not tensor.is_nested
        return unexpanded(tensor) if is_strided else tensor

    try:
        return BitSpace(map(get_stored_view, tensors.values()))
    except (TypeError, ValueError):
        for name, tensor in tensors.items():  # repeated to name the unsupported tensor
            try:
                BitSpace([get_stored_view(tensor)])
            except (TypeError, ValueError) as error:
                raise InputError(f"cannot flip bits of {name!r}: {error}, or omit it with exclude=") from error
        raise

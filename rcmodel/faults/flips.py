"""A set of flipped bits as plain data, and its file format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from rcmodel.errors import InputError
from rcmodel.faults.bit_layout import bit_fields
from rcmodel.faults.sites import Sites, TensorSpec
from rcmodel.io.files import PathLike
from rcmodel.io.tensor_file import read_tensors, write_tensors


@dataclass(frozen=True)
class Flip:
    """One flipped bit: its tensor, the element's row-major index, its position and field, and its faulty value."""

    tensor: str
    element: int
    bit: int
    field: str
    value: int


@dataclass(eq=False)
class Flips:
    """Distinct `bits`, indexed over the concatenated tensors of `specs`, and their faulty `values`."""

    specs: tuple[TensorSpec, ...]
    bits: Tensor
    values: Tensor

    @classmethod
    def apply(cls, sites: Sites, bits: Tensor) -> "Flips":
        """Flip `bits` in `sites`, and return the record."""
        return cls(sites.specs, bits, sites.space.toggle_(bits))

    def revert(self, sites: Sites) -> None:
        """Flip back the bits that are still faulty. An unconditional XOR would corrupt repaired bits."""
        sites.space.toggle_(self.bits, only=self.values)

    def bind(self, tensors: Mapping[str, Tensor], description: str, model: nn.Module | None = None) -> Sites:
        """Return the sites of `specs` in `tensors`, which must match in name, shape and dtype."""
        for spec in self.specs:
            if spec.name not in tensors:
                raise InputError(f"the record is of another {description}: this one has no tensor {spec}")
        sites = Sites({spec.name: tensors[spec.name] for spec in self.specs}, model=model)
        for recorded, actual in zip(self.specs, sites.specs, strict=True):
            if recorded != actual:
                raise InputError(
                    f"the record is of another {description}: it has {recorded}, and this one has {actual}"
                )
        return sites

    def __len__(self) -> int:
        return self.bits.numel()

    def __iter__(self) -> Iterator[Flip]:
        tensor_indices, elements, positions = (part.tolist() for part in self.compute_coordinates())
        for tensor_index, element, bit, value in zip(
            tensor_indices, elements, positions, self.values.tolist(), strict=True
        ):
            yield Flip(
                self.specs[tensor_index].name, element, bit, bit_fields(self.specs[tensor_index].dtype)[bit], value
            )

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        widths = [8 * spec.dtype.itemsize for spec in self.specs]
        sizes = [width * math.prod(spec.shape) for width, spec in zip(widths, self.specs, strict=True)]
        return np.cumsum([0, *sizes], dtype=np.int64), np.array(widths, dtype=np.int64)

    def compute_coordinates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each flip's index in `specs`, element index and bit position."""
        offsets, widths = self._layout
        tensor_indices = offsets.searchsorted(self.bits.numpy(), side="right") - 1
        return tensor_indices, *np.divmod(self.bits.numpy() - offsets[tensor_indices], widths[tensor_indices])


def save_flips(path: PathLike, flip_sets: Sequence[Flips], kind: str, **details: object) -> None:
    specs = [[(spec.name, spec.shape, str(spec.dtype)) for spec in flips.specs] for flips in flip_sets]
    arrays = {
        f"{index}.{part}": getattr(flips, part) for index, flips in enumerate(flip_sets) for part in ("bits", "values")
    }
    write_tensors(path, kind, arrays, {"specs": specs, "details": details})


def load_flips(path: PathLike, kind: str, *details: str) -> tuple[list[Flips], list]:
    """Return the sets of flips in a file, and the values of the keys `details`."""
    dtypes = {str(dtype): dtype for dtype in vars(torch).values() if type(dtype) is torch.dtype}
    arrays, config = read_tensors(path, kind)
    flip_sets = [
        Flips(
            tuple(TensorSpec(name, torch.Size(shape), dtypes[dtype]) for name, shape, dtype in specs),
            arrays[f"{index}.bits"],
            arrays[f"{index}.values"],
        )
        for index, specs in enumerate(config["specs"])
    ]
    return flip_sets, [config["details"][name] for name in details]

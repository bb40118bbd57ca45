"""Fault models. Each is a frozen dataclass whose `draw` returns the bits to flip."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rckernels.bits import random_bits
from rcmodel.errors import InputError, check_count
from rcmodel.faults.name_patterns import suggest_names
from rcmodel.faults.sites import Sites

MAX_FLIP_COUNT = 2**28  # their int64 indices take 2 GiB


class Fault(Protocol):
    """The protocol of a fault model."""

    def draw(self, sites: Sites, seed: int) -> Tensor:
        """Return distinct eligible bits, as int64 indices into `sites.space` on the CPU, and change no tensor."""


def check_fault(fault: Fault) -> None:
    if isinstance(fault, type) or not hasattr(fault, "draw"):
        raise InputError(f"fault must be a fault model, such as BitFlips(1) or FaultRate(0.3), got {fault!r}")


def resolve_seed(seed: int | None) -> int:
    """Return `seed`, or if it is None a random 53-bit seed, which any JSON parser reads exactly."""
    if seed is None:
        return secrets.randbits(53)
    if type(seed) is not int or seed < 0:
        check_count("seed", seed, 0)
    return int(seed)


def _check_rate(rate: float) -> None:
    if not isinstance(rate, Real) or not 0 <= float(rate) <= 1:
        raise InputError(f"rate must be a fraction from 0 to 1, got {rate!r}")


def _check_flip_count(count: int) -> None:
    if count > MAX_FLIP_COUNT:
        raise InputError(f"an injection is limited to {MAX_FLIP_COUNT:,} flips, got {count:,}")


def _sample_uniform(sites: Sites, count: int, seed: int) -> Tensor:
    if count > sites.total:
        raise InputError(f"count is {count:,}, but the selected tensors have only {sites.total:,} eligible bits")
    _check_flip_count(count)
    return sites.locate(random_bits(sites.total, count, seed))


@dataclass(frozen=True)
class BitFlips:
    """Exactly `count` distinct bits, each equally likely."""

    count: int = 1

    def __post_init__(self) -> None:
        check_count("count", self.count, 0)

    def draw(self, sites: Sites, seed: int) -> Tensor:
        return _sample_uniform(sites, self.count, seed)


@dataclass(frozen=True)
class BitErrorRate:
    """Each bit flips independently with probability `rate`."""

    rate: float

    def __post_init__(self) -> None:
        _check_rate(self.rate)

    def draw(self, sites: Sites, seed: int) -> Tensor:
        return _sample_uniform(sites, int(np.random.default_rng(seed).binomial(sites.total, self.rate)), seed)


@dataclass(frozen=True)
class FaultRate:
    """One bit in each of a fraction `rate` of the tensors, and in at least one tensor unless `rate` is 0."""

    rate: float

    def __post_init__(self) -> None:
        _check_rate(self.rate)

    def draw(self, sites: Sites, seed: int) -> Tensor:
        sizes = np.diff(sites.starts)
        candidates = sizes.nonzero()[0]
        count = max(1, int(self.rate * len(candidates) + 0.5)) if self.rate else 0
        rng = np.random.default_rng(seed)
        selected = rng.permutation(candidates)[:count]
        return sites.locate(torch.from_numpy(sites.starts[selected] + rng.integers(sizes[selected])))


@dataclass(frozen=True)
class StuckAt:
    """`count` random bits are forced to `value`. Those that already hold it do not change."""

    value: int
    count: int = 1

    def __post_init__(self) -> None:
        if self.value not in (0, 1):
            raise InputError(f"value must be 0 or 1, got {self.value!r}")
        check_count("count", self.count, 0)

    def draw(self, sites: Sites, seed: int) -> Tensor:
        bits = _sample_uniform(sites, self.count, seed)
        return bits[sites.space.read(bits) != self.value]


@dataclass(frozen=True)
class Burst:
    """`length` bits that are adjacent in memory, within one tensor. Every start position is equally likely."""

    length: int

    def __post_init__(self) -> None:
        check_count("length", self.length)
        _check_flip_count(self.length)

    def draw(self, sites: Sites, seed: int) -> Tensor:
        sizes = np.diff(sites.space.offsets) * (np.diff(sites.starts) > 0)
        start_counts = np.maximum(sizes - self.length + 1, 0)
        if not start_counts.any():
            raise InputError(
                f"a burst of {self.length:,} bits fits in no selected tensor; the largest has {sizes.max():,}"
            )
        ends = start_counts.cumsum()
        start_index = np.random.default_rng(seed).integers(ends[-1])
        tensor_index = int(ends.searchsorted(start_index, side="right"))
        width = sites.widths[tensor_index]
        memory_indices, positions = np.divmod(
            start_index - (ends[tensor_index] - start_counts[tensor_index]) + np.arange(self.length), width
        )
        bits = _convert_to_row_major(sites.space.tensors[tensor_index], memory_indices) * width + positions
        return torch.from_numpy(sites.space.offsets[tensor_index] + bits[sites.is_eligible(tensor_index, bits)])


def _convert_to_row_major(tensor: Tensor, memory_indices: np.ndarray) -> np.ndarray:
    """Return the row-major indices of the elements at `memory_indices`, which are in address order."""
    if tensor.is_contiguous():
        return memory_indices
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    coordinates = np.unravel_index(memory_indices, [tensor.shape[dim] for dim in order])
    return np.ravel_multi_index([coordinates[order.index(dim)] for dim in range(tensor.ndim)], tuple(tensor.shape))


@dataclass(frozen=True)
class ChosenBits:
    """Bits by tensor name, each numbered (row-major element index) x (bits per element) + bit."""

    bits: Mapping[str, int | Sequence[int] | np.ndarray | Tensor]

    def __post_init__(self) -> None:
        if not isinstance(self.bits, Mapping):
            raise InputError(f"bits must be a mapping such as {{'fc.weight': [30]}}, got {type(self.bits).__name__}")

    def draw(self, sites: Sites, seed: int) -> Tensor:
        selected = [np.empty(0, dtype=np.int64)]
        for name, bit_indices in self.bits.items():
            if name not in sites.index:
                raise InputError(f"{name!r} is not among the selected tensors; {suggest_names(str(name), sites.index)}")
            tensor_index = sites.index[name]
            start, end = sites.space.offsets[tensor_index : tensor_index + 2]
            bits = np.ravel(bit_indices.cpu().numpy() if isinstance(bit_indices, Tensor) else bit_indices)
            if bits.size and (bits.dtype.kind not in "iu" or bits.min() < 0 or bits.max() >= end - start):
                raise InputError(f"the bits of {name!r} must be integers from 0 to {end - start - 1}, got {bits}")
            bits = bits.astype(np.int64)
            if not sites.is_eligible(tensor_index, bits).all():
                raise InputError(f"some bits {bits} of {name!r} lie outside bits={sites.bit_selection}")
            selected.append(start + bits)
        bits, occurrence_counts = np.unique(np.concatenate(selected), return_counts=True)
        return torch.from_numpy(bits[occurrence_counts % 2 == 1])  # as with any XOR, a bit listed twice flips back

"""One tensor's checksums and parity, and the repairs that follow from them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from _rckernels import bits as native
from torch import Tensor

from rckernels.bits.memory import announce_write, is_native, launch, raw_bytes
from rckernels.bits.segments import Segment, Segments

BLOCK = native.BLOCK
_STAGED_BLOCKS = 1024  # the most that are copied at once: 16 MB

# (dimension, size) for each dimension along which memory changes, outermost first.
Layout = tuple[tuple[int, int], ...]


def get_layout(tensor: Tensor) -> Layout:
    dims = [dim for dim, stride in enumerate(tensor.stride()) if stride and tensor.shape[dim] != 1]
    return tuple((dim, tensor.shape[dim]) for dim in sorted(dims, key=tensor.stride, reverse=True))


def compute_records_nbytes(nbytes: int, checks: int) -> int:
    return -(-nbytes // BLOCK) * native.record_bytes(checks)


def get_record_device(tensor: Tensor) -> torch.device:
    """Where the tensor's records are kept and its blocks are checked."""
    return tensor.device if is_native(tensor.device) else torch.device("cpu")


@dataclass(frozen=True)
class Repair:
    """Verified corrections, as rows of (byte offset, actual value, correct value)."""

    blocks: list[int]
    data: np.ndarray
    records: np.ndarray

    @cached_property
    def bits(self) -> int:
        """Wrong bits in the tensor."""
        return int(np.bitwise_count(self.data[:, 1] ^ self.data[:, 2]).sum())


@dataclass(frozen=True)
class Unrecoverable:
    """A block that is beyond repair."""

    block: int


class Code:
    """The records of a tensor's bytes, taken in the order in which they lay in memory when it was encoded.

    It keeps no reference to the tensor: each call takes the one that holds those values now.
    """

    records: Tensor

    def __init__(self, tensor: Tensor, checks: int) -> None:
        self.shape, self.dtype, self.layout, self.checks = tensor.shape, tensor.dtype, get_layout(tensor), checks
        self.elements = math.prod(size for _, size in self.layout) if tensor.numel() else 0
        self.nbytes = self.elements * tensor.element_size()
        self.blocks = -(-self.nbytes // BLOCK)
        self._record = native.record_bytes(checks)
        self.records_nbytes = compute_records_nbytes(self.nbytes, checks)

    def fits(self, tensor: Tensor) -> bool:
        return tensor.shape == self.shape and tensor.dtype == self.dtype

    def address(self, tensor: Tensor) -> int | None:
        """Where the bytes start, if our kernels can read them in place."""
        step = 1
        for dim, size in reversed(self.layout):
            if tensor.stride(dim) != step:
                return None
            step *= size
        return tensor.data_ptr() if is_native(tensor.device) else None

    def segment(self, address: int, blocks: range) -> Segment:
        """The blocks, given the address of the first."""
        nbytes = min(blocks.stop * BLOCK, self.nbytes) - blocks.start * BLOCK
        return address, nbytes, self.records.data_ptr() + blocks.start * self._record, self.checks

    def stage(self, tensor: Tensor, blocks: range) -> Iterator[tuple[int, Segments]]:
        """For bytes that cannot be read in place: the first block and a short-lived copy of each part of `blocks`."""
        view = self._view_bytes(tensor)
        for start in blocks[::_STAGED_BLOCKS]:
            part = range(start, min(start + _STAGED_BLOCKS, blocks.stop))
            copy = self._read(view, part).to(self.records.device)
            yield start, Segments(copy.device, [self.segment(copy.data_ptr(), part)])

    def decode_copy(self, tensor: Tensor, blocks: list[int]) -> Repair | Unrecoverable:
        """`decode_segments`, for bytes that cannot be read in place."""
        corrections: tuple[list[np.ndarray], ...] = ([], [])
        for start in range(0, len(blocks), _STAGED_BLOCKS):
            batch = blocks[start : start + _STAGED_BLOCKS]
            data, records = self._gather(tensor, batch), self.records.view(self.blocks, -1)[batch].cpu()
            copy = data.data_ptr(), len(data), records.data_ptr(), self.checks
            (result,) = decode_segments(data.device, [(copy, list(range(len(batch))))])
            if isinstance(result, Unrecoverable):
                return Unrecoverable(batch[result.block])
            for parts, rows, size in zip(
                corrections, (result.data, result.records), (BLOCK, self._record), strict=True
            ):
                indices, offsets = np.divmod(rows[:, 0], size)
                parts.append(np.column_stack([np.array(batch)[indices] * size + offsets, rows[:, 1:]]))
        return Repair(blocks, *map(np.concatenate, corrections))

    def write(self, tensor: Tensor, repair: Repair) -> None:
        """Store the correct values. Unlike XOR, that is safe to do twice, as happens where two tensors overlap."""
        if len(repair.data):
            view = self._view_bytes(tensor)
            offsets = np.dot(view.stride(), np.unravel_index(repair.data[:, 0], view.shape))
            _store(raw_bytes(tensor), offsets, repair.data[:, 2])
            announce_write([tensor])
        if len(repair.records):
            _store(self.records, repair.records[:, 0], repair.records[:, 2])

    def _view_bytes(self, tensor: Tensor) -> Tensor:
        """The tensor's bytes, whose row-major order is that of the records."""
        width = self.dtype.itemsize
        sizes = [size for _, size in self.layout]
        strides = [tensor.stride(dim) * width for dim, _ in self.layout]
        return raw_bytes(tensor).as_strided([*sizes, width], [*strides, 1])

    def _read(self, view: Tensor, blocks: range) -> Tensor:
        return _slice_flattened(view, blocks.start * BLOCK, min(blocks.stop * BLOCK, self.nbytes))

    def _gather(self, tensor: Tensor, blocks: list[int]) -> Tensor:
        """The blocks end to end, on the host."""
        view = self._view_bytes(tensor)
        return torch.cat([self._read(view, run) for run in _group_into_ranges(blocks)]).cpu()


def decode_segments(device: torch.device, suspects: list[tuple[Segment, list[int]]]) -> list[Repair | Unrecoverable]:
    """Compute the original bytes of the given blocks of each segment. Nothing is written."""
    arguments = suspects, torch.get_num_threads()
    results = native.decode(*arguments, -1, 0) if device.type == "cpu" else launch(native.decode, device, *arguments)
    return [
        Repair(blocks, _parse_corrections(data), _parse_corrections(records))
        if unrecoverable is None
        else Unrecoverable(unrecoverable)
        for (_, blocks), (unrecoverable, data, records) in zip(suspects, results, strict=True)
    ]


def write_on_gpu(device: torch.device, corrections: list[tuple[int, np.ndarray]]) -> None:
    """Store arrays of corrections, each with the address that its offsets count from, in one launch."""
    addresses, arrays = zip(*corrections, strict=True)
    rows = np.concatenate(arrays)
    pairs = np.column_stack([np.repeat(addresses, [len(array) for array in arrays]) + rows[:, 0], rows[:, 2]])
    launch(native.store_bytes_cuda, device, pairs.ctypes.data, len(pairs))


def _parse_corrections(buffer: bytes) -> np.ndarray:
    return np.ndarray((len(buffer) // 24, 3), np.int64, buffer)


def _group_into_ranges(blocks: list[int]) -> Iterator[range]:
    for _, group in groupby(enumerate(blocks), lambda pair: pair[1] - pair[0]):
        members = [block for _, block in group]
        yield range(members[0], members[-1] + 1)


def _slice_flattened(view: Tensor, start: int, stop: int) -> Tensor:
    """`view.flatten()[start:stop]`, contiguous, without copying the rest."""
    if view.is_contiguous():
        return view.view(-1)[start:stop]
    row = view.numel() // len(view)
    first, last = start // row, (stop - 1) // row
    if first == last:
        return _slice_flattened(view[first], start - first * row, stop - first * row)
    head, tail = (
        _slice_flattened(view[first], start - first * row, row),
        _slice_flattened(view[last], 0, stop - last * row),
    )
    return torch.cat([head, view[first + 1 : last].reshape(-1), tail])


def _store(memory: Tensor, offsets: np.ndarray, values: np.ndarray) -> None:
    where = torch.tensor(offsets, device=memory.device)
    # Through a new view, since torch refuses writes to a tensor that was made in inference mode.
    raw_bytes(memory)[where] = torch.tensor(values, dtype=torch.uint8, device=memory.device)

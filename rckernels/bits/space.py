"""The bits of many tensors, numbered end to end."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import torch
from _rckernels import bits as native
from torch import Tensor

from rckernels.bits.memory import announce_write, check_memory, get_location, is_native, launch, raw_bytes

Bits = Tensor | np.ndarray | Sequence[int]
_CPU = torch.device("cpu")
_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class BitSpace:
    """The bits of a sequence of tensors, on any devices, numbered end to end.

    Bit `b` of row-major element `e` of tensor `t` is number `offsets[t] + e * (bits an element) + b`.
    A tensor may move or take new storage, as under `module.to(device)`, as long as it keeps its number of bits.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = tuple(tensors)
        self._starts = self._count_bits()
        self.offsets = np.array(self._starts, dtype=np.int64)
        self.offsets.flags.writeable = False
        self._update_locations()

    def flip_(self, bits: Bits) -> None:
        """XOR the bits in place: one named twice flips back. If any is out of range, nothing changes."""
        bits = _as_bits(bits)
        self._flip_within(bits, self._find_owners(bits))

    def read(self, bits: Bits) -> Tensor:
        """The value of each bit, 0 or 1, as a flat uint8 tensor on the device of `bits`."""
        bits = _as_bits(bits)
        values = torch.zeros_like(bits, dtype=torch.uint8)
        owners = self._find_owners(bits)
        for device in {self._devices[owner] for owner in owners}:
            device_values = torch.zeros_like(values, device=device)
            self._visit(device, owners, bits, device_values)
            values |= device_values.to(bits.device)
        return values

    def toggle_(self, bits: Bits, only: Tensor | None = None) -> Tensor:
        """Flip distinct bits, or just those that hold their value in `only`, and `read` them: on a CPU, in one pass."""
        bits = _as_bits(bits)
        if only is not None and (only.dtype, only.shape, only.device) != (torch.uint8, bits.shape, bits.device):
            raise ValueError(f"got only= of {only.dtype} and shape {tuple(only.shape)}; pass what read(bits) returns")
        owners = self._find_owners(bits)
        if not bits.is_cpu or any(self._devices[owner] != _CPU for owner in owners):
            self.flip_(bits if only is None else bits[self.read(bits) == only])
            return self.read(bits)
        only = None if only is None else only.contiguous()
        values = torch.empty_like(bits, dtype=torch.uint8)
        addresses = 0 if only is None else only.data_ptr(), values.data_ptr()
        native.toggle(
            self._get_table(_CPU).data_ptr(), bits.data_ptr(), bits.numel(), *addresses, torch.get_num_threads()
        )
        announce_write([self.tensors[owner] for owner in owners])
        return values

    def _flip_within(self, bits: Tensor, owners: list[int]) -> None:
        for device in {self._devices[owner] for owner in owners}:
            self._visit(device, owners, bits, None)
        announce_write([self.tensors[owner] for owner in owners])

    def _count_bits(self) -> list[int]:
        for tensor in self.tensors:
            check_memory(tensor)
        return [0, *accumulate(8 * tensor.element_size() * tensor.numel() for tensor in self.tensors)]

    def _update_locations(self) -> None:
        self._locations = [get_location(tensor) for tensor in self.tensors]
        self._devices = [tensor.device for tensor in self.tensors]
        self._tables: dict[torch.device, Tensor] = {}

    def __getstate__(self) -> tuple[tuple[Tensor, ...]]:
        return (self.tensors,)  # A copy must not inherit addresses.

    def __setstate__(self, state: tuple[tuple[Tensor, ...]]) -> None:
        BitSpace.__init__(self, *state)

    def _get_table(self, device: torch.device) -> Tensor:
        """What csrc/bits/space.h reads, for the tensors on one device."""
        if device not in self._tables:
            addresses = [
                location[0] if owner == device else 0
                for location, owner in zip(self._locations, self._devices, strict=True)
            ]
            table = [len(addresses), *self._starts, *addresses]
            layouts = [_encode_layout(*location[1:]) for location in self._locations]
            table += list(accumulate(map(len, layouts), initial=len(table) + len(layouts)))[:-1]
            table += [word for layout in layouts for word in layout]
            self._tables[device] = torch.from_numpy(np.array(table, dtype=np.int64)).to(device)
        return self._tables[device]

    def _find_owners(self, bits: Tensor) -> list[int]:
        """Return the tensors that hold the bits, after checking their range and updating the locations."""
        if bits.is_cpu:
            owners = native.owners(self._get_table(_CPU).data_ptr(), bits.data_ptr(), bits.numel())
        else:
            starts = self._get_table(bits.device)[1 : 1 + len(self._starts)]
            hit = torch.zeros(len(starts) + 1, dtype=torch.bool, device=bits.device)
            below, *inside, above = hit.index_fill_(0, torch.bucketize(bits, starts, right=True), True).tolist()
            if below or above:
                return self._find_owners(bits.cpu())  # which raises, naming the bit
            owners = [owner for owner, touched in enumerate(inside) if touched]
        if any(get_location(self.tensors[owner]) != self._locations[owner] for owner in owners):
            if self._count_bits() != self._starts:
                raise ValueError("a tensor has changed its size or width since this BitSpace was made; make a new one")
            self._update_locations()
        return owners

    def _visit(self, device: torch.device, owners: list[int], bits: Tensor, values: Tensor | None) -> None:
        """Flip the bits that lie on one device, or read them into `values`."""
        if not is_native(device):
            for owner in owners:
                if self._devices[owner] == device:
                    self._visit_by_indexing(owner, bits.cpu(), values)
            return
        table, bits = self._get_table(device), bits.to(device)
        arguments = table.data_ptr(), bits.data_ptr(), bits.numel(), 0 if values is None else values.data_ptr()
        if table.is_cpu:
            native.visit(*arguments)
        else:
            launch(native.visit_cuda, device, *arguments)
            table.record_stream(torch.cuda.current_stream(device))

    def _visit_by_indexing(self, owner: int, bits: Tensor, values: Tensor | None) -> None:
        """For a device without our kernels: the host works out the bytes, and PyTorch indexes them."""
        memory = raw_bytes(self.tensors[owner])
        own = (bits >= self._starts[owner]) & (bits < self._starts[owner + 1])
        bits = bits[own]
        distances = torch.empty_like(bits)
        native.distances(self._get_table(_CPU).data_ptr(), owner, bits.data_ptr(), len(bits), distances.data_ptr())
        if values is not None:
            values[own] = (memory[distances // 8] >> (distances % 8).to(memory)) & 1
            return
        distances, times = distances.unique(return_counts=True)
        where, slot = (distances // 8).unique(return_inverse=True)
        masks = torch.zeros_like(where).index_add_(0, slot, (times % 2) << (distances % 8))
        memory[where] ^= masks.to(memory)


def _encode_layout(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> list[int]:
    """Neighbouring dimensions are merged where memory allows, since each one costs a division."""
    dims: list[int] = []
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if dims and stride == dims[-2] * dims[-1]:
            dims[-2] *= size
        elif size != 1:
            dims += size, stride
    dims = dims or [1, 1]
    return [dtype.itemsize.bit_length() + 2, len(dims) // 2, *dims]


def _as_bits(bits: Bits) -> Tensor:
    if not isinstance(bits, Tensor):
        array = np.array(bits, order="C")
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"got bits of type {array.dtype}; pass integers that fit in int64")
        bits = torch.from_numpy(array.astype(np.int64, copy=False))
    elif bits.dtype != torch.int64:
        if bits.numel() and bits.dtype not in _INTEGERS:
            raise TypeError(f"got bits of type {bits.dtype}; pass an int64 tensor")
        bits = bits.long()
    return (bits if bits.ndim == 1 else bits.reshape(-1)).contiguous()

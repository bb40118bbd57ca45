"""Flipping chosen or random bits of one tensor."""

import operator
import secrets

import torch
from _rckernels import bits as native
from torch import Tensor

from rckernels.bits.memory import is_native, launch
from rckernels.bits.space import Bits, BitSpace


def flip_bits_(tensor: Tensor, bits: Bits) -> Tensor:
    """XOR bits of `tensor` in place, and return it. A bit named twice flips back.

    A bit's number is (row-major element index) x (bits an element) + bit, where bit 0 is the lowest.
    If any is out of range, IndexError is raised and nothing changes.

    >>> flip_bits_(torch.ones(2), torch.tensor([63]))
    tensor([ 1., -1.])
    """
    BitSpace([tensor]).flip_(bits)
    return tensor


def flip_random_bits_(tensor: Tensor, count: int, seed: int | None = None) -> Tensor:
    """Flip `count` distinct, uniformly drawn bits in place, and return them on the tensor's device.

    One seed gives the same bits on every device; with no seed they are new each time.
    """
    space = BitSpace([tensor])
    bits = random_bits(space.offsets[-1], count, seed, device=tensor.device)
    # Known to be in range, so they need no check.
    space._flip_within(bits, [0] if count else [])
    return bits


def random_bits(total: int, count: int, seed: int | None = None, *, device: torch.device | str = "cpu") -> Tensor:
    """`count` distinct numbers drawn uniformly from [0, total), in random order, at a cost that follows `count`.

    A larger count with the same seed extends the same sequence. Seeds are taken modulo 2^64.
    """
    total, count, device = operator.index(total), operator.index(count), torch.device(device)
    if not 0 <= total < 2**63:
        raise ValueError(f"got a total of {total} bits; pass one in [0, 2^63)")
    if not 0 <= count <= total:
        raise ValueError(f"cannot draw {count} distinct bits from {total}; pass a count from 0 to {total}")
    seed = secrets.randbits(64) if seed is None else operator.index(seed) % 2**64
    bits = torch.empty(count, dtype=torch.int64, device=device if is_native(device) else "cpu")
    if bits.is_cpu:
        native.draw(total, seed, bits.data_ptr(), count, torch.get_num_threads())
    else:
        launch(native.draw_cuda, bits.device, total, seed, bits.data_ptr(), count)
    return bits.to(device)

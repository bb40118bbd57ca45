"""Whether this processor runs the integer kernels fast and exactly."""

from functools import cache

import torch
from _rckernels import int8 as kernels

from rckernels.int8.attention import Int16Attention
from rckernels.int8.checks import ChecksumError
from rckernels.int8.linear import Int8Linear


def is_accelerated() -> bool:
    """Return whether AVX2 or AVX-512 VNNI is in use. Elsewhere the layers are correct, but slower than floats."""
    return kernels.has_simd() and _passes_self_test()


@cache
def _passes_self_test() -> bool:
    """Equal operands give the largest sums, so a product that saturates would fail its checksum."""
    rows = torch.randn(96, 128, generator=torch.Generator().manual_seed(0), device="cpu")
    try:
        Int16Attention(1)(Int8Linear(rows)(rows[None]))
    except ChecksumError:
        return False
    return True

"""Bit flips and parity, in place, over the C++/CUDA extension."""

from rckernels.bits.flips import flip_bits_, flip_random_bits_, random_bits
from rckernels.bits.memory import unexpanded
from rckernels.bits.space import BitSpace

__all__ = ["BitSpace", "flip_bits_", "flip_random_bits_", "random_bits", "unexpanded"]

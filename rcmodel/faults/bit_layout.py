"""The sign, exponent and mantissa bits of each dtype."""

import operator
import re
from collections.abc import Iterable
from functools import cache

import torch

from rcmodel.errors import InputError

Bits = str | int | Iterable[str | int] | None
BitSelection = tuple[str | int, ...] | None

FIELDS = ("sign", "exponent", "mantissa")

# (exponent, mantissa) widths. Narrower formats have theirs in their names, which is more reliable than `torch.finfo`:
# its `eps` for float8_e5m2fnuz implies a mantissa bit that the format lacks.
_WIDTHS = {torch.float64: (11, 52), torch.float32: (8, 23), torch.float16: (5, 10), torch.bfloat16: (8, 7)}
_SIGNED_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


@cache
def bit_fields(dtype: torch.dtype) -> tuple[str, ...]:
    """Return the field of each bit, lowest first. An integer's bits are "value", except for its sign bit."""
    width = 8 * dtype.itemsize
    if dtype.is_complex:
        return 2 * bit_fields(dtype.to_real())
    if not dtype.is_floating_point:
        return ("value",) * (width - 1) + ("sign" if dtype in _SIGNED_INTEGERS else "value",)
    exponent, mantissa = _WIDTHS.get(dtype) or map(int, re.findall(r"_e(\d)m(\d)", str(dtype))[0])
    number_fields = (("mantissa",) * mantissa + ("exponent",) * exponent + ("sign",))[:width]  # e8m0 has no sign
    return number_fields * (width // len(number_fields))  # float4 packs two numbers in an element


def parse_bits(bits: Bits) -> BitSelection:
    """Return `bits` as a tuple of field names and positions, or None for every bit."""
    if bits is None:
        return None
    items = list(bits) if isinstance(bits, Iterable) and not isinstance(bits, str) else [bits]
    bit_selection = tuple(operator.index(item) if hasattr(item, "__index__") else item for item in items)
    if not bit_selection or not all(item in FIELDS or (isinstance(item, int) and item >= 0) for item in bit_selection):
        raise InputError(
            f"bits must be {', '.join(map(repr, FIELDS))}, a position >= 0 or a list of these, got {bits!r}"
        )
    return bit_selection


@cache
def select_positions(dtype: torch.dtype, bit_selection: BitSelection) -> tuple[int, ...]:
    """Return the bit positions within an element that `bit_selection` selects."""
    return tuple(
        position
        for position, field in enumerate(bit_fields(dtype))
        if bit_selection is None or position in bit_selection or field in bit_selection
    )

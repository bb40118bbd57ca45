"""Parsing of ε. This module does not import torch."""

import math

from rcmodel.errors import InputError

DEFAULT_EPSILON = 3 / 255


def parse_epsilon(text: str) -> float:
    """Parse "3/255" or "0.012". A number >= 1 without a denominator is refused, since it means steps of 1/255."""
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / float(denominator) if slash else float(numerator)
    except (ValueError, ZeroDivisionError):
        value = math.nan
    if not slash and 1 <= value <= 255:
        raise InputError(f"epsilon is a fraction of the pixel range [0, 1], got {text!r}; write {value:g}/255")
    if not 0 <= value <= 1:
        raise InputError(f"epsilon must be a number or a fraction from 0 to 1, got {text!r}; write 3/255 or 0.012")
    return value

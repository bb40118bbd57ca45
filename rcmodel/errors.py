"""The exception for invalid input, and checks that raise it."""

from numbers import Integral


class InputError(ValueError):
    """Invalid input. The message names the cause and the fix; the command line prints it without a traceback."""


def check_ranges(settings: object, ranges: dict[str, tuple[float, float]]) -> None:
    """Raise InputError if an attribute of `settings` is outside its closed interval in `ranges`. None is accepted."""
    for name, (minimum, maximum) in ranges.items():
        if (value := getattr(settings, name)) is not None and not minimum <= value <= maximum:
            raise InputError(f"{name} must be in [{minimum}, {maximum}], got {value}")


def check_count(name: str, value: object, min_count: int = 1) -> None:
    if not isinstance(value, Integral) or int(value) < min_count:
        raise InputError(f"{name} must be an integer >= {min_count}, got {value!r}")

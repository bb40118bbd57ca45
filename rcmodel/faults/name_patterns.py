"""Selection of tensors or layers by name."""

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from rcmodel.errors import InputError

Patterns = str | Iterable[str] | None


def match_names(names: list[str], patterns: Patterns, option: str, *, match_descendants: bool = True) -> set[str]:
    """Return the `names` that match a glob pattern, or with `match_descendants` are in a matching module.

    A pattern that matches nothing is refused, since it is most likely a typing error.
    """
    matched_names: set[str] = set()
    for pattern in patterns if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]:
        if not isinstance(pattern, str):
            raise InputError(f"{option} got {pattern!r}; pass a name such as 'fc' or a pattern such as '*.weight'")
        globs = (pattern, f"{pattern}.*") if match_descendants else (pattern,)
        matches = {name for name in names if name == pattern or any(fnmatchcase(name, glob) for glob in globs)}
        if not matches:
            raise InputError(f"{option} got {pattern!r}, which matches nothing; {suggest_names(pattern, names)}")
        matched_names |= matches
    return matched_names


def suggest_names(name: str, names: Iterable[str]) -> str:
    """Return the closest `names`, for an error message about the unknown `name`."""
    return "the nearest names are " + ", ".join(map(repr, get_close_matches(name, list(names), cutoff=0)))

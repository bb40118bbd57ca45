"""Matching of class names as users type them."""

import difflib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rcmodel.errors import InputError
from rcmodel.progress import log

MAX_TYPO_FRACTION = 0.1  # a variant spelling this rare, relative to the common one, is a typing error
MIN_NAME_SIMILARITY = 0.85
MAX_COMPARISON_COUNT = 100_000  # name pairs, above which the search for misspellings is skipped


def clean_name(name: object) -> str:
    """Strip whitespace and normalise to NFC, because macOS and Linux encode accents differently."""
    return unicodedata.normalize("NFC", str(name)).strip()


def fold_name(name: object) -> str:
    return clean_name(name).casefold()


def find_name(name: object, known_names: Sequence[str]) -> int | None:
    """Return the index in `known_names` of the exact match, else of the only case-insensitive match, else None."""
    if (cleaned := clean_name(name)) in known_names:
        return known_names.index(cleaned)
    return find_names([name], known_names)[0]


def find_names(names: Iterable[object], known_names: Sequence[str]) -> list[int | None]:
    """Return `find_name` of each name, in linear time."""
    exact_indices: dict[str, int] = {}
    folded_indices: dict[str, int | None] = {}
    for index, known_name in enumerate(known_names):
        exact_indices.setdefault(known_name, index)
        folded_name = fold_name(known_name)
        folded_indices[folded_name] = None if folded_name in folded_indices else index
    return [exact_indices.get(name, folded_indices.get(name.casefold())) for name in map(clean_name, names)]


def check_class_names(labels: Iterable[str], source: object) -> None:
    """Raise InputError for a rare class whose name differs from another only in punctuation, spacing or case.

    Such names on two large classes, and a single-image class with a name close to another, are logged.
    """
    counts = Counter(labels)
    variants = defaultdict(list)
    for name, _ in counts.most_common():
        variants[_remove_punctuation(name)].append(name)
    for common_name, *other_names in variants.values():
        for name in other_names:
            message = (
                f"{source} has the classes '{common_name}' ({counts[common_name]} images) and '{name}' "
                f"({counts[name]}), which differ only in punctuation, spacing or letter case"
            )
            if counts[name] <= max(1, MAX_TYPO_FRACTION * counts[common_name]):
                raise InputError(f"{message}; use one spelling, or clearly different names")
            log.warning("%s.", message)
    single_names = [name for name, count in counts.items() if count == 1]
    common_names = [name for name, count in counts.items() if count > 1]
    if len(single_names) * len(common_names) <= MAX_COMPARISON_COUNT:
        for name in single_names:
            for match in difflib.get_close_matches(name, common_names, 1, MIN_NAME_SIMILARITY):
                log.warning("The class '%s' in %s has one image; is it a misspelling of '%s'?", name, source, match)


def format_name_list(names: Iterable[object], max_count: int = 5) -> str:
    """Format the first `max_count` names for a message."""
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:max_count]) + (f" and {len(quoted) - max_count} more" if len(quoted) > max_count else "")


def _remove_punctuation(name: str) -> str:
    """Keep what can distinguish classes: signs as in 'A+' and '-1', separators of digits, a single letter's case."""
    stripped = name.strip(".,;:!?'\"`。、 ") or name
    stripped = re.sub(r"(?<=[^\W\d_])[\s_.,-]+(?=[^\W_])", "", stripped)
    return stripped.casefold() if len(stripped) > 1 else stripped

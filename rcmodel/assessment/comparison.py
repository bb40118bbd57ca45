"""Two stress tests side by side, with paired tests on the images that both scored."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rcmodel.assessment.results.serialization import load_results
from rcmodel.io.files import PathLike
from rcmodel.proportions import Estimate, compute_paired_p_value, estimate_difference, estimate_proportion

Document = dict[str, Any]  # the content of results.json
MAX_RECALL_ROWS = 100  # with more classes, no row has enough images to test


@dataclass(frozen=True)
class ComparisonRow:
    name: str
    first: Estimate | None
    second: Estimate | None
    difference: Estimate | None = None  # second minus first, if they are paired
    p_value: float | None = None
    is_percentage: bool = True


@dataclass(frozen=True)
class Comparison:
    models: list[str]
    paired_image_count: int
    rows: list[ComparisonRow]
    notes: list[str]


def compare(first: PathLike, second: PathLike) -> Comparison:
    """Compare two output directories of `stress`, or their results.json files.

    Images are paired by SHA-256 and label. The p-values of recalls and corruptions are adjusted together for the false
    discovery rate; those of the three overall figures are not.
    """
    documents = load_results(first), load_results(second)
    keys = [_index_images(document) for document in documents]
    # Sorted, so that the result does not depend on which report is the first.
    pairs = np.array([[index[key] for index in keys] for key in sorted(keys[0].keys() & keys[1].keys())])
    rows, notes = [], []
    if len(pairs):
        rows += _compare_paired(documents, pairs)
        if len(pairs) < max(map(len, keys)):
            counts = " and ".join(f"{len(index):,}" for index in keys)
            notes.append(f"The reports scored {counts} images; the paired rows use the {len(pairs):,} in both.")
    else:
        notes.append("The reports record no image in common, so nothing is paired or tested.")
        for key in ("accuracy", "silent_error", "rejected"):
            first_estimate, second_estimate = (_read_estimate(document["baseline"][key]) for document in documents)
            rows.append(ComparisonRow(key.replace("_", " "), first_estimate, second_estimate))
    scenarios = [
        {row["name"]: row["levels"][0]["resilience"] for row in document["scenarios"]} for document in documents
    ]
    for name in scenarios[0] | scenarios[1]:
        first_estimate, second_estimate = (_read_estimate(side.get(name)) for side in scenarios)
        rows.append(ComparisonRow(f"R in {name}", first_estimate, second_estimate, is_percentage=False))
    if all(scenarios) and any(
        documents[0]["setup"][key] != documents[1]["setup"][key] for key in ("sizes", "recovery")
    ):
        notes.append("The scenarios ran with different sizes or recovery, which also changes R.")
    for label, document in zip("AB", documents, strict=True):
        notes += (f"{label}: {warning}" for warning in document["warnings"])
        if document["unfinished_jobs"]:
            notes.append(f"{label} is a partial report.")
    return Comparison([document["setup"]["model"] for document in documents], len(pairs), rows, notes)


def _index_images(document: Document) -> dict[tuple[str, str, int], int]:
    """Return the index of each image by its SHA-256, its label, and its number among identical copies."""
    copy_counts: Counter[tuple[str, str]] = Counter()
    indices = {}
    for index, image in enumerate(document["baseline"]["images"]):
        key = image["sha256"], image["label"].casefold()
        indices[*key, copy_counts[key]] = index
        copy_counts[key] += 1
    return indices


def _compare_paired(documents: tuple[Document, Document], pairs: np.ndarray) -> list[ComparisonRow]:
    from scipy.stats import false_discovery_control

    def read_columns(read: Callable[[dict[str, Any]], Any]) -> np.ndarray:
        sides = zip(documents, pairs.T, strict=True)
        return np.array([[read(document["baseline"]["images"][index]) for index in side] for document, side in sides])

    # Near-duplicates are found at each model's own resolution. The coarser grouping is the conservative one.
    groups = min(read_columns(lambda image: image["group"]), key=lambda side: (len(set(side)), side.tolist()))
    labels = read_columns(lambda image: image["label"])[0]
    is_correct = read_columns(lambda image: image["nearest"] == image["label"])
    is_accepted = read_columns(lambda image: image["accepted"])
    overall = {"accuracy": is_correct, "silent error": is_accepted & ~is_correct, "rejected": ~is_accepted}
    details = list(_compare_corruptions(documents, pairs, groups))
    if len(classes := np.unique(labels)) <= MAX_RECALL_ROWS:
        masks = {f"recall of {name}": labels == name for name in classes}
        details[:0] = (_create_row(name, is_correct[:, mask], groups[mask]) for name, mask in masks.items())
    adjusted = false_discovery_control([row.p_value for row in details]).tolist() if details else []
    details = [replace(row, p_value=p_value) for row, p_value in zip(details, adjusted, strict=True)]
    return [*(_create_row(name, values, groups) for name, values in overall.items()), *details]


def _compare_corruptions(
    documents: tuple[Document, Document], pairs: np.ndarray, groups: np.ndarray
) -> Iterator[ComparisonRow]:
    """Yield the accuracy under each corruption that both ran, as the mean over its severities."""
    sweeps = [{row["name"]: row["severities"][1:] for row in document["corruptions"]} for document in documents]
    for name in (name for name in sweeps[0] if name in sweeps[1]):
        means = [np.mean([list(map(int, row["correct"])) for row in sweep[name]], 0) for sweep in sweeps]
        mask = (pairs < [len(side) for side in means]).all(1)
        if mask.any():
            values = np.array([side[indices] for side, indices in zip(means, pairs[mask].T, strict=True)])
            yield _create_row(f"accuracy under {name}", values, groups[mask])


def _create_row(name: str, values: np.ndarray, groups: np.ndarray) -> ComparisonRow:
    first, second = values
    estimates = estimate_proportion(first, groups), estimate_proportion(second, groups)
    difference = estimate_difference(second, first, groups)
    return ComparisonRow(name, *estimates, difference, compute_paired_p_value(first, second, groups))


def _read_estimate(stored: dict[str, Any] | None) -> Estimate | None:
    return stored and Estimate(*(stored[key] for key in ("value", "low", "high", "count", "group_count")))  # type: ignore[return-value]

"""Formatting of estimated figures, for `train` and `evaluate`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rcmodel.model import Classifier
    from rcmodel.proportions import Estimate

MAX_LISTED_CLASS_COUNT = 30
METHOD_DESCRIPTIONS = {
    "cross-fitted": "images, each scored by a model trained without it and its neighbours",
    "held-out": "held-out images",
    "validation": "validation images",
}


def format_estimate(estimate: "Estimate | None") -> str:
    return "none" if estimate is None else f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"


def format_counts(estimate: "Estimate") -> str:
    """Return the image count, and the count of groups of near-duplicates if it differs."""
    return f"{estimate.count:,}" + (f" in {estimate.group_count:,} groups" * (estimate.group_count < estimate.count))


def describe_expected_performance(model: "Classifier") -> Iterator[str]:
    """Yield the lines that `train` ends with."""
    if (expected := model.expected) is None:
        return
    source = f"{expected.accuracy.count:,} {METHOD_DESCRIPTIONS[expected.method]}"
    yield f"Expected on new images (95% intervals), from {source}:"
    if len(model.classes) == 1:
        yield f"  good parts rejected  {format_estimate(expected.rejected)}"
        yield "Good parts alone do not show how many defects are found; measure that with `evaluate --unknown DIR`."
        return
    yield f"  accuracy             {format_estimate(expected.accuracy)}"
    yield f"  without a class      {format_estimate(expected.rejected)}"
    yield f"  wrong among answers  {format_estimate(expected.answered_wrong)}"
    if model.max_error is not None:
        yield f"  At 95% confidence, at most {100 * model.max_error:g}% of the answers are wrong on images like these."
    rows = list(expected.recall.items())
    if len(rows) > MAX_LISTED_CLASS_COUNT:
        rows = sorted(rows, key=lambda row: row[1].value)[:MAX_LISTED_CLASS_COUNT]
    yield "Recall:" if len(rows) == len(expected.recall) else f"Recall of the {len(rows)} weakest classes:"
    width = max(len(name) for name, _ in rows)
    for name, estimate in rows:
        yield f"  {name:<{width}}  {format_estimate(estimate):<25}  images: {format_counts(estimate)}"
    if unscored := [name for name in model.classes if name not in expected.recall]:
        yield f"Too few distinct images to estimate: {', '.join(unscored[:MAX_LISTED_CLASS_COUNT])}"
    if expected.confusions:
        pairs = (f"{label} as {predicted} ({count})" for label, predicted, count in expected.confusions)
        yield f"Commonest confusions: {', '.join(pairs)}"
    if expected.suspect_labels:
        yield "Possibly mislabelled:"
    for image, label, predicted, probability in expected.suspect_labels:
        yield f"  {image}: labelled {label}, classified as {predicted} (p={probability:.2f})"

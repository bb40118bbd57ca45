"""Validation of a calibrated candidate on what it really answers: a rejected image does not count as correct."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rcmodel.proportions import estimate_proportion
from rcmodel.runtime.model_comparison import Comparison, Mask
from rcmodel.runtime.samples import Samples
from rcmodel.runtime.tasks import Candidate
from rcmodel.runtime.validation import MAX_CLASS_LOSS_WITH_COST, Verdict, find_class_loss
from rcmodel.runtime.versions import ModelVersion

MAX_LISTED_CLASS_COUNT = 100  # in an event's `recalls`, which start with the largest loss

Recall = dict[str, Any]


def validate_answers(candidate: Candidate, version: ModelVersion, samples: Samples) -> Verdict:
    """`samples` are the validation samples on which the candidate's nearest classes were accepted."""
    cross_validated = candidate.details.get("cross_validated", {})
    samples = [sample for sample in samples if sample.label not in cross_validated]
    comparison, recalls = compare_answers(version, candidate, samples)
    recalls = cross_validated | dict(sorted(recalls.items(), key=lambda item: item[1]["after"] - item[1]["before"]))
    parts = [f"correct answers go from {comparison}"] * bool(samples)
    for name in [name for name in recalls if name in (*candidate.learned_classes, *cross_validated)][:10]:
        row, kind = recalls[name], "cross-validated" if name in cross_validated else "validation"
        interval = "{:.0%} to {:.0%}".format(*row["interval"])
        parts.append(f"'{name}' is answered for {row['after']:.0%} ({interval}) of {row['images']} {kind} images")
    unchanged = comparison.select(lambda sample: sample.label not in candidate.changed_labels)
    details = {"accuracy_before": comparison.before, "accuracy_after": comparison.after, "images": len(samples)}
    details["recalls"] = list(recalls.values())[:MAX_LISTED_CLASS_COUNT]  # type: ignore[assignment]
    summary = "; ".join(parts) or "no image could validate it"
    return Verdict(find_class_loss(unchanged, MAX_CLASS_LOSS_WITH_COST), f": {summary}", details)


@torch.no_grad()
def compare_answers(
    old: ModelVersion, new: ModelVersion | Candidate, samples: Samples, rename: Callable[[str], str] = str
) -> tuple[Comparison, dict[str, Recall]]:
    """Return the comparison of the correct answers, and each class's figures. `rename` maps classes to labels."""
    labels, masks = np.array([sample.label for sample in samples], object), []
    for version in (old, new):
        judgement, names = version.model.judge(version.extractor(samples)), map(rename, version.model.classes)
        is_nearest = np.array(list(names), object)[judgement.nearest[:, 0].cpu().numpy()] == labels
        masks.append(is_nearest & (judgement.level == 0).cpu().numpy())
    recalls = {}
    for name in dict.fromkeys(labels):
        rows = np.flatnonzero(labels == name).tolist()
        before = float(masks[0][rows].mean())
        recalls[name] = summarize_answers(name, [samples[r] for r in rows], before, is_nearest[rows], masks[1][rows])
    return Comparison(samples, *masks), recalls


def summarize_answers(name: str, samples: Samples, before: float | None, is_nearest: Mask, is_answered: Mask) -> Recall:
    """`before` and `after` are answered recalls, `interval` is that of `after`, and `nearest` ignores rejection."""
    after = estimate_proportion(is_answered, [sample.duplicate_group for sample in samples])
    row = {"class": name, "images": len(samples), "before": before, "after": after.value}
    return row | {"interval": [after.low, after.high], "nearest": float(is_nearest.mean())}

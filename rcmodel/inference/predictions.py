"""The answer for one image, and its conversion from the model's decisions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from rcmodel.model.classifier import UNKNOWN, Classifier, Judgement

Reason = Literal["unfamiliar", "ambiguous", "damaged"]


@dataclass(frozen=True)
class Prediction:
    """The answer for one image, or the `error` that reading its file raised."""

    path: str | None = None
    label: str | None = None  # a class, else a group, else None
    level: int | None = None  # 0 for a class, 1 for the groups above the classes, and so on
    nearest: str | None = None
    confidence: float = 0.0  # increases with the image's similarity to the training images
    error: str | None = None
    reason: Reason | None = None  # why the image has no class
    probability: float | None = None  # that `nearest` is correct; None if the model has no calibration for it
    heatmap: str | None = None  # the path of the overlay
    peak: tuple[int, int] | None = None  # (x, y) of the strongest evidence, in the upright original's pixels
    under_attack: bool = False  # a runtime has detected an attack on its stream, so this answer may be manipulated

    def as_json(self) -> dict[str, Any]:
        if self.error:
            return {"path": self.path, "error": self.error}
        keys = "path", "label", "level", "nearest", "confidence", "reason", "probability"
        row = {key: getattr(self, key) for key in keys} | ({"under_attack": True} if self.under_attack else {})
        return row if self.peak is None else row | {"heatmap": self.heatmap, "peak": list(self.peak)}


def build_predictions(
    model: Classifier, judgement: Judgement, paths: Iterable[str | None] = ()
) -> Iterator[Prediction]:
    """Yield a `Prediction` for each row of `judgement`."""
    nodes = model.hierarchy.nodes
    remaining_paths = iter(paths)
    columns = (
        judgement.nearest,
        judgement.level,
        judgement.confidence,
        judgement.probability,
        (judgement.familiarity + judgement.logits.sum(1)).isfinite(),
        judgement.familiarity >= model.familiarity.threshold,
    )
    for nearest, level, confidence, probability, is_finite, is_familiar in zip(
        *(column.tolist() for column in columns), strict=True
    ):
        reason: Reason = "damaged" if not is_finite else "ambiguous" if is_familiar else "unfamiliar"
        yield Prediction(
            path=next(remaining_paths, None),
            label=None if level == UNKNOWN else nodes[level][nearest[level]][-1],
            level=None if level == UNKNOWN else level,
            nearest=nodes[0][nearest[0]][-1],
            confidence=confidence,
            reason=None if level == 0 else reason,
            probability=probability if is_finite and math.isfinite(probability) else None,
        )

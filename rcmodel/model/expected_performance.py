"""The estimate that `train` makes of a model's performance on new images."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rcmodel.proportions import Estimate


class Confusion(NamedTuple):
    label: str
    predicted: str
    image_count: int


class SuspectLabel(NamedTuple):
    """A training image that a model which had not seen it assigns to another class with high probability."""

    image: str  # the path, or the index among the readable images
    label: str
    predicted: str
    probability: float


@dataclass(frozen=True)
class ExpectedPerformance:
    method: str  # "cross-fitted", "held-out" or "validation"
    accuracy: Estimate
    rejected: Estimate
    answered_wrong: Estimate | None  # None if no image was given a class, or the model has one class
    recall: dict[str, Estimate]  # only of the classes that were scored
    confusions: list[Confusion]
    suspect_labels: list[SuspectLabel]  # not saved, because it names the user's files

    def to_json(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "accuracy": _write_estimate(self.accuracy),
            "rejected": _write_estimate(self.rejected),
            "answered_wrong": self.answered_wrong and _write_estimate(self.answered_wrong),
            "recall": {name: _write_estimate(estimate) for name, estimate in self.recall.items()},
            "confusions": [
                {"label": label, "predicted": predicted, "image_count": count}
                for label, predicted, count in self.confusions
            ],
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(
            method=stored["method"],
            accuracy=_read_estimate(stored["accuracy"]),
            rejected=_read_estimate(stored["rejected"]),
            answered_wrong=stored["answered_wrong"] and _read_estimate(stored["answered_wrong"]),
            recall={name: _read_estimate(estimate) for name, estimate in stored["recall"].items()},
            confusions=[Confusion(row["label"], row["predicted"], row["image_count"]) for row in stored["confusions"]],
            suspect_labels=[],
        )


def _write_estimate(estimate: Estimate) -> dict[str, Any]:
    return {
        "value": estimate.value,
        "interval": [estimate.low, estimate.high],
        "image_count": estimate.count,
        "group_count": estimate.group_count,
    }


def _read_estimate(stored: dict[str, Any]) -> Estimate:
    low, high = stored["interval"]
    return Estimate(stored["value"], low, high, stored["image_count"], stored["group_count"])

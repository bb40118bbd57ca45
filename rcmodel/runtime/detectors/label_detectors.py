"""Detectors that monitor the labels."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from rcmodel.runtime.detectors.protocol import Batch, Detection, Detector
from rcmodel.runtime.samples import Samples, count_labels, drop_near_duplicates


class LabelDriftDetector(Detector):
    """Detects that the images of one class too often carry the label of another."""

    name = "label_drift"

    def update(self, batch: Batch) -> list[Detection]:
        return [Detection(self.name, since, {"pair": pair}) for pair, since in batch.window.drift_starts.items()]


class ErrorRateDetector(Detector):
    name = "error_rate"

    def update(self, batch: Batch) -> list[Detection]:
        since = batch.window.find_error_start(self.start)
        return [] if since is None else [Detection(self.name, since)]


class PendingClass(NamedTuple):
    """A label that is not a class yet."""

    name: str
    image_count: int
    distinct_count: int  # near-duplicates count once
    required_count: int  # of distinct images, for the next attempt
    # "refused": an update for it was dropped or rejected. "ambiguous": its images may be those of a renamed, split
    # or mistyped class, which more labels will show. "unchecked": a round has yet to decide.
    reason: Literal["too_few", "refused", "ambiguous", "unchecked"]


class NewLabelDetector(Detector):
    """Detects an unknown label on `new_class_images` distinct images, or on twice as many as when it was refused."""

    name, STORED_KEYS = "new_label", "start refused_counts"
    refused_counts: Mapping[str, int] = {}

    def update(self, batch: Batch) -> list[Detection]:
        if not batch.new_samples:
            return []
        predicted = [sample for sample in batch.samples if sample.predicted_class is not None]
        pending = {row.name: row for row in self.list_pending(predicted, batch.window.classes)}
        self.refused_counts = {label: count for label, count in self.refused_counts.items() if label in pending}
        starts = {sample.label: sample.sequence_number for sample in reversed(predicted)}
        labels = [label for label, row in pending.items() if row.distinct_count >= row.required_count]
        return [Detection(self.name, starts[label], {"label": label}) for label in labels]

    def list_pending(self, samples: Samples, classes: Collection[str]) -> list[PendingClass]:
        unknown = [sample for sample in samples if sample.label not in classes]
        image_counts, pending = count_labels(unknown), []
        unchecked_labels = {sample.label for sample in unknown if sample.predicted_class is None}
        for name, distinct_count in count_labels(drop_near_duplicates(unknown)).items():
            required_count = max(self.settings.new_class_images, 2 * self.refused_counts.get(name, 0))
            counts = name, image_counts[name], distinct_count, required_count
            if distinct_count < required_count:
                pending.append(PendingClass(*counts, "refused" if name in self.refused_counts else "too_few"))
            else:
                pending.append(PendingClass(*counts, "unchecked" if name in unchecked_labels else "ambiguous"))
        return pending

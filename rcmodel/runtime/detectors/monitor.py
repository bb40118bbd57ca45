"""Assembles each round's batch from the buffers, and runs the detectors on it."""

from collections.abc import Collection, Sequence
from itertools import batched

import torch

from rcmodel.io.state_file import State
from rcmodel.runtime.buffers import LabeledBuffer, UnlabeledBuffer
from rcmodel.runtime.detectors.attack_detection import AttackDetector
from rcmodel.runtime.detectors.label_detectors import NewLabelDetector
from rcmodel.runtime.detectors.label_window import ConfusionReference, LabelWindow
from rcmodel.runtime.detectors.protocol import Batch, Detection, Detector
from rcmodel.runtime.samples import Samples, count_labels, drop_near_duplicates, split_samples
from rcmodel.runtime.versions import ModelVersion

MIN_WINDOW_SIZE, WINDOW_SIZE_PER_CLASS = 2048, 60
CHUNK_SIZE = 2048  # samples that are compared with the whole feature bank at once
OFFLINE_SIGNIFICANCE_LEVEL = 0.05  # replaces `false_alarms` when the labels are tested once, as a whole


class Monitor:
    def __init__(self, types: Sequence[type[Detector]], labeled: LabeledBuffer, unlabeled: UnlabeledBuffer) -> None:
        self.settings, self._labeled, self._unlabeled = labeled.settings, labeled, unlabeled
        self._detectors = {detector_type.name: detector_type(self.settings) for detector_type in types}
        self.new_labels = next(each for each in self._detectors.values() if isinstance(each, NewLabelDetector))
        self.attacks = next((each for each in self._detectors.values() if isinstance(each, AttackDetector)), None)
        self._window_start = 0
        self._reference: ConfusionReference | None = None

    def collect_batch(self, version: ModelVersion, is_complete: bool) -> Batch:
        """Record the prediction for each new labeled sample, and return the round's observations."""
        next_number, samples = self._labeled.next_sequence_number, self._labeled.get_samples()
        version.extractor.prune_cache(samples)
        if self._reference is None:
            earlier = split_samples([s for s in samples if s.sequence_number < self._window_start], version.model)[1]
            predictions = zip(earlier, _predict(version, earlier), strict=True)
            rows = ((name, sample.label, typicality) for sample, (name, typicality) in predictions)
            self._reference = ConfusionReference(rows, self.settings.label_noise)
        new = [sample for sample in samples if sample.predicted_class is None and not sample.is_replay]
        for sample, prediction in zip(new, _predict(version, new), strict=True):
            sample.predicted_class, sample.typicality = prediction
        start = self._window_start if is_complete else max(self._window_start, self._labeled.contiguous_start)
        recent = drop_near_duplicates([sample for sample in samples if sample.sequence_number >= start] if new else [])
        window_size = len(recent) if is_complete else max(MIN_WINDOW_SIZE, WINDOW_SIZE_PER_CLASS * len(version.classes))
        false_alarms = OFFLINE_SIGNIFICANCE_LEVEL if is_complete else self.settings.false_alarms
        window = LabelWindow(recent[-window_size:], self._reference, version.classes, false_alarms)
        unlabeled = self._unlabeled.get_samples("unmonitored", clear=True), self._unlabeled.get_samples("recent")
        radius = self._labeled.get_duplicate_radius()
        return Batch(version, samples, new, window, self._window_start, next_number, *unlabeled, radius, is_complete)

    def detect(self, batch: Batch) -> list[Detection]:
        return [detection for detector in self._detectors.values() for detection in detector.update(batch)]

    def forget_predictions(self, classes: Collection[str]) -> None:
        """Have the samples whose labels are not in the new `classes` predicted again."""
        for sample in self._labeled.get_samples():
            if sample.label not in classes:
                sample.predicted_class = None

    def reset(self, cooldown: int = 0) -> None:
        """Discard the evidence so far, and the errors among the next `cooldown` samples. The model has changed."""
        self._window_start, self._reference = self._labeled.next_sequence_number, None
        for detector in self._detectors.values():
            detector.reset(self._window_start + cooldown)

    def skip_errors(self, cooldown: int) -> None:
        for name in {"error_rate", "attack"}.intersection(self._detectors):
            self._detectors[name].reset(self._labeled.next_sequence_number + cooldown)

    def refuse_labels(self, labels: Collection[str]) -> None:
        """After a class change was dropped, require new evidence for it."""
        detector, reference = self.new_labels, self._reference
        counts = count_labels(drop_near_duplicates(self._labeled.get_samples()))
        detector.refused_counts = {**detector.refused_counts, **{label: counts[label] for label in labels}}
        self.reset()
        self._reference = reference

    def state_dict(self) -> State:
        detectors = {name: detector.state_dict() for name, detector in self._detectors.items()}
        confusion = self._reference and self._reference.rows
        return {"window_start": self._window_start, "confusion": confusion, "detectors": detectors}

    def load_state_dict(self, state: State) -> None:
        self._window_start = state["window_start"]
        if state["confusion"] is not None:
            self._reference = ConfusionReference(map(tuple, state["confusion"]), self.settings.label_noise)
        for name in self._detectors.keys() & state["detectors"].keys():  # the policy may have changed
            self._detectors[name].load_state_dict(state["detectors"][name])


@torch.no_grad()
def _predict(version: ModelVersion, samples: Samples) -> list[tuple[str, float]]:
    """Return the nearest class of each sample, and its typicality for that class."""
    predictions: list[tuple[str, float]] = []
    for chunk in batched(samples, CHUNK_SIZE):
        judgement = version.model.judge(version.extractor(chunk))
        names = [version.classes[index] for index in judgement.nearest[:, 0].tolist()]
        predictions += zip(names, version.typicality(names, judgement.familiarity.cpu()).tolist(), strict=True)
    return predictions

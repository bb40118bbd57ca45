"""The paper's recipe, for comparison. It validates no update, confirms no merger and never refuses to answer."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from rckernels.head.module import compute_plotkin_radius
from rcmodel.model import Classifier
from rcmodel.model.probability import NO_LIMIT
from rcmodel.runtime.actions.class_change import ClassChange
from rcmodel.runtime.actions.fine_tuning import FineTuning
from rcmodel.runtime.actions.protocol import Action, ActionContext
from rcmodel.runtime.detectors.label_detectors import ErrorRateDetector, NewLabelDetector
from rcmodel.runtime.detectors.protocol import Batch, Detection, Detector
from rcmodel.runtime.diagnosis.causes import Diagnosis
from rcmodel.runtime.diagnosis.label_transitions import LabelTransitions
from rcmodel.runtime.diagnostic_loss import DiagnosticLoss
from rcmodel.runtime.policy import Policy
from rcmodel.runtime.samples import Samples
from rcmodel.runtime.tasks import Candidate, TrainingTask
from rcmodel.runtime.validation import Verdict
from rcmodel.training import PRESETS
from rcmodel.training.continual import Recipe, reset_radii_
from rcmodel.training.head_refit import assign_unused_codes_

DRIFT_COUNT = 50
PROTOTYPE_LEARNING_RATE = 0.03  # random prototypes start far from their classes


class MisclassificationCountDetector(Detector):
    """Detects `DRIFT_COUNT` samples of one label that are answered with one other class."""

    name, STORED_KEYS = "misclassification_count", "pairs"
    pairs: Sequence[Sequence[str]] = ()  # the predicted class and the label of each

    @torch.no_grad()
    def update(self, batch: Batch) -> list[Detection]:
        if not (samples := [s for s in batch.new_samples if s.predicted_class != s.label]):
            return []
        levels = batch.version.model.judge(batch.version.extractor(samples)).level.tolist()
        pairs = [(str(s.predicted_class), s.label) for s, level in zip(samples, levels, strict=True) if level == 0]
        self.pairs = [*self.pairs, *(pair for pair in pairs if pair[1] in batch.version.classes)]
        if max((counts := Counter(map(tuple, self.pairs))).values(), default=0) < DRIFT_COUNT:
            return []
        # The second direction of an exchange is at least half-way there.
        return [Detection(self.name, 0, {"pair": pair}) for pair, n in counts.items() if 2 * n >= DRIFT_COUNT]

    def reset(self, start: int) -> None:
        self.pairs = ()


@dataclass
class InitializePrototypes(Action):
    """A new class takes the nearest unused Hadamard row, and a drifting class a random prototype."""

    context: ActionContext
    change: ClassChange

    @torch.no_grad()
    def run_steps(self, step_count: int) -> Candidate:
        change, drifting = self.change, _list_drifting_classes(self.change)
        model = _remove_calibration_(change.create_model(change.compute_prototypes()))
        level = model.head[0]
        assign_unused_codes_(level.prototypes, model.hierarchy.indices(change.added))
        for row in model.hierarchy.indices(drifting):
            level.prototypes[row] = torch.rand(level.prototypes.shape[1], generator=self.context.generator)
        level.radii[model.hierarchy.indices([*drifting, *change.added])] = compute_plotkin_radius(len(level.radii))
        candidate = change.create_candidate(model, "Initialized prototypes")
        # The paper's buffers would have evicted the stale samples; replay samples are never evicted here.
        earlier = (s for s in self.context.labeled.get_samples() if s.sequence_number < change.since)
        candidate.label_edits = {sample.sequence_number: None for sample in earlier if sample.label in drifting}
        candidate.changed_labels += drifting
        return candidate


class PaperFineTuning(FineTuning):
    """Every call yields a candidate. It trains on `samples` if given, and else on labeled and unlabeled data."""

    def __init__(self, context: ActionContext, task: TrainingTask, student: Classifier, samples: Samples = ()) -> None:
        recipe = Recipe(averages_weights=False, loss=PRESETS[student.preset])
        super().__init__(context, task, recipe, student)
        self._samples, self.uses_unlabeled, self.oversamples_fresh = samples, not samples, True
        head = self.trainer.step.optimizer.param_groups[-1]
        prototypes = [level.prototypes for level in student.head]
        head["params"] = [parameter for parameter in head["params"] if parameter not in set(prototypes)]
        self.trainer.step.optimizer.add_param_group({"params": prototypes, "peak": PROTOTYPE_LEARNING_RATE})

    def run_steps(self, step_count: int) -> Candidate | None:
        self.train(self._samples or self.context.split_samples()[0], step_count)
        candidate, settings = self.interpolate_candidate(1.0), self.context.settings
        candidate.is_intermediate = self.task.step_count < settings.max_steps
        return None if candidate.is_intermediate and settings.watch_only and not self._samples else candidate


class PaperPolicy(Policy):
    """The paper does not say how it detects an attack, so it fine-tunes when the error rate is too high."""

    detector_types = MisclassificationCountDetector, ErrorRateDetector, NewLabelDetector
    refuses_when_damaged = False

    def diagnose(self, detections: Sequence[Detection], batch: Batch) -> Iterator[Diagnosis]:
        new_labels = [detection.details["label"] for detection in detections if "label" in detection.details]
        moves: dict[str, list[str]] = {}
        for name, label in (detection.details["pair"] for detection in detections if "pair" in detection.details):
            moves.setdefault(name, []).append(label)
        if new_labels or moves:
            fresh = [s for s in batch.samples if s.label in (*new_labels, *moves.get(str(s.predicted_class), ()))]
            since, transitions = (fresh or batch.samples[-1:])[0].sequence_number, LabelTransitions({}, new_labels)
            yield Diagnosis("labels", since, details={"moves": moves}, transitions=transitions, samples=fresh)
        elif detections:
            yield Diagnosis("errors", detections[0].since)

    def select_actions(self, change: ClassChange) -> list[Action]:
        return [InitializePrototypes(self.context, change)]

    def create_next_task(self, change: ClassChange) -> TrainingTask:
        return TrainingTask("classes", change.since, [*change.added, *_list_drifting_classes(change)])

    def create_training_action(self, task: TrainingTask) -> Action:
        return PaperFineTuning(self.context, task, self.context.versions.current.copy_model(share_encoder=False))

    def create_repair_action(self, task: TrainingTask, diagnostic: DiagnosticLoss) -> Action:
        student = _remove_calibration_(copy.deepcopy(self.context.versions.current.model))
        return PaperFineTuning(self.context, task, student, diagnostic.samples)

    def has_work(self, task: TrainingTask) -> bool:
        return True

    def validate(self, candidate: Candidate, task: TrainingTask | None) -> Verdict:
        return Verdict()

    def calibrate_(self, candidate: Candidate) -> None:
        """The paper learns its radii."""


def _list_drifting_classes(change: ClassChange) -> list[str]:
    return sorted({name for source, labels in change.observed_moves.items() for name in (source, *labels)})


@torch.no_grad()
def _remove_calibration_(model: Classifier) -> Classifier:
    """The paper rejects by its learned radii alone."""
    reset_radii_(model)
    model.familiarity.threshold.fill_(-NO_LIMIT)
    model.calibrator.threshold.fill_(-NO_LIMIT)
    model.rejection = model.held_out = model.max_error = None
    return model

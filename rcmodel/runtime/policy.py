"""The default policy: which detectors run, which actions answer a diagnosis, and how candidates are accepted."""

import copy
from collections.abc import Iterable, Sequence

from rcmodel.runtime.actions.class_change import ClassChange
from rcmodel.runtime.actions.fine_tuning import FineTuning, Hardening, WeightRepair
from rcmodel.runtime.actions.head_refit import RefitHead, RetrainHead, get_shifted_features
from rcmodel.runtime.actions.protocol import Action, ActionContext
from rcmodel.runtime.actions.prototype_fitting import MovePrototypes
from rcmodel.runtime.detectors.attack_detection import AttackDetector
from rcmodel.runtime.detectors.image_shift import ImageShiftDetector
from rcmodel.runtime.detectors.label_detectors import ErrorRateDetector, LabelDriftDetector, NewLabelDetector
from rcmodel.runtime.detectors.protocol import Batch, Detection, Detector
from rcmodel.runtime.diagnosis.causes import Diagnosis, diagnose
from rcmodel.runtime.diagnosis.label_transitions import MIN_SAMPLE_COUNT
from rcmodel.runtime.diagnostic_loss import DiagnosticLoss
from rcmodel.runtime.recalibration import calibrate_candidate_
from rcmodel.runtime.tasks import Candidate, TrainingTask
from rcmodel.runtime.validation import Verdict, validate_class_change, validate_training
from rcmodel.training.continual import Recipe

MAX_FAILED_VALIDATIONS = {"classes": 8, "shift": 3, "attack": 8}  # consecutive; then the task ends
REFIT_GROWTH_FACTOR = 1.3
RECIPES = {
    "classes": Recipe(has_teacher=True, frozen_fraction=0.07),
    "shift": Recipe(),
    "attack": Recipe(has_teacher=True, hardens=True),
}


class Policy:
    detector_types: Sequence[type[Detector]] = (
        LabelDriftDetector,
        ErrorRateDetector,
        NewLabelDetector,
        AttackDetector,
        ImageShiftDetector,
    )
    refuses_when_damaged = True

    def __init__(self, context: ActionContext) -> None:
        self.context = context

    def diagnose(self, detections: Sequence[Detection], batch: Batch) -> Iterable[Diagnosis]:
        return diagnose(detections, batch)

    def select_actions(self, change: ClassChange) -> list[Action]:
        """Return the actions for `change` in order of preference. The first valid candidate is committed."""
        refit = [RefitHead(self.context, change)] if change.reshaped and self.context.has_replay else []
        return [*refit, MovePrototypes(self.context, change)]

    def create_next_task(self, change: ClassChange) -> TrainingTask | None:
        epsilon = change.version.model.adversarial
        if change.learned or (epsilon and change.reshaped):
            task = TrainingTask("classes", change.since, change.learned, epsilon, change.novel)
            task.fitted_count = task.count_samples(change.fresh)
            return task
        return None

    def create_training_action(self, task: TrainingTask) -> Action | None:
        """Return None if no action can serve `task`: a head alone cannot be hardened."""
        version = self.context.versions.current
        if version.is_frozen:
            return None if task.cause == "attack" else RetrainHead(self.context, task)
        action_type = Hardening if task.cause == "attack" else FineTuning
        return action_type(self.context, task, RECIPES[task.cause], version.copy_model(share_encoder=False))

    def create_repair_action(self, task: TrainingTask, diagnostic: DiagnosticLoss) -> Action:
        student = copy.deepcopy(self.context.versions.current.model)
        diagnostic.remove_outliers_(student)
        return WeightRepair(self.context, task, Recipe(), student)

    def has_work(self, task: TrainingTask) -> bool:
        """Return whether there are enough samples to train `task` up to its next validation."""
        training = self.context.split_samples()[0]
        if self.context.versions.current.is_frozen and task.cause != "attack":  # a refit gains only from more samples
            min_count = max(MIN_SAMPLE_COUNT, REFIT_GROWTH_FACTOR * task.fitted_count)
            return task.count_samples(training) >= min_count or len(get_shifted_features(self.context, task)) > 0
        return min(task.next_validation_step, self.context.settings.max_steps) <= task.get_step_limit(training)

    def is_finished(self, task: TrainingTask) -> bool:
        has_failed = task.failure_count >= MAX_FAILED_VALIDATIONS[task.cause]
        return has_failed or task.step_count >= self.context.settings.max_steps

    def validate(self, candidate: Candidate, task: TrainingTask | None) -> Verdict:
        context, version, samples = self.context, self.context.versions.current, self.context.labeled.get_samples()
        if task is None:
            return validate_class_change(candidate, version, samples)
        floor = 0.0 if task.cause == "classes" else context.accuracy_floor or 0.0
        return validate_training(candidate, version, samples, task, floor, context.settings.epsilon)

    def calibrate_(self, candidate: Candidate) -> None:
        if self.context.has_replay and not candidate.is_calibrated:
            calibrate_candidate_(candidate, self.context.versions.current.model, self.context.labeled.get_samples())

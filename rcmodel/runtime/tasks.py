"""Training tasks, which span rounds, and the candidate models that actions produce."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from rcmodel.io.state_file import State, Stateful, select_state
from rcmodel.model import Classifier
from rcmodel.model.description import pack_model
from rcmodel.runtime.samples import LabelEdits, Samples, drop_near_duplicates
from rcmodel.runtime.serving_copy import read_verified
from rcmodel.runtime.versions import FeatureExtractor, ModelLoader, VersionStore

Cause = Literal["classes", "shift", "attack", "damage"]
PRIORITY: dict[Cause, int] = {"classes": 0, "shift": 1, "attack": 2, "damage": 3}
MIN_VALIDATION_INTERVAL, MAX_VALIDATION_INTERVAL = 8, 32  # in steps; the interval doubles between them


@dataclass
class TrainingTask(Stateful):
    STORED_KEYS = """cause since classes epsilon novel_classes step_count validated_step_count failure_count update_id
    fitted_count is_confirmed"""

    cause: Cause
    since: int  # the sequence number of the first labeled sample that shows the cause
    classes: list[str] = field(default_factory=list)  # the classes to learn
    epsilon: float | None = None  # of the adversarial examples to train on
    novel_classes: list[str] = field(default_factory=list)  # those of `classes` that are not part of an old class
    step_count: int = 0
    validated_step_count: int = 0
    failure_count: int = 0  # consecutive failed validations
    fitted_count: int = 0  # the result of `count_samples` when the head was last refitted
    is_confirmed: bool = True  # False if the selection of the labeled images could explain the errors too
    update_id: str = ""  # the history entry that its commits belong to

    @property
    def next_validation_step(self) -> int:
        steps = self.validated_step_count
        return steps + min(max(steps, MIN_VALIDATION_INTERVAL), MAX_VALIDATION_INTERVAL)

    def count_samples(self, training: Samples) -> int:
        """Count the distinct samples in `training` that carry new information for this task."""
        fresh = drop_near_duplicates([sample for sample in training if sample.sequence_number >= self.since])
        return sum(self.cause != "classes" or sample.label in self.classes for sample in fresh)

    def get_step_limit(self, training: Samples) -> float:
        """Return the maximum step count for the samples in `training`. The limit prevents overfitting."""
        count = self.count_samples(training)
        limits = {"classes": min(16 + 2 * count, 56 + count / 2.5), "shift": 16 + count / 4, "attack": 128 + count}
        return limits.get(self.cause, math.inf)


@dataclass
class Candidate:
    """A model that may replace the served one, with the label edits to commit in the same transaction."""

    model: Classifier
    extractor: FeatureExtractor
    rung: int
    description: str
    details: dict[str, Any] = field(default_factory=dict)
    label_edits: LabelEdits | None = None  # not None if the classes or their meanings change
    changed_labels: list[str] = field(default_factory=list)  # labels whose meaning is new
    learned_classes: list[str] = field(default_factory=list)  # those of `changed_labels` learned from images alone
    since: int = 0  # the sequence number from which samples follow the new labeling rule
    next_task: TrainingTask | None = None
    is_repair: bool = False
    is_intermediate: bool = False  # committed without an event, and without refreshing the replay data
    is_calibrated: bool = False  # a permutation of the classes preserves the calibration
    has_few_shot_classes: bool = False
    is_within_budget: bool | None = None  # set by an action that has itself checked `clean_budget`

    def state_dict(self) -> State:
        return select_state(self, "rung description details changed_labels since is_repair") | {
            "model": pack_model(read_verified([self.extractor.master], lambda: copy.deepcopy(self.model))),
            "label_edits": None if self.label_edits is None else list(self.label_edits.items()),
            "next_task": self.next_task and self.next_task.state_dict(),
        }

    @classmethod
    def from_state_dict(cls, state: State, load_model: ModelLoader, versions: VersionStore) -> "Candidate":
        model, edits, task = load_model(state["model"]), state["label_edits"], state["next_task"]
        state = state | {"label_edits": None if edits is None else dict(edits), "model": model}
        if is_shared := versions.current.is_frozen and not state["is_repair"]:  # this keeps the feature cache
            model.encoder = versions.current.model.encoder
        extractor = versions.current.extractor if is_shared else FeatureExtractor(model, versions.context)
        state |= {"extractor": extractor, "next_task": task and TrainingTask(**task)}
        return cls(**state)

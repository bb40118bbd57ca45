"""The consequences of label transitions: the new classes, their initial prototypes, and the label edits."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rcmodel.data import Hierarchy, fold_name
from rcmodel.data.hierarchy import Branch
from rcmodel.model import Classifier
from rcmodel.runtime.diagnosis.causes import Diagnosis
from rcmodel.runtime.model_comparison import predict_classes
from rcmodel.runtime.samples import LabelEdits, LabeledSample, Samples
from rcmodel.runtime.tasks import Candidate
from rcmodel.runtime.versions import ModelVersion
from rcmodel.training.class_transfer import transfer_classes_
from rcmodel.training.head_refit import predict_confident_labels

CONFIDENT_FRACTION = 0.6  # of the old samples of a split class are relabeled; the less certain ones are dropped
MIN_SPLIT_COUNT = 10  # fresh samples of each part; with fewer, all old samples are dropped


class ClassChange:
    """`samples` are all labeled samples, and `groups` the groups requested for new labels."""

    def __init__(
        self, version: ModelVersion, diagnosis: Diagnosis, samples: Samples, groups: Mapping[str, Branch]
    ) -> None:
        self.version, self.fresh, self.since = version, diagnosis.samples, diagnosis.since
        self.moves, self.novel = diagnosis.transitions.moves, diagnosis.transitions.novel_labels
        self.observed_moves = diagnosis.details.get("moves", self.moves)  # the paper reports moves and applies none
        old = version.classes
        self.sources: dict[str, list[str]] = {name: [] for name in self.novel}  # new class -> old classes
        for name in old:
            for label in self.moves.get(name, [name]):
                self.sources.setdefault(label, []).append(name)
        parts = {label for labels in self.moves.values() if len(labels) > 1 for label in labels}
        self.learned = [name for name in self.sources if name in parts or name in self.novel]  # from images alone
        self.added = sorted(set(self.sources).difference(old))
        self.classes = [name for name in old if name in self.sources] + self.added
        self.reshaped = [name for name in self.classes if name in self.learned or len(self.sources[name]) > 1]
        self.hierarchy = Hierarchy(tuple(self._find_branch(name, groups) for name in self.classes))
        self.label_edits = self._compute_label_edits(samples)

    def create_candidate(self, model: Classifier, description: str) -> Candidate:
        changed = [name for name in self.classes if name in self.learned or self.sources[name] != [name]]
        extractor, edits = self.version.extractor, self.label_edits
        candidate = Candidate(model, extractor, 2, description, {}, edits, changed, self.learned, self.since)
        candidate.is_calibrated = not self.reshaped and model.held_out is not None
        return candidate

    @torch.no_grad()
    def compute_prototypes(self) -> Tensor:
        """Return the prototypes permuted, averaged over a merger, or estimated from a learned class's images."""
        old = dict(zip(self.version.classes, self.version.model.head[0].prototypes, strict=True))
        rows = (
            self._embed(name) if name in self.learned else torch.stack([old[source] for source in self.sources[name]])
            for name in self.classes
        )
        return torch.stack([members.mean(0) for members in rows])

    @torch.no_grad()
    def create_model(self, prototypes: Tensor) -> Classifier:
        """Return a model with the new classes. Its `held_out` is None if it must be calibrated from scratch."""
        old, model = self.version.model, self.version.copy_model(share_encoder=True)
        model.set_classes(self.hierarchy, prototypes)
        transfer_classes_(model, old, self.sources, self.moves, {name: self._embed(name) for name in self.learned})
        return model.eval()

    def get_training_samples(self, label: str) -> list[LabeledSample]:
        samples = [sample for sample in self.fresh if sample.label == label]
        return [sample for sample in samples if not sample.is_validation] or samples

    def _embed(self, label: str) -> Tensor:
        return self.version.model.head(self.version.extractor(self.get_training_samples(label)))

    def _compute_label_edits(self, samples: Samples) -> LabelEdits:
        moves, removed = self.moves, set(self.version.classes) - set(self.classes)
        edits: LabelEdits = {sample.sequence_number: None for sample in samples if sample.label in removed}
        for name, labels in moves.items():
            stale = [sample for sample in samples if sample.sequence_number < self.since and sample.label == name]
            # `since` is an estimate, so a sample that already follows the new rule is not edited.
            stale = [
                s for s in stale if s.predicted_class == name or name not in moves.get(s.predicted_class or "", ())
            ]
            parts = self._assign_parts(stale, labels) if len(labels) > 1 and stale else [labels[0]] * len(stale)
            edits |= {sample.sequence_number: part for sample, part in zip(stale, parts, strict=True)}
        return edits

    def _find_branch(self, name: str, groups: Mapping[str, Branch]) -> Branch:
        branches = dict(zip(self.version.classes, self.version.model.hierarchy.branches, strict=True))
        if name in branches:
            return branches[name]
        if group := groups.get(name):
            paths = (branch[:depth] for branch in branches.values() for depth in range(1, len(branch)))
            suffix = tuple(map(fold_name, group))
            return (*next((p for p in paths if tuple(map(fold_name, p[-len(group) :])) == suffix), group), name)
        samples = [sample for sample in self.fresh if sample.label == name]
        nearest = predict_classes(self.version.model, self.version.extractor, samples) or self.sources[name]
        return (*Counter(branches[other][:-1] if other else () for other in nearest).most_common(1)[0][0], name)

    def _assign_parts(self, samples: Samples, labels: Sequence[str]) -> list[str | None]:
        """Classify the old `samples` of a split class by the fresh ones; None if uncertain."""
        parts = [self.version.extractor(self.get_training_samples(label)) for label in labels]
        if min(map(len, parts)) < MIN_SPLIT_COUNT:
            return [None] * len(samples)
        indices = predict_confident_labels(parts, self.version.extractor(samples), CONFIDENT_FRACTION)
        return [None if index is None else labels[index] for index in indices]

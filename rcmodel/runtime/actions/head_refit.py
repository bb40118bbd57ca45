"""Updating the head on cached features."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from rcmodel.data import compute_balanced_weights
from rcmodel.model import Classifier
from rcmodel.runtime.actions.class_change import ClassChange
from rcmodel.runtime.actions.protocol import Action, ActionContext
from rcmodel.runtime.answer_validation import summarize_answers
from rcmodel.runtime.model_comparison import compute_adversarial_features
from rcmodel.runtime.samples import Samples, apply_edits, count_labels, select_balanced, split_samples, stack_labels
from rcmodel.runtime.tasks import Candidate, TrainingTask
from rcmodel.runtime.versions import FeatureExtractor
from rcmodel.training.calibration import is_cross_fitted
from rcmodel.training.frozen.class_addition import add_classes_, can_add_classes
from rcmodel.training.frozen.recentering import recenter_
from rcmodel.training.head_refit import assign_unused_codes_, shift_prototypes_, train_head_

MAX_CLASS_SAMPLE_COUNT, MAX_ATTACKED_COUNT = 200, 1024
FEW_SHOT_COUNT = 100  # a class with fewer training samples
FULL_WEIGHT_COUNT = 20  # fewer fresh samples of a class get less than half of its draws
MIN_SHIFTED_COUNT = 128  # unlabeled images, for their mean features


@dataclass
class RefitHead(Action):
    """Refits the head for new classes."""

    context: ActionContext
    change: ClassChange

    def run_steps(self, step_count: int) -> Candidate:
        change, prototypes = self.change, self.change.compute_prototypes()
        samples = apply_edits(self.context.labeled.get_samples(), change.label_edits)
        if set(change.reshaped) == set(change.novel) and can_add_classes(change.version.model, len(prototypes)):
            assign_unused_codes_(prototypes, change.hierarchy.indices(change.novel))
            candidate = change.create_candidate(change.create_model(prototypes), "Refitted the head")
            return _add_classes(self.context, candidate, samples, change.novel)
        model, extractor = change.create_model(prototypes), change.version.extractor
        training, validation = split_samples(samples, model)
        refit_head_(model, extractor, training, self.context.generator, change.reshaped, change.learned)
        adjust_class_margins_(model, find_few_shot_classes(change.novel, training), extractor, validation)
        return change.create_candidate(model, "Refitted the head")


@dataclass
class RetrainHead(Action):
    """Serves a training task on a frozen backbone."""

    context: ActionContext
    task: TrainingTask

    def run_steps(self, step_count: int) -> Candidate | None:
        context, task, version = self.context, self.task, self.context.versions.current
        model, (training, validation) = version.copy_model(share_encoder=True), context.split_samples()
        candidate = Candidate(model, version.extractor, 2, "Refitted the head")
        if len(shifted := get_shifted_features(context, task)):
            task.step_count, earlier = 1, [sample for sample in training if sample.sequence_number < task.since]
            candidate.description = f"Re-centered {len(shifted):,} unlabeled images, whose gain only labels can show"
            inputs = shifted.to(model.device), version.extractor(earlier), stack_labels(earlier, model)
            candidate.is_calibrated = recenter_(model, *inputs)
            return candidate if candidate.is_calibrated else None
        task.fitted_count = task.count_samples(context.labeled.get_samples() if task.classes else training)
        if task.classes and task.classes == task.novel_classes and can_add_classes(model, len(model.classes)):
            return _add_classes(context, candidate, context.labeled.get_samples(), task.classes)
        since = task.since if task.cause == "shift" else math.inf
        refit_head_(model, version.extractor, training, context.generator, task.classes, since=since)
        adjust_class_margins_(model, find_few_shot_classes(task.novel_classes, training), version.extractor, validation)
        return candidate


def get_shifted_features(context: ActionContext, task: TrainingTask) -> Tensor:
    """Return the features of the unlabeled images if `task` has yet to re-center them and there are enough."""
    if task.cause != "shift" or task.step_count or not is_cross_fitted(context.versions.current.model):
        return torch.zeros(0)
    samples = [*context.unlabeled.get_samples("accepted"), *context.unlabeled.get_samples("rejected")]
    rows = [sample.features for sample in samples if sample.features is not None]
    return torch.stack(rows) if len(rows) >= min(MIN_SHIFTED_COUNT, context.unlabeled.capacity) else torch.zeros(0)


def _add_classes(context: ActionContext, candidate: Candidate, samples: Samples, names: Sequence[str]) -> Candidate:
    """A few-shot class trains on its validation samples too, and reports its cross-validation instead."""
    model, old = candidate.model, context.versions.current.model
    few_shot = find_few_shot_classes(names, training := split_samples(samples, model)[0])
    training = select_balanced(training, MAX_CLASS_SAMPLE_COUNT * len(model.classes))
    training += [sample for sample in samples if sample.is_validation and sample.label in few_shot]
    labels = stack_labels(training, model)
    groups, indices = labels.new_tensor([sample.duplicate_group for sample in training]), model.hierarchy.indices(names)
    outcomes = add_classes_(model, old, indices, candidate.extractor(training), labels, groups)
    candidate.is_calibrated, candidate.has_few_shot_classes = True, bool(few_shot)
    for name in few_shot:
        rows = labels == model.classes.index(name)
        masks = (mask[rows].cpu().numpy() for mask in outcomes)
        before = None if name in old.classes else 0.0
        row = summarize_answers(name, list(compress(training, rows.tolist())), before, *masks)
        candidate.details.setdefault("cross_validated", {})[name] = row
    return candidate


def refit_head_(
    model: Classifier,
    extractor: FeatureExtractor,
    training: Samples,
    generator: torch.Generator,
    changed: Collection[str],
    learned: Collection[str] = (),
    since: float = math.inf,
) -> None:
    """Run `train_head_` on `training`, whose samples from the sequence number `since` on are shifted."""
    features = extractor(samples := select_balanced(training, MAX_CLASS_SAMPLE_COUNT * len(model.classes)))
    if model.adversarial and not model.encoder.config.frozen:  # or the head would rely on features that attacks move
        attacked = compute_adversarial_features(model, samples[:MAX_ATTACKED_COUNT], model.adversarial)
        samples, features = samples[:MAX_ATTACKED_COUNT] * 2, torch.cat([features[:MAX_ATTACKED_COUNT], attacked])
    labels, weights = stack_labels(samples, model), compute_sampling_weights(samples, since)
    is_shifted = labels.new_tensor([sample.sequence_number >= since for sample in samples]).bool()
    train_head_(model, features, labels, weights, is_shifted, generator, changed, learned)


def compute_sampling_weights(samples: Samples, since: float) -> Tensor:
    """Balance the classes, and in each the samples from the sequence number `since` on against the older ones."""
    strata = [(sample.label, sample.sequence_number >= since) for sample in samples]
    weights = Counter({stratum: min(count, FULL_WEIGHT_COUNT) for stratum, count in Counter(strata).items()})
    fractions = [weights[label, fresh] / (weights[label, True] + weights[label, False]) for label, fresh in strata]
    return compute_balanced_weights(strata) * torch.tensor(fractions)


def find_few_shot_classes(names: Collection[str], training: Samples) -> dict[str, int]:
    counts = count_labels(training)
    return {name: counts[name] for name in names if counts[name] < FEW_SHOT_COUNT}


def adjust_class_margins_(
    model: Classifier, counts: Mapping[str, int], extractor: FeatureExtractor, validation: Samples
) -> None:
    """Widen the few-shot classes in `counts` as far as the other classes' `validation` samples allow."""
    if counts and (others := [sample for sample in validation if sample.label not in counts]):
        rows = torch.tensor(model.hierarchy.indices(list(counts)), device=model.device)
        shift_prototypes_(model, rows, min(counts.values()), extractor(others), stack_labels(others, model))

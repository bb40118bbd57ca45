"""Scoring a classifier on labeled images, clean or under attack."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from rcmodel.assessment.metrics import auroc, confusion, criterion
from rcmodel.attacks import AttackResult
from rcmodel.data import Data, ImageLike, Images, group_by_class, list_images, load_batches, open_samples, to_float
from rcmodel.data.duplicates import compute_thumbnails, group_thumbnails
from rcmodel.errors import InputError
from rcmodel.inference import Predictor
from rcmodel.model import Classifier
from rcmodel.model.classifier import UNKNOWN
from rcmodel.progress import progress
from rcmodel.proportions import Estimate, estimate_proportion

# Such as functools.partial(rcmodel.attacks.pgd, epsilon=3 / 255).
Attack = Callable[[Classifier, Tensor, Tensor], AttackResult]
MAX_CONFUSION_CLASS_COUNT = 2000
ATTACK_BATCH_FACTOR = 4


@dataclass(frozen=True)
class LevelOutcomes:
    """Fractions of all images. An answer at a lower level counts as an answer for its group."""

    level: int
    right: float
    rejected: float
    silently_wrong: float


@dataclass(frozen=True)
class Intervals:
    """The figures of an `Evaluation` with their counts and 95% intervals. Near-duplicates count as one group."""

    accuracy: Estimate
    rejected: Estimate
    accepted_wrong: Estimate
    answered_wrong: Estimate | None
    unknown_rejected: Estimate | None
    recall: dict[str, Estimate]
    answered_recall: dict[str, Estimate]


@dataclass(frozen=True)
class Evaluation:
    images: int
    accuracy: float  # of the nearest class
    criterion: float  # J
    rejected: float  # the fraction of all images left without a class
    accepted_wrong: float  # the fraction of all images given a wrong class
    answered_wrong: float | None  # the wrong fraction of the classes given; None if none was given
    recall: dict[str, float]  # of the nearest class, for the classes in the data
    answered_recall: dict[str, float]  # the fraction of each class's images that were given that class
    classes: list[str]  # the order of the rows (true) and columns (nearest) of `confusion`
    confusion: list[list[int]] | None
    auroc: float | None  # of `confidence`, in separating these images from the unknown ones
    unknown_rejected: float | None  # the fraction of the unknown images left without a class
    levels: list[LevelOutcomes]
    intervals: Intervals
    unreadable: dict[str, str]


class _Scores(NamedTuple):
    """One row for each readable image, on the CPU."""

    labels: Tensor
    nearest: Tensor
    level: Tensor
    familiarity: Tensor
    thumbnails: Tensor


def evaluate(
    model: Classifier, data: Data, unknown: Images | None = None, attack: Attack | None = None, limit: int | None = None
) -> Evaluation:
    """Score `model`, matching classes by name. `limit` takes that many images, evenly spaced over `data`."""
    samples = open_samples(data, known=model.hierarchy, split="test")
    pairs = samples.pairs
    if isinstance(pairs, list):  # a class that the model lacks is refused before any work
        model.hierarchy.indices([name for _, name in pairs])
    if limit is not None and limit < 1:
        raise InputError(f"limit must be >= 1, got {limit}")
    if limit and samples.count:
        selected = set(torch.linspace(0, samples.count - 1, limit, dtype=torch.float64).round().long().tolist())
        pairs = (pair for index, pair in enumerate(pairs) if index in selected)
    unknown_pairs = None if unknown is None else [(image, model.classes[0]) for image in list_images(unknown)]

    unreadable: dict[str, str] = {}
    total = min(samples.count, limit or samples.count) if samples.count else limit
    labels, nearest, level, familiarity, thumbnails = _score(model, islice(pairs, limit), attack, unreadable, total)
    area = unknown_rejected = None
    if unknown_pairs is not None:
        unknown_scores = _score(model, unknown_pairs, None, unreadable, len(unknown_pairs))
        unknown_groups = group_thumbnails(unknown_scores.thumbnails, unknown_scores.labels)
        area = auroc(familiarity, unknown_scores.familiarity)
        unknown_rejected = estimate_proportion(unknown_scores.level != 0, unknown_groups)

    groups, class_count = group_thumbnails(thumbnails, labels), len(model.classes)
    is_correct, is_answered = nearest[:, 0] == labels, level == 0
    class_rows = {name: rows for name, rows in zip(model.classes, group_by_class(labels), strict=False) if len(rows)}

    def estimate_by_class(mask: Tensor) -> dict[str, Estimate]:
        return {name: estimate_proportion(mask[rows], groups[rows]) for name, rows in class_rows.items()}

    intervals = Intervals(
        accuracy=estimate_proportion(is_correct, groups),
        rejected=estimate_proportion(~is_answered, groups),
        accepted_wrong=estimate_proportion(is_answered & ~is_correct, groups),
        answered_wrong=estimate_proportion(~is_correct[is_answered], groups[is_answered])
        if is_answered.any()
        else None,
        unknown_rejected=unknown_rejected,
        recall=estimate_by_class(is_correct),
        answered_recall=estimate_by_class(is_correct & is_answered),
    )
    has_confusion = class_count <= MAX_CONFUSION_CLASS_COUNT
    return Evaluation(
        images=len(labels),
        accuracy=intervals.accuracy.value,
        criterion=criterion(labels, nearest[:, 0], class_count),
        rejected=intervals.rejected.value,
        accepted_wrong=intervals.accepted_wrong.value,
        answered_wrong=intervals.answered_wrong.value if intervals.answered_wrong else None,
        recall={name: estimate.value for name, estimate in intervals.recall.items()},
        answered_recall={name: estimate.value for name, estimate in intervals.answered_recall.items()},
        classes=model.classes,
        confusion=confusion(labels, nearest[:, 0], class_count).tolist() if has_confusion else None,
        auroc=area,
        unknown_rejected=unknown_rejected.value if unknown_rejected else None,
        levels=compute_level_outcomes(model, labels, nearest, level),
        intervals=intervals,
        unreadable=unreadable,
    )


def compute_level_outcomes(model: Classifier, labels: Tensor, nearest: Tensor, level: Tensor) -> list[LevelOutcomes]:
    """Return the outcomes at each level, from the `nearest` and `level` of a judgement on the CPU."""
    ancestors = torch.tensor(model.hierarchy.ancestors)
    # Each node is represented by its first class, which has the same ancestors as the node.
    first_classes = [torch.tensor([row.index(node) for node in range(max(row) + 1)]) for row in ancestors.tolist()]
    representatives = torch.stack([classes[nearest[:, index]] for index, classes in enumerate(first_classes)], 1)
    answer = representatives.gather(1, level.clamp_min(0)[:, None])[:, 0]
    outcomes = []
    for index, nodes in enumerate(ancestors):
        is_answered, is_correct = (level != UNKNOWN) & (level <= index), nodes[answer] == nodes[labels]
        masks = is_answered & is_correct, ~is_answered, is_answered & ~is_correct
        outcomes.append(LevelOutcomes(index, *(float(mask.double().mean()) for mask in masks)))
    return outcomes


def _score(
    model: Classifier,
    pairs: Iterable[tuple[ImageLike, str]],
    attack: Attack | None,
    unreadable: dict[str, str],
    total: int | None,
) -> _Scores:
    """Score the readable images of `pairs`, and add the others to `unreadable`."""
    # An attack is scored with the weights that it was computed on, since a fast copy rounds differently.
    predictor = Predictor(model, model.encoder if attack else None)
    batch_size = predictor.batch_size * (ATTACK_BATCH_FACTOR if attack and not model.encoder.config.frozen else 1)
    pending_names = deque[str]()

    def iterate_images() -> Iterator[ImageLike]:
        for image, name in pairs:
            pending_names.append(name)
            yield image

    parts, size = [], model.encoder.config.source_size
    with progress("Attacking" if attack else "Scoring", total=total, unit=" images") as progress_bar:
        for batch in load_batches(iterate_images(), size, batch_size, pixel_format=model.pixel_format):
            names = [pending_names.popleft() for _ in batch.errors]
            names = [name for name, error in zip(names, batch.errors, strict=True) if error is None]
            unreadable |= batch.report_errors()
            if names:
                labels, images = torch.tensor(model.hierarchy.indices(names)), batch.pixels
                if attack:
                    with torch.no_grad():
                        images = attack(model, to_float(images.to(model.device)), labels).images
                judgement = predictor.judge(images)
                scores = judgement.nearest, judgement.level, judgement.familiarity.nan_to_num(-torch.inf)
                parts.append((labels, *(score.cpu() for score in scores), compute_thumbnails(batch.pixels)))
            progress_bar.update(len(batch.errors))
    if not parts:
        raise InputError("there is no readable image to score")
    return _Scores(*map(torch.cat, zip(*parts, strict=True)))

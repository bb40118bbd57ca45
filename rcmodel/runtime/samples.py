"""Labeled and unlabeled samples, and functions that select among them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from rcmodel.data import sample_round_robin
from rcmodel.data.label_arguments import Id
from rcmodel.model import Classifier, Judgement

LabelEdits = dict[int, str | None]  # sequence number -> new label, or None to drop the sample


@dataclass(eq=False, slots=True)
class LabeledSample:
    pixels: Tensor  # uint8 [3, H, W], on the CPU
    label: str
    original_label: str  # as supplied, before any label edit
    is_validation: bool  # if True, it is never trained on
    sequence_number: int  # the order of arrival; negative for an image of the replay file
    digest: str
    duplicate_group: int  # the sequence number of its first near-duplicate, or its own
    predicted_class: str | None = None  # the nearest class when it arrived
    typicality: float = 0.5  # the percentile of its familiarity in that class
    was_queried: bool = False
    status: Literal["active", "relabeled", "dropped", "undone"] = "active"  # "undone": evidence for a reverted update

    @property
    def is_replay(self) -> bool:
        return self.sequence_number < 0


@dataclass(frozen=True, slots=True)
class UnlabeledSample:
    id: Id
    pixels: Tensor  # uint8 [3, H, W], on the CPU
    nearest: str
    is_accepted: bool  # whether it was answered with a class
    familiarity: float
    membership: float  # in the nearest class
    margin: float  # between the two largest logits
    features: Tensor | None = None  # on the CPU; None if it was stored by a version that kept none
    cluster: int = 0  # equal for the similar images of one call of `queries`, which also sets `similar_ids`
    similar_ids: tuple[Id, ...] = ()  # of all rejected images of that cluster


Samples = Sequence[LabeledSample]


def create_unlabeled_samples(
    ids: Sequence[Id], pixels: Tensor, classes: Sequence[str], judgement: Judgement
) -> list[UnlabeledSample]:
    top = judgement.logits.topk(min(2, judgement.logits.shape[1])).values
    columns = judgement.level == 0, judgement.familiarity, judgement.membership[:, 0], top[:, 0] - top[:, -1]
    nearest = [classes[index] for index in judgement.nearest[:, 0].tolist()]
    images = [image.clone() for image in pixels.cpu()]  # a view would keep its whole batch allocated
    features = [row.clone() for row in judgement.pooled.float().cpu()]
    rows = zip(ids, images, nearest, *(column.tolist() for column in columns), features, strict=True)
    return [UnlabeledSample(*row) for row in rows]


def compute_digest(image: Tensor) -> str:
    return hashlib.blake2b(image.contiguous().numpy().data, digest_size=8).hexdigest()


def apply_edits(samples: Samples, edits: LabelEdits) -> list[LabeledSample]:
    """Return the samples as they would be after `edits`, without modifying them."""
    labels = ((sample, edits.get(sample.sequence_number, sample.label)) for sample in samples)
    return [s if label == s.label else replace(s, label=label) for s, label in labels if label is not None]


def drop_near_duplicates(samples: Samples) -> list[LabeledSample]:
    """Keep the latest sample of each near-duplicate group and label, in the given order."""
    latest = {(sample.duplicate_group, sample.label): sample for sample in samples}
    return [sample for sample in samples if latest[sample.duplicate_group, sample.label] is sample]


def split_samples(samples: Samples, model: Classifier) -> tuple[list[LabeledSample], list[LabeledSample]]:
    """Return the training and the validation samples of `model`'s classes. Near-duplicates validate once."""
    classes = set(model.classes)
    known = [sample for sample in samples if sample.label in classes]
    return [s for s in known if not s.is_validation], drop_near_duplicates([s for s in known if s.is_validation])


def select_balanced(samples: Samples, max_count: int) -> list[LabeledSample]:
    """Select round-robin over the classes, alternating in each between replay samples and the newest ones."""
    newest = samples[::-1]
    ordered = [newest[i] for i in sample_round_robin([(s.label, s.is_replay) for s in newest], len(newest)).tolist()]
    return [ordered[index] for index in sample_round_robin([s.label for s in ordered], max_count).tolist()]


def count_labels(samples: Iterable[LabeledSample]) -> Counter[str]:
    return Counter(sample.label for sample in samples)


def stack_pixels(samples: Sequence[LabeledSample | UnlabeledSample]) -> Tensor:
    return torch.stack([sample.pixels for sample in samples])


def stack_labels(samples: Samples, model: Classifier) -> Tensor:
    indices = {name: index for index, name in enumerate(model.classes)}
    return torch.tensor([indices[sample.label] for sample in samples], dtype=torch.int64, device=model.device)

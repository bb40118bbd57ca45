"""The stream and the test images that an adapter receives. A disturbance changes them without telling the adapter."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from rcmodel.assessment.adapters.answers import Answers
from rcmodel.assessment.adapters.model_adapters import Adapter, StreamBatch
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.assessment.metrics import criterion
from rcmodel.assessment.scenarios.corruptions import apply_transform, quantize_images
from rcmodel.assessment.sizes import Sizes
from rcmodel.data import Hierarchy, sample_round_robin, to_float
from rcmodel.model.classifier import UNKNOWN

ImageTransform = Callable[[Tensor], Tensor]  # of float images in [0, 1]; the global random generator is seeded
Attacker = Callable[[Tensor, Tensor], Tensor]  # from float images and the adapter's labels, to images on the 8-bit grid


@dataclass(frozen=True)
class Score:
    accuracy: list[float]  # per level of the hierarchy, the classes first
    criterion: list[float]  # J of eq 2, per level
    recall: dict[str, float]
    is_silent_error: Tensor  # per scored image: a wrong class was accepted
    correct: Tensor  # [levels, images of `split.scoring`]: 1, 0, or NaN where the image was not scored
    indices: Tensor  # of the scored images, into `split.scoring`


class StreamSimulator:
    """Scores and attacked images are reused while the adapter and the disturbances are unchanged, which is exact."""

    def __init__(self, split: EvaluationSplit, adapter: Adapter, sizes: Sizes, seed: int) -> None:
        self.split, self.adapter, self.sizes = split, adapter, sizes
        self.generator = torch.Generator().manual_seed(seed)
        self._scoring_seed = self.draw_seed()
        known_classes = set(adapter.hierarchy.classes)
        is_known = torch.tensor([name in known_classes for name in split.hierarchy.classes])
        self.active_class_mask = split.available_class_mask & is_known
        self._version = 0
        self._queues = [torch.empty(0, dtype=torch.int64)] * 2  # indices of unlabeled and of labeled images
        self._cached_score: tuple[Hashable, Score] | None = None
        self._cached_attacks: tuple[Hashable, dict[int, Tensor]] = None, {}
        self.clear_disturbances()

    def clear_disturbances(self) -> None:
        """End the reversible disturbances. Flipped bits and new classes stay."""
        self.label_mapping = torch.arange(len(self.active_class_mask))
        self.label_noise = 0.0
        self.transform: ImageTransform | None = None
        self.attacker: Attacker | None = None
        self.invalidate_caches()

    def invalidate_caches(self) -> None:
        """Call it after disturbing the stream or the adapter."""
        self._version += 1
        self._queues = [queue[:0] for queue in self._queues]

    def draw_seed(self) -> int:
        return int(torch.randint(1 << 53, (), generator=self.generator))

    def draw_batch(self, labeled_count: int) -> StreamBatch:
        """Return the next `sizes.batch` images of the stream, of which `labeled_count` have labels."""
        unlabeled_count = self.sizes.batch - labeled_count
        indices = torch.cat([self._draw_indices(0, unlabeled_count), self._draw_indices(1, labeled_count)])
        labels = self.label_mapping[self.split.adapting.labels[indices]]
        pixels = self._transform_images(self.split.adapting.pixels[indices], self.draw_seed())
        if self.attacker:
            pixels = self._attack_with_cache(indices.tolist(), pixels, labels)
        classes = self.split.hierarchy.classes
        names = [classes[label] for label in self._add_label_noise(labels[unlabeled_count:]).tolist()]
        return StreamBatch(pixels[:unlabeled_count], pixels[unlabeled_count:], names)

    def get_scoring_indices(self) -> Tensor:
        """Return the indices into `split.scoring` of the images of the active classes."""
        return self.active_class_mask[self.split.scoring.labels].nonzero()[:, 0]

    def get_score(self) -> Score:
        """Return the score on the first `sizes.scoring` test images."""
        if self._cached_score is None or self._cached_score[0] != self._get_state():
            score = self.score_images(self.get_scoring_indices()[: self.sizes.scoring])
            self._cached_score = self._get_state(), score  # scoring may trigger a repair, which changes the state
        return self._cached_score[1]

    def score_images(self, indices: Tensor) -> Score:
        truth = self.label_mapping[self.split.scoring.labels[indices]]
        pixels = self._transform_images(self.split.scoring.pixels[indices], self._scoring_seed)
        answers = self.adapter.get_answers(self._attack_images(pixels, truth) if self.attacker else pixels)
        return _compute_score(self.split, self.adapter.hierarchy, indices, truth, answers)

    def _get_state(self) -> Hashable:
        return self._version, self.adapter.get_state()

    def _draw_indices(self, queue: int, count: int) -> Tensor:
        labels = self.split.adapting.labels
        while len(self._queues[queue]) < count:
            active = self.active_class_mask[labels].nonzero()[:, 0]
            epoch = active[sample_round_robin(labels[active], len(active), self.generator)]
            self._queues[queue] = torch.cat([self._queues[queue], epoch])
        drawn, self._queues[queue] = self._queues[queue][:count], self._queues[queue][count:]
        return drawn

    def _add_label_noise(self, labels: Tensor) -> Tensor:
        if not self.label_noise:
            return labels
        classes = self.active_class_mask.nonzero()[:, 0]
        offsets = torch.randint(1, len(classes), labels.shape, generator=self.generator)
        wrong_labels = classes[(torch.searchsorted(classes, labels) + offsets) % len(classes)]
        return wrong_labels.where(torch.rand(labels.shape, generator=self.generator) < self.label_noise, labels)

    def _transform_images(self, pixels: Tensor, seed: int) -> Tensor:
        return apply_transform(self.transform, pixels, seed) if self.transform else pixels

    def _attack_with_cache(self, indices: list[int], pixels: Tensor, labels: Tensor) -> Tensor:
        if self._cached_attacks[0] != (state := self._get_state()):
            self._cached_attacks = state, {}
        cache = self._cached_attacks[1]
        if missing := [row for row, index in enumerate(indices) if index not in cache]:
            attacked = self._attack_images(pixels[missing], labels[missing])
            cache |= zip((indices[row] for row in missing), attacked, strict=True)
        return torch.stack([cache[index] for index in indices])

    def _attack_images(self, pixels: Tensor, labels: Tensor) -> Tensor:
        """Images of a class that the adapter lacks are misclassified already, and stay unchanged."""
        columns = {name: column for column, name in enumerate(self.adapter.hierarchy.classes)}
        adapter_labels = torch.tensor([columns.get(name, UNKNOWN) for name in self.split.hierarchy.classes])[labels]
        rows = (adapter_labels != UNKNOWN).nonzero()[:, 0]
        pixels = pixels.clone()
        if self.attacker and len(rows):
            pixels[rows] = quantize_images(self.attacker(to_float(pixels[rows]), adapter_labels[rows]))
        return pixels


def _compute_score(
    split: EvaluationSplit, adapter_hierarchy: Hierarchy, indices: Tensor, truth: Tensor, answers: Answers
) -> Score:
    hierarchy = split.hierarchy
    has_group = truth < len(hierarchy.classes) - len(split.unknown_classes)
    correct = torch.full((len(hierarchy.nodes), len(split.scoring.labels)), torch.nan, dtype=torch.float64)
    criteria = []
    for level, nodes in enumerate(hierarchy.nodes):
        mask = has_group if level else torch.ones_like(has_group)
        expected = torch.tensor(hierarchy.ancestors[level])[truth][mask]
        actual = _map_answers(answers.nearest, adapter_hierarchy, hierarchy, level)[mask]
        correct[level, indices[mask]] = (expected == actual).double()
        criteria.append(criterion(expected, actual, len(nodes)))
    is_correct = correct[0, indices] == 1
    hits, totals = (labels.bincount(minlength=len(hierarchy.classes)).tolist() for labels in (truth[is_correct], truth))
    recall = {name: hit / total for name, hit, total in zip(hierarchy.classes, hits, totals, strict=True) if total}
    return Score(correct.nanmean(1).tolist(), criteria, recall, answers.accepted & ~is_correct, correct, indices)


def _map_answers(nearest: Tensor, source: Hierarchy, target: Hierarchy, level: int) -> Tensor:
    """Map nodes of `source` by name to those of `target` at `level`. Without that level, use the answered class."""
    column = level if level < nearest.shape[1] else 0
    classes, branches = dict(zip(target.classes, target.ancestors[level], strict=True)), set(source.branches)
    groups = {node: index for index, node in enumerate(target.nodes[level])}
    mapping = [
        classes.get(node[-1], UNKNOWN) if node in branches else groups.get(node, UNKNOWN)
        for node in source.nodes[column]
    ]
    return torch.tensor([*mapping, UNKNOWN])[nearest[:, column]]

"""The baseline way of recovering: plain fine-tuning of any module."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rcmodel.assessment.adapters.answers import ReferenceModel
from rcmodel.assessment.adapters.last_layer import find_last_layer, select_outputs_
from rcmodel.assessment.adapters.model_adapters import EventRecord, StaticModelAdapter, StreamBatch
from rcmodel.data import Hierarchy, LabeledImages, compute_balanced_weights, to_float
from rcmodel.model import Classifier
from rcmodel.training import Augmentation, SoftmaxObjective, Step

REPLAY_IMAGES_PER_CLASS = 100  # as in the paper


class FineTuningSettings(NamedTuple):
    learning_rate: float
    steps_per_iteration: int
    batch_size: int
    augmentation: Augmentation


class FineTuningAdapter(StaticModelAdapter):
    """Cross-entropy steps on the new labels, and on a FIFO replay buffer for each class.

    It has no detector, so it is told when a disturbance begins, which favours it.
    """

    reads_stream = True

    def __init__(
        self,
        module: nn.Module,
        classes: Sequence[str],
        replay: LabeledImages | None,
        settings: FineTuningSettings,
        seed: int,
        reference: ReferenceModel | None = None,
    ) -> None:
        super().__init__(module.requires_grad_(), Hierarchy.from_classes(classes), reference)
        if isinstance(module, Classifier) and module.encoder.config.frozen:
            module.encoder.requires_grad_(False)
        self._settings = settings
        self._generator = torch.Generator().manual_seed(seed)
        self._replay: dict[str, deque[Tensor]] = defaultdict(lambda: deque(maxlen=REPLAY_IMAGES_PER_CLASS))
        self._step: Step | None = None
        if replay is not None:
            pixels = replay.pixels.to(next(module.parameters()).device)
            self._add_to_replay(pixels, [classes[label] for label in replay.labels.tolist()])

    def process_batch(self, batch: StreamBatch, is_disturbed: bool) -> list[EventRecord]:
        self._add_to_replay(batch.labeled, batch.class_names)
        return self._run_steps(batch) if is_disturbed and batch.class_names else []

    def _run_steps(self, batch: StreamBatch) -> list[EventRecord]:
        events = []
        classes = self.hierarchy.classes
        if new_classes := sorted(set(batch.class_names) - set(classes)):
            select_outputs_(self.module, len(classes), range(len(classes)), len(new_classes))
            self.hierarchy, self._step = Hierarchy.from_classes([*classes, *new_classes]), None
            events.append(EventRecord(kind="new_class", rung=2, message=f"Added outputs for {', '.join(new_classes)}."))
        if self._step is None:
            head = find_last_layer(self.module, len(self.hierarchy.classes))
            self._step = Step(SoftmaxObjective(self.module, head), self._settings.learning_rate)
            events.append(EventRecord(kind="fine_tuning", rung=3, message="Started plain fine-tuning."))
        self.module.train()
        for _ in range(self._settings.steps_per_iteration):
            pixels, labels = self._sample_batch(batch)
            self._step(self._settings.augmentation(to_float(pixels), self._generator), labels)
        self.module.eval()
        self.update_count += 1
        return events

    def _sample_batch(self, batch: StreamBatch) -> tuple[Tensor, Tensor]:
        """Take up to half of the images from `batch`, and the rest from the replay buffer, balanced by class."""
        batch_size = self._settings.batch_size
        indices = torch.randperm(len(batch.class_names), generator=self._generator)[: batch_size // 2].tolist()
        samples = [(batch.labeled[index], batch.class_names[index]) for index in indices]
        replay = [(image, name) for name, images in self._replay.items() for image in images]
        weights = compute_balanced_weights([name for _, name in replay])
        drawn = torch.multinomial(weights, batch_size - len(samples), replacement=True, generator=self._generator)
        samples += [replay[index] for index in drawn.tolist()]
        labels = self.hierarchy.indices([name for _, name in samples])
        return torch.stack([image for image, _ in samples]), torch.tensor(labels, device=batch.labeled.device)

    def _add_to_replay(self, pixels: Tensor, class_names: list[str]) -> None:
        for image, name in zip(pixels, class_names, strict=True):
            self._replay[name].append(image)

"""A model with its way of recovering, from which each trial creates a new adapter."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import cast

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rcmodel.assessment.adapters.answers import ReferenceModel
from rcmodel.assessment.adapters.fine_tuning import FineTuningAdapter, FineTuningSettings
from rcmodel.assessment.adapters.last_layer import find_last_layer, select_outputs_
from rcmodel.assessment.adapters.model_adapters import Adapter, GuardedModelAdapter, RuntimeAdapter, StaticModelAdapter
from rcmodel.assessment.adapters.output_cache import OutputCache
from rcmodel.assessment.evaluation_split import EvaluationSplit
from rcmodel.assessment.sizes import Sizes
from rcmodel.data import Hierarchy, LabeledImages, Replay, Size
from rcmodel.errors import InputError, check_ranges
from rcmodel.inference import Predictor
from rcmodel.model import Classifier
from rcmodel.model.int8_encoder import get_int8_encoder, uses_int8
from rcmodel.runtime import Runtime, RuntimeSettings
from rcmodel.training import Augmentation, calibrate

RECOVERIES = {
    "runtime": "its runtime",
    "guard": "the weight guard",
    "fine-tune": "plain fine-tuning",
    "none": "no recovery",
}
FINE_TUNING_RATE = 1e-4


@dataclass(frozen=True)
class System:
    """`model` is in eval mode, and is only read or copied."""

    model: nn.Module
    hierarchy: Hierarchy
    recovery: str
    replay: Replay | None = None
    settings: RuntimeSettings = field(default_factory=RuntimeSettings)
    learning_rate: float = FINE_TUNING_RATE

    def __post_init__(self) -> None:
        if self.recovery not in RECOVERIES:
            raise InputError(f"recovery must be one of {', '.join(RECOVERIES)}, got {self.recovery!r}")
        check_ranges(self, {"learning_rate": (1e-9, 1)})
        if self.recovery == "runtime" and not isinstance(self.model, Classifier):
            raise InputError("only a model from rcmodel.train has a runtime; set recovery to guard, fine-tune or none")

    @property
    def device(self) -> torch.device:
        return get_device(self.model)

    @property
    def is_guarded(self) -> bool:
        return self.recovery == "guard" or (self.recovery == "runtime" and self.settings.parity)

    @property
    def can_learn(self) -> bool:
        return self.recovery in ("runtime", "fine-tune")

    @property
    def can_change_classes(self) -> bool:
        if isinstance(self.model, Classifier):
            return self.recovery != "fine-tune"
        return find_last_layer(self.model, len(self.hierarchy.classes)) is not None

    @cached_property
    def reference(self) -> ReferenceModel:
        """The undisturbed model, outside any runtime."""
        if self._shares_features and uses_int8(encoder := cast(Classifier, self.model).encoder):
            # It equals a runtime's serving encoder, so the trials find the test set's features in the cache.
            self._feature_cache.attach_to(get_int8_encoder(encoder))
        return ReferenceModel(self.model)

    def with_sizes(self, sizes: Sizes) -> "System":
        """Return a system whose runtime fine-tunes in batches of `sizes.batch` and hardens against `sizes.epsilon`."""
        return replace(self, settings=replace(self.settings, batch_size=sizes.batch, epsilon=sizes.epsilon))

    def with_recovery(self, recovery: str) -> "System":
        """Return a system that shares this one's cached answers."""
        system = replace(self, recovery=recovery)
        vars(system)["reference"] = self.reference
        return system

    def create_adapter(self, seed: int) -> Adapter:
        if self.recovery == "runtime" and isinstance(self.model, Classifier):
            return RuntimeAdapter(self._create_runtime(self.model, seed))
        module = copy.deepcopy(self.model)
        if not self.can_learn:
            adapter_type = GuardedModelAdapter if self.is_guarded else StaticModelAdapter
            return adapter_type(module, self.hierarchy, self.reference)
        # A horizontal flip may change the class, unless the module declares otherwise.
        augmentation = Augmentation(getattr(module, "augmentation", {}).get("flips", False))
        # It takes as many steps, on as many images, as the runtime may.
        step_count, batch_size = self.settings.steps_per_round, self.settings.batch_size
        settings = FineTuningSettings(self.learning_rate, step_count, batch_size, augmentation)
        replay = self.replay.memory if self.replay else None
        return FineTuningAdapter(module, self.hierarchy.classes, replay, settings, seed, self.reference)

    @torch.no_grad()
    def count_flops(self, size: Size) -> int:
        """Return the operations in the convolutions and matrix products for one image."""
        with FlopCounterMode(display=False) as counter:
            self.model(torch.zeros(1, 3, *size, device=self.device))
        return counter.get_total_flops()

    def choose_removable_classes(self, split: EvaluationSplit, seed: int) -> list[str]:
        """Return up to two classes of the data whose removal leaves two other classes, and every group."""
        available = split.available_class_mask[: len(self.hierarchy.classes)].nonzero()[:, 0]
        order = available[torch.randperm(len(available), generator=torch.Generator().manual_seed(seed))].tolist()
        member_counts = Counter(branch[:-1] for branch in self.hierarchy.branches)
        removable: list[str] = []
        for branch in (self.hierarchy.branches[index] for index in order):
            if member_counts[branch[:-1]] > 1 and len(removable) < min(2, len(order) - 2):
                member_counts[branch[:-1]] -= 1
                removable.append(branch[-1])
        return removable

    def without_classes(self, names: Sequence[str], split: EvaluationSplit) -> "System":
        """Return a copy whose head and replay data lack the classes `names`. Its backbone is unchanged."""
        classes = self.hierarchy.classes
        kept = [index for index, name in enumerate(classes) if name not in names]
        hierarchy = Hierarchy(tuple(self.hierarchy.branches[index] for index in kept))
        new_indices = torch.full((len(split.hierarchy.classes),), -1)
        new_indices[kept] = torch.arange(len(kept))

        def filter_images(images: LabeledImages) -> LabeledImages:
            labels = new_indices[images.labels]
            return LabeledImages(images.pixels[labels >= 0], labels[labels >= 0])

        replay = self.replay and Replay(filter_images(self.replay.memory), filter_images(self.replay.diagnostic))
        model = copy.deepcopy(self.model)
        if isinstance(model, Classifier):
            model.set_classes(hierarchy, model.head[0].prototypes.detach()[kept])
            _calibrate_model(model, replay, filter_images(split.adapting))
        else:
            select_outputs_(model, len(classes), kept)
        return replace(self, model=model, hierarchy=hierarchy, replay=replay)

    @property
    def _shares_features(self) -> bool:
        """Without parity the serving encoder is also the one that trains. A GPU encodes faster than the CPU hashes."""
        return self.recovery == "runtime" and self.is_guarded and self.device.type == "cpu"

    @cached_property
    def _feature_cache(self) -> OutputCache:
        """Every runtime encodes the same replay, stream and test images, so the trials share those features."""
        return OutputCache(Runtime(cast(Classifier, self.model), self.settings).serving.encoder)

    def _create_runtime(self, model: Classifier, seed: int) -> Runtime:
        runtime = Runtime(model, replace(self.settings, seed=seed))
        if self._shares_features:
            self._feature_cache.attach_to(runtime.serving.encoder)
        return runtime


def get_device(module: nn.Module) -> torch.device:
    return next(chain(module.parameters(), module.buffers())).device


def _calibrate_model(model: Classifier, replay: Replay | None, fallback: LabeledImages) -> None:
    """Calibrate on `replay`, or on alternate images of `fallback` for each part that `replay` lacks."""
    bank, held_out = (LabeledImages(fallback.pixels[start::2], fallback.labels[start::2]) for start in (0, 1))
    if replay:
        bank, held_out = replay.memory, replay.diagnostic if len(replay.diagnostic.labels) else held_out
    predictor = Predictor(model)
    bank_features, held_out_features = (predictor.compute_features([images.pixels]) for images in (bank, held_out))
    calibrate(model, bank_features, bank.labels, held_out_features, model.rejection, held_out.labels)
    model.replay = replay

"""Immutable model versions, which repair their own weights, and the version history."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from rcmodel.faults import WeightGuard
from rcmodel.inference import Predictor
from rcmodel.inference.degraded_answers import withhold_levels
from rcmodel.inference.feature_cache import FeatureCache, create_fast_encoder
from rcmodel.io.state_file import State, select_state
from rcmodel.model import Classifier, Judgement
from rcmodel.model.class_percentiles import ClassPercentiles
from rcmodel.model.description import pack_model
from rcmodel.runtime.samples import Samples
from rcmodel.runtime.serving_copy import (
    DamagedError,
    GuardContext,
    GuardedModule,
    WeightCheck,
    create_guarded_pair,
    read_verified,
)

Health = Literal["sound", "coarse", "refusing"]
ModelLoader = Callable[[State], Classifier]  # the inverse of `pack_model`


class FeatureExtractor(FeatureCache):
    """A guarded encoder with its feature cache. Versions that differ only in their heads share one."""

    def __init__(self, model: Classifier, context: GuardContext) -> None:
        super().__init__(model, self.encode_verified)
        self.master, self.serving = create_guarded_pair(model.encoder.eval(), "encoder.", create_fast_encoder, context)
        self._predictor = Predictor(model, self.serving.module)

    def encode(self, images: Tensor) -> Tensor:
        """Encode uint8 or [0, 1] images without verifying the weights."""
        return self._predictor.compute_features([images])

    def encode_verified(self, images: Tensor) -> Tensor:
        return read_verified([self.serving], lambda: self.encode(images))


class ModelVersion:
    """A model that is ready to answer. `extractor` must wrap `model.encoder`."""

    def __init__(self, model: Classifier, extractor: FeatureExtractor, context: GuardContext, number: int = 0) -> None:
        self.model, self.extractor, self.classes, self.number = model.eval(), extractor, model.classes, number
        decision = nn.ModuleDict({name: child for name, child in model.named_children() if name != "encoder"}).eval()
        master, serving = create_guarded_pair(decision, "", copy.deepcopy, context)
        self.master_modules, self.serving_modules = [extractor.master, master], [extractor.serving, serving]
        shared = {id(child): serving.module.get_submodule(name) for name, child in decision.items()}
        self.serving = copy.deepcopy(model, shared | {id(model.encoder): extractor.serving.module})
        model.register_state_dict_pre_hook(WeightCheck(self.master_modules))
        scores = model.held_out
        self.nearest_classes = [] if scores is None else [self.classes[i] for i in scores.nearest[:, 0].tolist()]
        self.typicality = ClassPercentiles(self.nearest_classes, [] if scores is None else scores.familiarity)
        self.lowest_trusted_level: int | None = None  # the lowest level at which damaged weights passed the diagnostic
        self.diagnosed_weights: WeightGuard | None = None  # detects further damage after that diagnostic
        self.is_frozen = model.encoder.config.frozen
        self._predictor = Predictor(self.serving, extractor.serving.module)
        self._scan_bytes = context.settings.scan_bytes

    @property
    def health(self) -> Health:
        if not any(module.is_unrecoverable for module in self.serving_modules):
            return "sound"
        return "refusing" if self.lowest_trusted_level is None else "coarse"

    def repair_weights(self) -> bool:
        """Scan and repair every module, and return whether all are exact."""
        results = [module.repair_weights() for module in (*self.master_modules, *self.serving_modules)]
        return all(results)

    @torch.no_grad()
    def judge(self, pixels: Tensor) -> tuple[Judgement, bool]:
        """Return the judgement and whether the weights were exact. If not, untrusted levels are withheld."""
        read = partial(self._predictor.judge, pixels)
        if self.health == "sound":
            try:
                return read_verified(self.serving_modules, read, self._scan_bytes), True
            except DamagedError:
                pass
        level, guard, judgement = self.lowest_trusted_level, self.diagnosed_weights, read()
        return withhold_levels(self.serving, judgement, level if guard and guard.check().intact else None), False

    @torch.no_grad()
    def compute_logits(self, samples: Samples) -> Tensor:
        return self.model.head.classify(self.extractor(samples))

    def copy_model(self, share_encoder: bool) -> Classifier:
        shared = {id(self.model.encoder): self.model.encoder} if share_encoder else {}
        return read_verified(self.master_modules, lambda: copy.deepcopy(self.model, dict(shared)))


@dataclass
class HistoryEntry:
    """What reverts one update. An update includes all commits of the fine-tuning task that follows it."""

    model: Classifier  # in service before the update
    version: int  # its number
    update_id: str
    description: str
    previous_labels: dict[int, str] = field(default_factory=dict)
    evidence_labels: list[str] = field(default_factory=list)  # of the samples that triggered the update
    since: int = 0  # the sequence number of the first of those samples


class VersionStore:
    """A prediction reads `current` once, so it never sees part of an update."""

    def __init__(self, model: Classifier, context: GuardContext) -> None:
        self.context = context
        self.current = ModelVersion(model, FeatureExtractor(model, context), context)
        self._history: deque[tuple[HistoryEntry, GuardedModule]] = deque(maxlen=context.settings.kept_versions)

    def serve(self, model: Classifier, extractor: FeatureExtractor) -> None:
        self.current = ModelVersion(model, extractor, self.context, self.current.number + 1)

    def get_entries(self) -> list[HistoryEntry]:
        return [entry for entry, _ in self._history.copy()]

    def push_entry(self, entry: HistoryEntry) -> None:
        self._history.append((entry, GuardedModule(entry.model, self.context, dict, "the version history")))

    def clear_history(self) -> None:
        self._history.clear()

    def pop_model(self) -> tuple[Classifier, FeatureExtractor]:
        """Remove the last history entry, and return a verified copy of its model."""
        entry, guarded = self._history.pop()
        encoder = self.current.model.encoder
        model = read_verified([guarded], lambda: copy.deepcopy(entry.model, {id(encoder): encoder}))
        is_shared = model.encoder is encoder
        return model, self.current.extractor if is_shared else FeatureExtractor(model, self.context)

    def state_dict(self) -> State:
        keys, cache = "version update_id description evidence_labels since", self.current.extractor.cache
        history = [
            select_state(entry, keys)
            | {"model": pack_model(entry.model), "previous_labels": list(entry.previous_labels.items())}
            for entry, guarded in self._history
            if guarded.repair_weights()
        ]
        features = (list(cache), torch.stack(list(cache.values()))) if cache else None
        model = pack_model(self.current.model)
        return {"number": self.current.number, "model": model, "features": features, "history": history}

    def load_state_dict(self, state: State, load_model: ModelLoader) -> None:
        """`state["model"]` must have been passed to the constructor."""
        self.current.number = state["number"]
        self.current.extractor.cache |= dict(zip(*state["features"], strict=True)) if state["features"] else {}
        for entry in state["history"]:
            model, previous_labels = load_model(entry["model"]), dict(entry["previous_labels"])
            model.encoder = self.current.model.encoder if self.current.is_frozen else model.encoder
            self.push_entry(HistoryEntry(**entry | {"model": model, "previous_labels": previous_labels}))

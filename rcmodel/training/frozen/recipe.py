"""Training on a frozen backbone. A head refits in about a second, so every image is scored by a model without it."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from rckernels.int8 import is_accelerated
from rcmodel.acceleration import choose_device
from rcmodel.data import Size, sample_round_robin, split_held_out
from rcmodel.io.files import PathLike
from rcmodel.model import Backbone, Classifier, EncoderConfig
from rcmodel.model.classifier import ReplayFeatures
from rcmodel.model.int8_encoder import supports_int8
from rcmodel.model.ood_scoring import BANK_SIZE
from rcmodel.model.patch_encoder import PatchEncoder, choose_blocks
from rcmodel.progress import log, progress
from rcmodel.training.augmentation_check import choose_augmentations
from rcmodel.training.calibration import ImageScores, score_features
from rcmodel.training.finalization import (
    ScoredSubset,
    Subset,
    check_max_error,
    choose_replay,
    finalize_,
    get_validation_subset,
)
from rcmodel.training.folds import NO_FOLD, assign_folds, sort_by_name
from rcmodel.training.frozen.extraction import Extraction, choose_reference
from rcmodel.training.frozen.hardening import harden_encoder_
from rcmodel.training.frozen.head_fitting import Hyperparameters, choose_hyperparameters, fit_head_
from rcmodel.training.frozen.precision_check import CHECKED_IMAGE_COUNT, measure_int8_margins
from rcmodel.training.frozen.row_cache import RowCache
from rcmodel.training.plan import choose_dtype, choose_feature_count
from rcmodel.training.settings import TrainSettings
from rcmodel.training.training_data import LabeledStore, Source, TrainingData, load_training_data

FOLD_COUNT = 5
MAX_LANDMARK_COUNT = 2048
CHUNK_SIZE = 1024  # descriptors in memory at once
# The runtime validates updates on images that the final model has not seen. Only large classes can spare them.
DIAGNOSTIC_FRACTION, MAX_DIAGNOSTIC_COUNT, MIN_DIAGNOSTIC_GROUP_COUNT = 0.1, 100, 15


@dataclass(frozen=True)
class HeadTrainer:
    """Fits all that follows the descriptors. Its models share `encoder`, so only the latest one is valid."""

    encoder: PatchEncoder
    data: TrainingData
    descriptors: RowCache
    settings: TrainSettings

    def fit(self, indices: Tensor, hyperparameters: Hyperparameters) -> Classifier:
        """Return an uncalibrated model trained on the training images `indices`."""
        hierarchy, embedding, labels = self.data.hierarchy, self.encoder.embedding, self.data.training.labels[indices]
        embedding.fit_(self.load(self.sample(indices, MAX_LANDMARK_COUNT)), hyperparameters.local_weight)
        feature_count = self.settings.features or choose_feature_count(len(hierarchy.classes))
        model = Classifier(self.encoder, hierarchy, feature_count, self.settings.preset).to(self.encoder.mean.device)
        features = self.embed(indices)
        # The same penalty in every fit gives the logits of the folds' heads the scale of the final head's.
        penalty = hyperparameters.compute_penalty(len(self.data.training.labels))
        fit_head_(model.head, features[:, : embedding.component_count], labels, penalty, self.settings)
        bank = sample_round_robin(labels, BANK_SIZE, torch.Generator().manual_seed(self.settings.seed))
        model.familiarity.fit_reference_(features[bank], labels[bank])
        return model.eval()

    def cross_fit(self, folds: Tensor, hyperparameters: Hyperparameters) -> ScoredSubset:
        """Score each fold with a model trained on the other folds."""
        indices, scores = [], []
        for fold in progress("Cross-fitting", folds[folds != NO_FOLD].unique().tolist(), unit=" folds"):
            model = self.fit((folds != fold).nonzero()[:, 0], hyperparameters)
            indices.append((folds == fold).nonzero()[:, 0])
            scores.append(self.score(model, indices[-1]))
        return ScoredSubset(Subset(self.data.training, torch.cat(indices)), _concatenate(scores), "cross-fitted")

    def score(self, model: Classifier, indices: Tensor) -> ImageScores:
        return _concatenate([score_features(model, self.embed(chunk)) for chunk in indices.split(CHUNK_SIZE)])

    def embed(self, indices: Tensor) -> Tensor:
        return torch.cat([self.encoder.embedding(self.load(chunk)) for chunk in indices.split(CHUNK_SIZE)])

    def load(self, indices: Tensor) -> Tensor:
        return self.descriptors[indices].to(self.encoder.mean.device)

    def sample(self, indices: Tensor, max_count: int) -> Tensor:
        generator = torch.Generator().manual_seed(self.settings.seed)
        return Subset(self.data.training, indices).sample(max_count, generator).indices


def train_frozen(
    source: Source,
    backbone: Backbone,
    sizes: tuple[Size, Size],
    settings: TrainSettings,
    output: PathLike | None,
    replay: bool,
) -> tuple[Classifier, list[Path]]:
    """Return the model, and the files to delete once it is saved. `sizes` are the source size and the input size."""
    device, generator = choose_device(settings.device), torch.Generator().manual_seed(settings.seed)
    config = EncoderConfig(backbone.name, *sizes, backbone.mean, backbone.std, choose_blocks(backbone.module))
    encoder = PatchEncoder(config, backbone.module).to(device).eval()
    data = load_training_data(source, config.source_size)
    labels, validation = data.training.labels, get_validation_subset(data)
    folds = _choose_folds(data.training)
    check_max_error(settings, data, int((folds != NO_FOLD).sum()), "training")
    is_diagnostic = torch.zeros(len(labels), dtype=torch.bool)
    if replay and validation is None:
        is_diagnostic[_choose_diagnostic(data.training, generator)] = True
    training = Subset(data.training, (~is_diagnostic).nonzero()[:, 0])
    if settings.adversarial:  # the training options are then those of the backbone, not of the head
        harden_encoder_(encoder, data.training.store, settings)
        settings = replace(settings, epochs=None, batch_size=None, learning_rate=None)
    # Robustness is measured on the float weights, which have gradients, so those are served.
    tries_int8 = settings.precision is None and not settings.adversarial and is_accelerated() and supports_int8(encoder)
    dtype = torch.int8 if tries_int8 and device.type == "cpu" else choose_dtype(settings, device)
    log.info(
        f"{len(labels):,} images of {len(data.hierarchy.classes):,} classes. Frozen {config.backbone} at "
        f"{config.input_size[0]} x {config.input_size[1]}, {str(dtype).removeprefix('torch.')} on {device}."
    )

    reference = choose_reference(labels, training.indices)
    extraction = Extraction(encoder, data, reference, folds, dtype, settings.seed, output)
    extraction.run()
    trainer = HeadTrainer(encoder, data, extraction.descriptors, settings)
    sample = trainer.sample(torch.arange(len(labels)), MAX_LANDMARK_COUNT)
    hyperparameters = choose_hyperparameters(encoder.embedding, trainer.load(sample), labels[sample], folds[sample])
    cross_fitted = trainer.cross_fit(folds, hyperparameters) if (folds != NO_FOLD).any() else None
    model = trainer.fit(training.indices, hyperparameters)
    model.adversarial, model.augmentation = settings.adversarial, choose_augmentations(data.training, settings)
    model.unreadable, model.pixel_format = data.unreadable, data.pixel_format

    held_out, row_offset = (
        (validation, len(labels)) if validation else (Subset(data.training, is_diagnostic.nonzero()[:, 0]), 0)
    )
    fitting = testing = cross_fitted or ScoredSubset(training, trainer.score(model, training.indices), None)
    if validation:
        testing = ScoredSubset(validation, trainer.score(model, validation.indices + row_offset), "validation")
    finalize_(model, fitting, testing, settings)
    if tries_int8:
        checked = trainer.sample(torch.arange(len(labels)), CHECKED_IMAGE_COUNT)
        encoder.int8_margins = measure_int8_margins(model, data.training.store[checked])
    if dtype == torch.int8 and encoder.int8_margins is None:
        log.info("Rounding to int8 would change this model's answers, so it is trained again in float32.")
        for path in extraction.paths:
            path.unlink(missing_ok=True)
        return train_frozen(source, backbone, sizes, replace(settings, precision="fp32"), output, replay)
    if replay:
        memory, diagnostic = choose_replay(model, training, held_out, generator)
        assert model.replay is not None
        features = (trainer.embed(indices).cpu() for indices in (memory.indices, diagnostic.indices + row_offset))
        model.replay_features = ReplayFeatures(model.replay.fingerprint, *features)
    return model, extraction.paths


def _choose_folds(data: LabeledStore) -> Tensor:
    order = sort_by_name(data.store.paths)
    folds = assign_folds(data.labels, data.groups, order, FOLD_COUNT)
    if (folds == NO_FOLD).all():  # each class is one group of near-duplicates, as from a fixed camera
        return assign_folds(data.labels, torch.arange(len(order)), order, FOLD_COUNT)
    return folds


def _choose_diagnostic(data: LabeledStore, generator: torch.Generator) -> Tensor:
    fraction = min(DIAGNOSTIC_FRACTION, MAX_DIAGNOSTIC_COUNT / len(data.labels))
    indices = split_held_out(data.store, data.labels, fraction, generator)[1]
    group_counts = torch.stack([data.labels, data.groups]).unique(dim=1)[0].bincount()
    return indices[group_counts[data.labels[indices]] >= MIN_DIAGNOSTIC_GROUP_COUNT]


def _concatenate(parts: list[ImageScores]) -> ImageScores:
    return ImageScores(*map(torch.cat, zip(*parts, strict=True)))

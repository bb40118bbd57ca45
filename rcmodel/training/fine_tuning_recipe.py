"""The recipe for thumbnails and adversarial training: the whole network learns, and held-out images calibrate it."""

import hashlib
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed

from rcmodel.inference import Predictor
from rcmodel.io.files import PathLike
from rcmodel.io.tensor_file import compute_checksum
from rcmodel.model import Backbone, Classifier
from rcmodel.model.ood_scoring import BANK_SIZE
from rcmodel.progress import log
from rcmodel.training.calibration import score_features
from rcmodel.training.checkpoint import Checkpoint
from rcmodel.training.finalization import (
    ScoredSubset,
    Subset,
    check_max_error,
    choose_replay,
    finalize_,
    get_validation_subset,
)
from rcmodel.training.job import Job, create_job
from rcmodel.training.loop import fit
from rcmodel.training.losses import PrototypeObjective
from rcmodel.training.plan import choose_feature_count
from rcmodel.training.settings import PRESETS, TrainSettings
from rcmodel.training.training_data import Source


def fine_tune(
    source: Source, backbone: Backbone, settings: TrainSettings, output: PathLike | None, replay: bool
) -> tuple[Classifier, list[Path]]:
    """Return the model, and the files to delete once it is saved."""
    job = create_job(source, backbone, settings)
    check_max_error(settings, job.data, len(job.held_out), "held-out")
    feature_count = settings.features or choose_feature_count(len(job.hierarchy.classes))
    model = Classifier(job.encoder, job.hierarchy, feature_count, settings.preset).to(job.device)
    model.adversarial, model.augmentation = settings.adversarial, job.augmentation
    model.unreadable, model.pixel_format = job.data.unreadable, job.data.pixel_format
    held_out = get_validation_subset(job.data) or Subset(job.data.training, job.held_out)
    _log_plan(job, len(held_out))

    checkpoint = None if output is None else _create_checkpoint(output, job, model, settings)
    group = distributed.group.WORLD if distributed.is_initialized() else None
    fit(job, PrototypeObjective(model, settings.loss or PRESETS[settings.preset], group), checkpoint)

    generator, predictor = torch.Generator().manual_seed(settings.seed), Predictor(model)
    training = Subset(job.data.training, job.training)
    bank = training.sample(BANK_SIZE, generator)
    model.familiarity.fit_reference_(
        predictor.compute_features(job.store.batches(bank.indices)).nan_to_num(), bank.labels
    )
    images = held_out or bank
    scores = score_features(model, predictor.compute_features(images.data.store.batches(images.indices)))
    scored = ScoredSubset(images, scores, "validation" if job.data.validation else "held-out" if held_out else None)
    finalize_(model, scored, scored, settings)
    if replay:
        choose_replay(model, training, held_out, generator)
    return model, [checkpoint.path] if checkpoint else []


def _create_checkpoint(output: PathLike, job: Job, model: Classifier, settings: TrainSettings) -> Checkpoint:
    step_settings = replace(settings, rejection=None, max_error=None)  # these two change no step
    weights = compute_checksum(model.state_dict())
    run = f"{job.store.fingerprint} {job.hierarchy} {job.plan} {step_settings} {weights}"
    return Checkpoint(Path(f"{output}.checkpoint"), hashlib.sha256(run.encode()).hexdigest())


def _log_plan(job: Job, held_out_count: int) -> None:
    height, width = job.encoder.config.input_size
    log.info(
        f"{len(job.training):,} training and {held_out_count:,} held-out images of {len(job.hierarchy.classes):,} "
        f"classes. Fine-tuning {job.encoder.config.backbone} at {height} x {width} for {job.plan.epochs} epochs in "
        f"batches of {job.plan.batch_size}, {str(job.plan.dtype).removeprefix('torch.')} on {job.device}."
    )

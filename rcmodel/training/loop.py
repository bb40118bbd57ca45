"""The epochs of a first training. Each step's draws follow from the seed and its number, so resuming is exact."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import update_bn

from rcmodel.acceleration import fast_math
from rcmodel.acceleration.cuda_graph import GraphedFunction
from rcmodel.data import sample_balanced_epoch, to_float
from rcmodel.distributed import get_rank_and_world_size
from rcmodel.errors import InputError
from rcmodel.model.backbones import CUSTOM
from rcmodel.progress import progress
from rcmodel.training.augment import Augmentation
from rcmodel.training.checkpoint import Checkpoint
from rcmodel.training.job import Job
from rcmodel.training.losses import Objective
from rcmodel.training.plan import SMALL_STEP_FRACTION
from rcmodel.training.step import Adversary, Step, compute_one_cycle_scale

MAX_REPEAT_COUNT = 10  # of one image in an epoch, when a small class is oversampled
LOSS_CHECK_INTERVAL = 20  # steps, since reading the loss makes a GPU wait
EPSILON_RAMP_FRACTION = 0.15  # of the steps
MIN_HARDENED_STEP_COUNT = 100  # after which a hardened model keeps the batch-norm statistics of its attacked images
BATCH_NORM_IMAGE_COUNT = 1024


class BatchTrainer:
    """Augment a uint8 batch on the CPU and take one step on it: on a GPU, in a CUDA graph if `use_graph`."""

    def __init__(self, step: Step, augmentation: Augmentation, use_graph: bool) -> None:
        self.step, self.augmentation = step, augmentation
        use_graph = use_graph and step.device.type == "cuda"
        self.graph = GraphedFunction(self._run_captured, step.optimizer, step.device) if use_graph else None

    def __call__(
        self,
        pixels: Tensor,
        labels: Tensor,
        learning_rate_scale: float,
        generator: torch.Generator,
        adversary: Adversary | None = None,
        graph_key: Hashable = None,
    ) -> Tensor:
        """Return the loss. `graph_key` must change with anything else that changes the computation."""
        if self.graph is not None and adversary is None:
            parameters = self.augmentation.draw_parameters(pixels.shape, generator)
            return self.graph((pixels.shape, graph_key), pixels, labels, torch.tensor(learning_rate_scale), *parameters)
        images = self.augmentation(to_float(pixels.to(self.step.device)), generator)
        return self.step(images, labels.to(self.step.device), learning_rate_scale, adversary, generator)

    def _run_captured(self, pixels: Tensor, labels: Tensor, learning_rate_scale: Tensor, *parameters: Tensor) -> Tensor:
        return self.step(self.augmentation.apply(to_float(pixels), *parameters), labels, learning_rate_scale)


def fit(job: Job, objective: Objective, checkpoint: Checkpoint | None = None) -> None:
    """Train through the plan, sharing each batch among the processes if there are several."""
    plan = job.plan
    rank, world_size = get_rank_and_world_size()
    step = Step(objective.train(), plan.learning_rate, dtype=plan.dtype, parallel=world_size > 1)
    # A graph would freeze any Python-side state or randomness of a caller's own backbone.
    train_batch = BatchTrainer(step, plan.augmentation, world_size == 1 and job.encoder.config.backbone != CUSTOM)
    first_step = checkpoint.restore(step) if checkpoint else 0
    with (
        progress("Training", total=plan.steps, initial=first_step, unit=" steps") as bar,
        run_deterministically(job.device),
    ):
        for number, indices in _iterate_batches(job, first_step):
            objective.advance(fraction := number / plan.steps)
            job.encoder.input_size = (
                fraction < SMALL_STEP_FRACTION and plan.small_size
            ) or job.encoder.config.input_size
            generator = reseed(job.device, _derive_seed(plan.seed, 1, number, rank))
            shard = indices[rank::world_size]
            adversary = plan.adversary
            if adversary and fraction < EPSILON_RAMP_FRACTION:  # a gradual start preserves pretrained features
                adversary = replace(adversary, epsilon=adversary.epsilon * fraction / EPSILON_RAMP_FRACTION)
            graph_key = job.encoder.input_size, objective.get_phase()
            scale = compute_one_cycle_scale(number, plan.steps)
            loss = train_batch(job.store[shard], job.labels[shard], scale, generator, adversary, graph_key)
            if number % LOSS_CHECK_INTERVAL == 0 or number == plan.steps - 1:
                if not loss.isfinite():
                    raise InputError(f"training diverged at step {number}; try a lower --learning-rate")
                bar.set_postfix_str(f"epoch {number // plan.steps_per_epoch + 1}/{plan.epochs}, loss {loss:.3f}", False)
            if checkpoint and rank == 0:
                checkpoint.save_if_due(step, number + 1)
            bar.update()
    job.encoder.input_size = job.encoder.config.input_size
    if not plan.adversary or plan.steps < MIN_HARDENED_STEP_COUNT:
        with run_deterministically(job.device):
            reseed(job.device, plan.seed)
            _recompute_batch_norm(job)
    objective.eval()


def _recompute_batch_norm(job: Job) -> None:
    """Measure the statistics anew: running ones lag behind a short training, and are noisy after small batches."""
    if all(layer.training for layer in job.encoder.modules()):  # else the user has frozen some
        batches = islice(_iterate_batches(job, 0), max(1, BATCH_NORM_IMAGE_COUNT // job.plan.batch_size))
        with fast_math(job.device, job.plan.dtype):
            update_bn((to_float(job.store[indices].to(job.device)) for _, indices in batches), job.encoder)


def _iterate_batches(job: Job, first: int) -> Iterator[tuple[int, Tensor]]:
    """Yield each step's number and image indices, from step `first` on."""
    plan = job.plan
    for epoch in range(first // plan.steps_per_epoch, plan.epochs):
        generator = torch.Generator().manual_seed(_derive_seed(plan.seed, 0, epoch, 0))
        order = job.training[sample_balanced_epoch(job.labels[job.training], MAX_REPEAT_COUNT, generator)]
        for index in range(plan.steps_per_epoch):
            if (number := epoch * plan.steps_per_epoch + index) >= first:
                yield number, order[index * plan.batch_size : (index + 1) * plan.batch_size]


def _derive_seed(*keys: int) -> int:
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


@contextmanager
def run_deterministically(device: torch.device) -> Iterator[None]:
    """Leave the caller's random state as it was, and keep cuDNN to algorithms that repeat."""
    devices = [device] if device.type == "cuda" else []
    cudnn = torch.backends.cudnn  # not `cudnn.flags`, which also resets the caller's TF32 settings
    previous = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = previous


def reseed(device: torch.device, seed: int) -> torch.Generator:
    """Seed the generators that a backbone's dropout draws from, and return the CPU's."""
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
    return torch.default_generator.manual_seed(seed)

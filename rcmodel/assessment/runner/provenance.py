"""What identifies a run: for its report, and for its job cache."""

import hashlib
import os
import platform
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import torch

from rcmodel.assessment.adapters.model_sources import LoadedModel
from rcmodel.assessment.adapters.preprocessing import Preprocessing
from rcmodel.assessment.evaluation_split import EvaluationSet, hash_file
from rcmodel.assessment.results.stress_results import Setup
from rcmodel.assessment.runner.trial_plan import TrialPlan
from rcmodel.data import Data
from rcmodel.io.tensor_file import compute_checksum

PACKAGES = "rckernels", "torch", "torchvision", "timm", "numpy", "scipy", "numba"


def create_setup(
    name: str,
    loaded: LoadedModel,
    preprocessing: Preprocessing,
    flops: int,
    data: Data,
    images: EvaluationSet,
    plan: TrialPlan,
    command: str | None,
) -> Setup:
    system, classes = plan.system, plan.system.hierarchy.classes
    lines = sorted(f"{digest} {classes[label]}\n" for digest, label in zip(images.digests, images.labels, strict=True))
    state = {key: value for key, value in loaded.module.state_dict().items() if isinstance(value, torch.Tensor)}
    return Setup(
        model=name,
        model_file=None if loaded.file is None else os.fspath(loaded.file),
        model_sha256=None if loaded.file is None else hash_file(loaded.file),
        weights_sha256=compute_checksum(state),
        flops=flops,
        preprocessing=str(preprocessing),
        recovery=system.recovery,
        learning_rate=system.learning_rate if system.recovery == "fine-tune" else None,
        classes=classes,
        data=os.fspath(data) if isinstance(data, str | os.PathLike) else None,
        data_sha256=hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest(),
        adapting_count=len(plan.split.adapting.labels),
        scoring_count=len(plan.split.scoring.labels),
        unreadable=images.store.unreadable,
        sizes=plan.sizes,
        seed=plan.seed,
        device=torch.cuda.get_device_name(system.device) if system.device.type == "cuda" else system.device.type,
        versions={"python": platform.python_version()} | {package: version(package) for package in PACKAGES},
        date=datetime.now(UTC).date().isoformat(),
        command=command,
    )


def compute_fingerprint(setup: Setup, images: EvaluationSet, plan: TrialPlan) -> str:
    """More seeds, other limits, another day or the same files by another path keep the finished jobs valid."""
    ignored: dict[str, Any] = {
        "model": "",
        "model_file": None,
        "data": None,
        "unreadable": {},
        "date": "",
        "command": None,
    }
    relevant = replace(setup, sizes=setup.sizes.with_seeds(1), **ignored)
    replay = plan.system.replay and plan.system.replay.fingerprint
    parts = relevant, plan.system.model, plan.split.hierarchy, images.store.fingerprint, replay
    return hashlib.sha256(ascii(parts).encode()).hexdigest()

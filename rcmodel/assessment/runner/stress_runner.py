"""`rcmodel.stress`: measure a classifier under corruptions, faults, attacks and drift, and write the report."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from rcmodel.assessment.adapters.preprocessing import Preprocessing
from rcmodel.assessment.adapters.system_config import FINE_TUNING_RATE, RECOVERIES
from rcmodel.assessment.adapters.system_factory import ModelOptions, create_system, open_model
from rcmodel.assessment.evaluation_split import load_images
from rcmodel.assessment.measurements.baseline import (
    Predictions,
    check_model_setup,
    predict_test_set,
    summarize_baseline,
)
from rcmodel.assessment.measurements.hardware_metrics import HardwareProfile
from rcmodel.assessment.report.formatting import describe_baseline
from rcmodel.assessment.results.limits import Limits
from rcmodel.assessment.results.stress_results import StressResults
from rcmodel.assessment.runner.job_cache import Job, JobCache, run_job, run_jobs, wait_for_processes
from rcmodel.assessment.runner.output_files import CACHE_DIRECTORY, REPORT_FILE, check_output_directory, write_results
from rcmodel.assessment.runner.provenance import compute_fingerprint, create_setup
from rcmodel.assessment.runner.stress_plan import PARTS, StressPlan
from rcmodel.assessment.runner.trial_plan import TrialPlan
from rcmodel.assessment.scenarios.corruptions import Corruption, select_corruptions
from rcmodel.assessment.scenarios.registry import ScenarioLike, get_default_scenarios, select_scenarios
from rcmodel.assessment.sizes import Sizes, get_short_sizes
from rcmodel.data import Data, HierarchyLike, Size, open_samples
from rcmodel.data.class_names import format_name_list
from rcmodel.distributed import get_rank_and_world_size
from rcmodel.errors import InputError
from rcmodel.io.files import PathLike
from rcmodel.model import Classifier
from rcmodel.progress import log
from rcmodel.proportions import compute_sample_size

BASELINE_JOB = "baseline"


def stress(
    model: nn.Module | PathLike,
    data: Data,
    output: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    device: str | torch.device | None = None,
    classes: Sequence[str] | None = None,
    hierarchy: HierarchyLike = None,
    size: Size | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    crop: float | Literal["none"] | None = None,
    bands: Sequence[int] | None = None,
    value_range: tuple[float, float] | None = None,
    recovery: str | None = None,
    learning_rate: float = FINE_TUNING_RATE,
    scenarios: Sequence[ScenarioLike] | None = None,
    corruptions: Sequence[str | Corruption] | None = None,
    skip: Collection[str] = (),
    full: bool = False,
    sizes: Sizes | None = None,
    seeds: int | None = None,
    epsilon: float | None = None,
    margin: float | None = None,
    seed: int = 0,
    min_accuracy: float | None = None,
    max_silent_error: float | None = None,
    min_resilience: float | None = None,
    hardware: HardwareProfile | None = None,
    path: PathLike | None = None,
    command: str | None = None,
) -> StressResults:
    """Stress copies of `model` with labeled images that it was not trained on.

    `model` is a module, a model file, a `.pt2` file, or `timm:NAME`, `torchvision:NAME` or `package.module:function`
    with optional `weights`. The keywords from `classes` to `value_range` describe a model that is not ours; a module
    receives floats in [0, 1] unless `mean` and `std` are set.

    `recovery` defaults to "runtime" for our classifier and "none" otherwise; "fine-tune" uses `learning_rate`. `skip`
    names parts to leave out. `margin` sets the number of flips so that each campaign has that 95% margin.

    With an `output` directory the report is written there, also after an interrupt, and the same call then resumes.
    `path`, the file that a module came from, and `command` are recorded in the report.
    """
    skipped_parts = {skip} if isinstance(skip, str) else set(skip)
    _check_arguments(skipped_parts, min_resilience, margin, seed)
    limits = Limits(min_accuracy, max_silent_error, min_resilience)
    selected_corruptions = select_corruptions(corruptions)
    selected_scenarios = None if scenarios is None else select_scenarios(scenarios)
    if output is not None:
        check_output_directory(Path(output), "reliability" not in skipped_parts)

    loaded = open_model(model, weights, size, device)
    if path is not None and os.path.isfile(path):
        loaded = replace(loaded, file=Path(path))
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else os.fspath(path or type(model).__name__)
    known = loaded.module.hierarchy if isinstance(loaded.module, Classifier) else None
    samples = open_samples(data, known=known, split="test")
    pairs = list(samples.pairs)
    options = ModelOptions(classes, hierarchy, size, mean, std, crop, bands, value_range)
    system, preprocessing = create_system(loaded, replace(samples, pairs=pairs), recovery, options)
    assert preprocessing.size is not None
    log.info("Preprocessing: %s.\nClass order: %s.", preprocessing, format_name_list(system.hierarchy.classes, 30))

    flops = system.count_flops(preprocessing.size)
    sizes = sizes or (Sizes() if full else get_short_sizes(flops, system.can_learn))
    sizes = sizes if seeds is None else sizes.with_seeds(seeds)
    sizes = sizes if epsilon is None else replace(sizes, epsilon=epsilon)
    sizes = sizes if margin is None else replace(sizes, flips=compute_sample_size(margin))
    system = replace(system, learning_rate=learning_rate).with_sizes(sizes)
    reader = preprocessing.read_store
    images, split = load_images(pairs, system.hierarchy, reader, system.device, sizes, seed, system.replay)

    selected_scenarios = selected_scenarios or select_scenarios(get_default_scenarios(full, flops))
    trial_plan = TrialPlan({} if "scenarios" in skipped_parts else selected_scenarios, system, split, sizes, seed)
    if trial_plan.skipped and not trial_plan.scenarios:
        raise InputError(" ".join(trial_plan.skipped))
    setup = create_setup(name, loaded, preprocessing, flops, data, images, trial_plan, command)
    profile = hardware or HardwareProfile()
    plan = StressPlan(setup, images, trial_plan, selected_corruptions, skipped_parts, limits, profile)
    return _run_plan(plan, preprocessing, None if output is None else Path(output))


def _check_arguments(skipped_parts: set[str], min_resilience: float | None, margin: float | None, seed: int) -> None:
    if unknown := skipped_parts - set(PARTS):
        raise InputError(f"skip must name parts among {', '.join(PARTS)}, got {format_name_list(sorted(unknown))}")
    if min_resilience is not None and "scenarios" in skipped_parts:
        raise InputError("min_resilience applies to the scenarios, so they cannot be skipped")
    if margin is not None and not 0.001 <= margin <= 0.5:
        raise InputError(f"margin must be a fraction from 0.001 to 0.5, such as 0.02, got {margin}")
    if not 0 <= seed < 2**62:
        raise InputError(f"seed must be from 0 to {2**62 - 1}, got {seed}")


def _run_plan(plan: StressPlan, preprocessing: Preprocessing, directory: Path | None) -> StressResults:
    system, images = plan.trial_plan.system, plan.images
    fingerprint = compute_fingerprint(plan.setup, images, plan.trial_plan)
    cache = JobCache(directory / CACHE_DIRECTORY, fingerprint) if directory else None
    predictions = Predictions(**run_job(BASELINE_JOB, Job(partial(predict_test_set, system, images)), cache))
    baseline = summarize_baseline(predictions, images, system.hierarchy.classes)
    warnings = check_model_setup(system, preprocessing, images, predictions, baseline)
    if images.replay_image_count:
        warnings.append(
            f"The data overlaps the model's own images: {images.replay_image_count} are in its replay data and are not "
            "scored. If it was trained on the others too, every accuracy here is too high; stress it with new images."
        )
    log.info(describe_baseline(baseline))
    for message in (*warnings, *plan.get_notes()):
        log.warning(message)
    scenario_names = ", ".join(plan.trial_plan.scenarios) or "none"
    log.info("Scenarios, with %s: %s.\nSizes: %s.", RECOVERIES[system.recovery], scenario_names, plan.setup.sizes)

    jobs, is_writer = plan.create_jobs(), get_rank_and_world_size()[0] == 0
    outputs: dict[str, Any] = {}
    try:
        run_jobs(jobs, cache, outputs)
    except BaseException:
        if directory and is_writer:
            write_results(plan.collect_results(predictions, baseline, warnings, outputs), directory)
            log.warning("Wrote a partial report to %s. The same command resumes the run.", directory / REPORT_FILE)
        raise
    results = plan.collect_results(predictions, baseline, warnings, outputs)
    if directory and cache:
        if is_writer:
            write_results(results, directory)
        wait_for_processes()  # the cache is needed until the results are on disk
        cache.remove_entries([BASELINE_JOB, *jobs])
    return results

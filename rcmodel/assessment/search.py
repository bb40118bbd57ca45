"""The search for the feature size and loss weights that maximise ηJ + (1 - η)R, which is eq 4 of the paper."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure

from rckernels.head import LossWeights
from rcmodel.assessment.adapters.preprocessing import Preprocessing
from rcmodel.assessment.adapters.system_config import System
from rcmodel.assessment.evaluation_split import load_images
from rcmodel.assessment.runner.job_cache import run_job
from rcmodel.assessment.runner.trial_plan import TrialPlan
from rcmodel.assessment.scenarios.registry import Scenario, select_scenarios
from rcmodel.assessment.sizes import Sizes, get_short_sizes
from rcmodel.data import DIRECTORY_HIERARCHY, Data, HierarchyLike, sample_round_robin, split_held_out
from rcmodel.data.sources import Sample
from rcmodel.errors import InputError, check_count
from rcmodel.io.files import PathLike, atomic_path, check_writable
from rcmodel.io.json_conversion import format_json
from rcmodel.model import DEFAULT_BACKBONE, Classifier
from rcmodel.progress import log
from rcmodel.training import LossSettings, TrainSettings, train
from rcmodel.training.job import Job, prepare, seed_generators

FORMAT_VERSION = 1
DEFAULT_SCENARIOS = "exchange", "blur", "fgsm"
FEATURE_COUNTS = 32, 64, 128, 256
WEIGHT_RANGE = 10  # the factor by which each loss weight is searched below and above its default
TESTING_FRACTION = 0.4
RESULTS_FILE, PLOT_FILE = "tuning.json", "trade-off.png"


@dataclass(frozen=True)
class Candidate:
    features: int  # N
    weights: dict[str, float]  # the fields of LossWeights
    criterion: float  # J, undisturbed
    resilience: float  # R on J, as the mean over the scenarios
    accuracy: float
    accuracy_resilience: float
    objective: float

    def to_json(self) -> dict[str, Any]:
        return {
            "features": self.features,
            "weights": self.weights,
            "criterion": self.criterion,
            "resilience": self.resilience,
            "accuracy": self.accuracy,
            "accuracy_resilience": self.accuracy_resilience,
            "objective": self.objective,
        }

    @property
    def settings(self) -> dict[str, Any]:
        """Keywords for `rcmodel.train`."""
        return {"features": self.features, "loss": LossSettings(LossWeights(**self.weights))}

    @property
    def recipe(self) -> str:
        """Python source that trains with `settings`."""
        weights = ", ".join(f"{name}={weight:.3g}" for name, weight in self.weights.items())
        return (
            "from rckernels.head import LossWeights\nfrom rcmodel.training import LossSettings, train\n"
            f"train(DATA, MODEL, features={self.features}, loss=LossSettings(LossWeights({weights})))"
        )


@dataclass(frozen=True)
class Tuning:
    eta: float
    scenarios: list[str]
    candidates: list[Candidate]  # in the order tried; the first has the default settings
    unreadable: dict[str, str]

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: candidate.objective)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "best": self.best.to_json(),
            "eta": self.eta,
            "scenarios": self.scenarios,
            "candidates": [candidate.to_json() for candidate in self.candidates],
            "unreadable": self.unreadable,
        }


def tune(
    data: Data,
    output: PathLike | None = None,
    *,
    eta: float = 0.5,
    trials: int = 12,
    images: int = 3000,
    scenarios: Sequence[str] = DEFAULT_SCENARIOS,
    sizes: Sizes | None = None,
    hierarchy: HierarchyLike = None,
    backbone: str = DEFAULT_BACKBONE,
    pretrained: bool = True,
    weights: PathLike | None = None,
    **changes: Any,
) -> Tuning:
    """Train `trials` models on a part of at most `images` of the data, and stress each on the rest.

    Further keywords, such as `epochs=3` or `seed=1`, are fields of `TrainSettings`.
    """
    try:
        import optuna
    except ImportError as error:
        raise InputError("the search needs Optuna; in the checkout, run: pip install '.[tune]'") from error
    if not 0 <= eta <= 1:
        raise InputError(f"eta must be in [0, 1], got {eta}")
    check_count("trials", trials)
    check_count("images", images, 20)
    selected, settings = select_scenarios(scenarios), replace(TrainSettings(**changes), recipe="fine-tune")
    if output is not None:
        check_writable(Path(output) / RESULTS_FILE)
    source: dict[str, Any] = {"backbone": backbone, "pretrained": pretrained, "weights": weights}
    with seed_generators(settings.seed):
        job = prepare(data, hierarchy, backbone, pretrained, weights, settings)
    training, testing = _split_samples(job, images, torch.Generator().manual_seed(settings.seed))
    settings = replace(settings, bands=None, value_range=None)  # those images have been converted already
    source["hierarchy"] = _convert_to_tree(job.hierarchy.branches) if hierarchy == DIRECTORY_HIERARCHY else hierarchy

    candidates: list[Candidate] = []
    default_weights = {name: weight for name, weight in LossSettings().weights._asdict().items() if weight}

    def evaluate_trial(trial: "optuna.Trial") -> float:
        features = trial.suggest_categorical("features", FEATURE_COUNTS)
        loss_weights = {
            name: trial.suggest_float(name, default / WEIGHT_RANGE, default * WEIGHT_RANGE, log=True)
            for name, default in default_weights.items()
        }
        model = train(
            training,
            settings=replace(settings, features=features, loss=LossSettings(LossWeights(**loss_weights))),
            **source,
        )
        criterion, resilience, accuracy, retained = _measure_model(model, selected, testing, sizes, settings.seed)
        objective = eta * criterion + (1 - eta) * resilience
        candidates.append(Candidate(features, loss_weights, criterion, resilience, accuracy, retained, objective))
        log.info("Trial %d of %d: N %d, J %.3f, R %.3f.", len(candidates), trials, features, criterion, resilience)
        if output is not None:  # so that an interrupt loses no finished trial
            _write_results(Tuning(eta, list(selected), candidates, job.store.unreadable), Path(output))
        return candidates[-1].objective

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(n_startup_trials=min(10, max(2, trials // 2)), seed=settings.seed % 2**32)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.enqueue_trial({"features": 128, **default_weights})
        study.optimize(evaluate_trial, trials)
    finally:
        optuna.logging.set_verbosity(verbosity)
    return Tuning(eta, list(selected), candidates, job.store.unreadable)


def _split_samples(job: Job, max_count: int, generator: torch.Generator) -> list[list[Sample]]:
    """Return images to train on, and others to stress with; `max_count` in total at most."""
    parts = split_held_out(job.store, job.labels, TESTING_FRACTION, generator)
    if not len(parts[1]):
        raise InputError("there are too few images to hold any out; give at least 10 of each class")
    samples: list[list[Sample]] = []
    for indices, fraction in zip(parts, (1 - TESTING_FRACTION, TESTING_FRACTION), strict=True):
        indices = indices[sample_round_robin(job.labels[indices], round(fraction * max_count), generator)]
        names = (job.hierarchy.classes[label] for label in job.labels[indices])
        samples.append(list(zip(job.store[indices], names, strict=True)))
    return samples


def _convert_to_tree(branches: Sequence[Sequence[str]]) -> dict[str, Any]:
    """Return a hierarchy as the nested mapping that `train` takes."""
    tree: dict[str, Any] = {}
    for branch in branches:
        node = tree
        for group in branch[:-1]:
            node = node.setdefault(group, {})
        node[branch[-1]] = None
    return tree


def _measure_model(
    model: Classifier, scenarios: dict[str, Scenario], samples: list[Sample], sizes: Sizes | None, seed: int
) -> tuple[float, float, float, float]:
    """Return J, R on J, the accuracy and R on accuracy, each as the mean over `scenarios`."""
    system, size = System(model, model.hierarchy, "runtime", model.replay), model.encoder.config.source_size
    sizes = sizes or get_short_sizes(system.count_flops(size)).with_seeds(1)
    split = load_images(samples, model.hierarchy, Preprocessing(size).read_store, model.device, sizes, seed)[1]
    plan = TrialPlan(scenarios, system.with_sizes(sizes), split, sizes, seed)
    if plan.skipped:
        raise InputError(" ".join(plan.skipped))
    results = plan.collect_results({name: run_job(name, job, None) for name, job in plan.create_jobs().items()})
    levels = [result.levels[0] for result in results.values() if result]
    return (
        fmean(level.baseline_criterion for level in levels),
        fmean(level.criterion_resilience for level in levels),
        fmean(level.baseline_accuracy.value for level in levels),
        fmean(level.resilience.value for level in levels),
    )


def plot_trade_off(tuning: Tuning) -> Figure:
    """Plot each candidate's J against its R, with a line along the Pareto front."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    points = [(candidate.criterion, candidate.resilience) for candidate in tuning.candidates]
    front = sorted(p for p in points if not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points))
    axes.plot(*zip(*front, strict=True), color="0.7", label="best trade-offs")
    for features, marker in zip(FEATURE_COUNTS, "v^os", strict=True):
        if matching := [p for p, c in zip(points, tuning.candidates, strict=True) if c.features == features]:
            axes.plot(*zip(*matching, strict=True), marker, label=f"N = {features}")
    best = tuning.best.criterion, tuning.best.resilience
    axes.plot(*best, "o", ms=16, mfc="none", color="black", label=f"best at η = {tuning.eta:g}")
    axes.annotate("defaults", points[0], (0, -20), textcoords="offset points", ha="center")
    axes.set(xlabel="criterion J, undisturbed", ylabel="resilience R")
    axes.margins(0.12)
    figure.legend(loc="outside right upper", frameon=False, labelspacing=1)
    return figure


def _write_results(tuning: Tuning, directory: Path) -> None:
    with atomic_path(directory / RESULTS_FILE) as partial_path:
        partial_path.write_text(format_json(tuning))
    with atomic_path(directory / PLOT_FILE) as partial_path:
        plot_trade_off(tuning).savefig(partial_path, dpi=130)

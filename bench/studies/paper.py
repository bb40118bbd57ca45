"""The paper's protocol, for its own recipe, a softmax baseline with plain fine-tuning, and our defaults.

    python bench/studies/paper.py cifar10 work                          # the paper's lengths
    python bench/studies/paper.py cifar10 work --backbone resnet50.tv_in1k
    python bench/studies/paper.py cifar10 work --scale brief --size 32 --rows 'faults-*'

DATA holds train/CLASS/, test/CLASS/ and hierarchy.yaml. 70% of the training images train the models, the rest feed the
stream, and the test images score. Each finished trial is stored in WORK, and the same command resumes.
Start several processes to divide the work; each prints the tables of what is done, and writes WORK/paper.md and
WORK/figure4.png. Trials run seed by seed, so an interrupted run has fewer seeds and not fewer rows.
"""

import argparse
import json
import math
import random
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import paper_tables
from paper_jobs import Job, run_jobs
from paper_models import ModelSpec, ModelStore, add_model_options, compute_digest

from rcmodel.acceleration import keep_freed_memory
from rcmodel.assessment.adapters.system_config import FINE_TUNING_RATE
from rcmodel.assessment.scenarios.disturbances import LabelExchange, LabelNoise
from rcmodel.assessment.scenarios.registry import ATTACK_LEVELS, FAULT_RATES, SCENARIOS, Scenario
from rcmodel.assessment.scenarios.trial import Trial
from rcmodel.assessment.scenarios.trial_runner import run_trial
from rcmodel.assessment.sizes import Sizes
from rcmodel.data import Hierarchy
from rcmodel.io.files import atomic_path
from rcmodel.progress import log
from rcmodel.training.job import seed_generators

RECIPES = "ours", "softmax", "paper"
FEW_LABELS = 0.2  # the labeled fraction in the rows that count labels, for a finer count
PAPER = Sizes(scoring=10_000, attacked=1000, points=40)
BRIEF = Sizes(calm=5, scoring=5000, points=14, seeds=1, attack_seeds=1)
BRIEF_ATTACK = replace(BRIEF, calm=2, control=30, batch=32, attacked=200, points=4, queries=100)
BRIEF_LABELED = 0.8  # of such a batch, which is as many labels as the paper gives, and fewer other images to attack
TOY = Sizes(calm=1, control=4, batch=40, scoring=100, attacked=12, points=3, queries=14, steps=2).with_seeds(1)
# For each scale, the epochs of training, and the sizes of each family of rows.
SCALES = {
    "paper": (None, defaultdict(lambda: PAPER, calm=replace(PAPER, control=2000, seeds=1))),
    "brief": (
        4,
        {
            "faults": replace(BRIEF, calm=1, control=5, scoring=500, points=3),
            "cma-es": BRIEF_ATTACK,
            "labels": BRIEF,
            "calm": replace(BRIEF, control=2000, points=2),
        },
    ),
    "toy": (1, defaultdict(lambda: TOY)),
}
SCALABLE = "calm control batch scoring attacked points seeds attack_seeds fault_seeds queries steps".split()  # noqa: SIM905
CIFAR10_PAIRS = {"new": ["bird,horse", "dog,ship"], "exchange": ["automobile,truck", "cat,dog"]}


@dataclass(frozen=True)
class Row:
    name: str
    family: str
    scenario: Scenario
    without: tuple[str, ...] = ()  # the classes that its model lacks
    recipes: tuple[str, ...] = RECIPES
    uses_every_size: bool = False  # it runs at each N, and not only at the last
    order: float = 0.0  # lower runs first: long rows are early, and the least important ones last


def list_rows(options: argparse.Namespace, hierarchy: Hierarchy) -> list[Row]:
    rows = [
        Row(f"{family}-{value}", family, SCENARIOS[f"{family}-{value}"], uses_every_size=True)
        for family, values in (("faults", FAULT_RATES), ("cma-es", ATTACK_LEVELS))
        for value in values
    ]
    for kind in ("new", "exchange"):
        for index, pair in enumerate(_choose_pairs(kind, getattr(options, kind), hierarchy)):
            scenario = SCENARIOS["new-classes" if kind == "new" else kind]
            if kind == "exchange":
                scenario = replace(scenario, disturbances=(LabelExchange(pair),))
            row = Row("-".join([kind, *pair]), "labels", scenario, pair if kind == "new" else (), order=0.3 * index)
            few = replace(scenario, labeled_fraction=FEW_LABELS)
            rows += row, replace(row, name=f"{row.name}-few", scenario=few, order=row.order + 0.1)
    rows.append(Row("again", "labels", Scenario("Training again", (), 1.0), recipes=("ours", "paper")))
    rows.append(Row("calm", "calm", Scenario("Wrong labels", (LabelNoise(0.05),)), order=-0.2))
    if options.scale == "brief":
        rows = [
            replace(r, scenario=replace(r.scenario, labeled_fraction=BRIEF_LABELED)) if r.scenario.has_attack else r
            for r in rows
        ]
    return [row for row in rows if any(fnmatch(row.name, pattern) for pattern in options.rows)]


def _choose_pairs(kind: str, requested: list[str] | None, hierarchy: Hierarchy) -> list[tuple[str, ...]]:
    if not requested and {"automobile", "bird", "horse", "truck"} <= set(hierarchy.classes):
        requested = CIFAR10_PAIRS[kind]
    if requested:
        return [tuple(hierarchy.classes[index] for index in hierarchy.indices(pair.split(","))) for pair in requested]
    rng = random.Random(kind)
    group = rng.choice(hierarchy.branches)[:-1]
    return [tuple(rng.sample([branch[-1] for branch in hierarchy.branches if branch[:-1] == group], 2))]


def get_row_sizes(row: Row, options: argparse.Namespace) -> Sizes:
    requested = {name: value for name in SCALABLE if (value := getattr(options, name))}
    return replace(SCALES[options.scale][1][row.family], **requested)


def plan_trials(rows: list[Row], store: ModelStore) -> list[tuple[Row, ModelSpec, Job]]:
    """Return every trial, in order of priority."""
    options, trials = store.options, []
    for row in rows:
        sizes = get_row_sizes(row, options)
        seeds = row.scenario.get_trial_count(sizes)
        key = compute_digest(store.key, sizes.with_seeds(1), row.scenario.labeled_fraction, options.softmax_rate)
        for recipe in (recipe for recipe in row.recipes if recipe in options.recipes):
            for features in options.features if row.uses_every_size and recipe != "softmax" else options.features[-1:]:
                model = ModelSpec(recipe, features, row.without)
                dependencies = (*store.get_dependencies(model), *store.get_dependencies(replace(model, without=())))
                # The other sizes, and the peers in the longest row, wait until the rest has all its fault seeds.
                order = row.order + 0.9 * (features != options.features[-1])
                order += 2 * (row.family == "calm" and recipe != "ours")
                for seed in range(seeds):
                    path = options.work / "trials" / f"{row.name}.{model}.{seed}.{key}.json"
                    job = Job(path, partial(run_row, row, model, sizes, seed, store, path), dependencies)
                    trials.append((order + (seed / seeds * 0.8 if row.family == "faults" else seed), row, model, job))
    return [(row, model, job) for _, row, model, job in sorted(trials, key=lambda trial: trial[0])]


def run_row(row: Row, model: ModelSpec, sizes: Sizes, seed: int, store: ModelStore, path: Path) -> None:
    with seed_generators(seed):
        system = store.create_untrained_system(model) if row.name == "again" else store.get_system(model)
    reference = store.get_system(replace(model, without=())) if row.without or row.name == "again" else None
    trial = run_trial(row.scenario, system, store.split, sizes, seed, reference)
    with atomic_path(path) as partial_path:
        partial_path.write_text(json.dumps(asdict(trial)))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path)
    add("work", type=Path)
    add("--scale", choices=SCALES, default="paper", help="brief, with --size 32, is for hours of a CPU")
    add("--rows", nargs="+", default=["*"], help="patterns: faults-* cma-es-* new-* exchange-* again calm")
    add("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    add("--features", nargs="+", type=int, default=[64, 128], help="N; rows outside Tables 1-4 take the last")
    add("--new", nargs="+", metavar="A,B", help="pairs of new classes")
    add("--exchange", nargs="+", metavar="A,B", help="pairs of exchanged classes")
    add_model_options(parser)
    parser.add_argument("--softmax-rate", type=float, default=FINE_TUNING_RATE, help="the rate of plain fine-tuning")
    for name in SCALABLE:
        add(f"--{name.replace('_', '-')}", type=int, help="overrides the scale's, in every row; see Sizes")
    add("--seconds", type=float, default=math.inf, help="start no job after this long; 0 only prints the tables")
    options = parser.parse_args()
    options.epochs = options.epochs or SCALES[options.scale][0]
    return options


def main() -> None:
    options = parse_arguments()
    keep_freed_memory()
    log.setLevel("WARNING")
    store = ModelStore(options)
    rows = list_rows(options, store.hierarchy)
    trials = plan_trials(rows, store)
    models = {other.path: other for _, _, job in trials for other in job.dependencies}
    run_jobs([*store.shards, *models.values(), *(job for _, _, job in trials)], options.seconds)

    done = defaultdict(list)
    for row, model, job in trials:
        if job.path.exists():
            done[row.name, model.recipe, model.features].append(Trial(**json.loads(job.path.read_bytes())))
    tables = paper_tables.ResultTables(done, [row.name for row in rows], options.features, len(store.hierarchy.classes))
    scale = {row.family: get_row_sizes(row, options) for row in rows}
    failed = [job.path.stem for job in (*models.values(), *(job for _, _, job in trials)) if job.error_path.exists()]
    lines = [
        f"{options.data.name}, {options.images or 'all'} images, {store.training}; {sum(map(len, done.values()))} of "
        f"{len(trials)} trials are done, and {len(failed)} jobs failed{': ' * bool(failed)}{', '.join(failed[:5])}.\n",
        *(f"- {family}: {sizes}" for family, sizes in scale.items()),
        tables.format_markdown(),
    ]
    with atomic_path(options.work / "paper.md") as partial_path:
        partial_path.write_text("\n".join(lines))
    with atomic_path(options.work / "figure4.png") as partial_path:
        tables.plot_figure().savefig(partial_path, dpi=110)
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rcmodel.cli.console import Json, exit_if_unreadable, print_json, print_table
from rcmodel.cli.options import Data, Device, Model, Rejection, Seed, open_model
from rcmodel.cli.performance_output import format_counts, format_estimate
from rcmodel.errors import InputError

if TYPE_CHECKING:
    from rcmodel.assessment.evaluation import Attack, Evaluation

# The attack that each option belongs to.
OPTION_ATTACKS = {"steps": "pgd", "restarts": "pgd", "queries": "cma-es", "pixels": "cma-es"}


def evaluate(
    model: Model,
    data: Data,
    unknown: Annotated[Path | None, Option(metavar="DIR", help="Images of no known class, for the AUROC.")] = None,
    attack: Annotated[str | None, Option(metavar="NAME", help="Attack each image: fgsm, pgd or cma-es.")] = None,
    epsilon: Annotated[
        str | None, Option(metavar="EPS", help="The attack's L-infinity radius. [default: 3/255]")
    ] = None,
    steps: Annotated[int | None, Option(help="The step count of pgd. [default: 10]")] = None,
    restarts: Annotated[int | None, Option(help="The restart count of pgd. [default: 1]")] = None,
    queries: Annotated[int | None, Option(help="Queries of cma-es per image. [default: 500]")] = None,
    pixels: Annotated[int | None, Option(help="Have cma-es change only this many pixels.")] = None,
    limit: Annotated[int | None, Option(help="Use only this many images, evenly spaced over the data.")] = None,
    rejection: Rejection = None,
    seed: Seed = 0,
    device: Device = None,
    json: Json = False,
) -> None:
    """Score a model on labeled images, clean or under attack."""
    from rcmodel.assessment import evaluation

    options = {"epsilon": epsilon, "steps": steps, "restarts": restarts, "queries": queries, "pixels": pixels}
    attack_function = choose_attack(attack, seed, {name: value for name, value in options.items() if value is not None})
    result = evaluation.evaluate(open_model(model, device, rejection), data, unknown, attack_function, limit)
    if json:
        print_json(asdict(result))
    else:
        print_evaluation(result)
    exit_if_unreadable(len(result.unreadable))


def choose_attack(name: str | None, seed: int, options: dict[str, Any]) -> "Attack | None":
    from rcmodel.attacks import ATTACKS, parse_epsilon

    name = name and name.lower().replace("_", "-")
    if name is not None and name not in ATTACKS:
        raise InputError(f"--attack must be one of {', '.join(ATTACKS)}, got '{name}'")
    for option in options:
        if name is None or OPTION_ATTACKS.get(option, name) != name:
            raise InputError(f"--{option} needs --attack {OPTION_ATTACKS.get(option, 'NAME')}")
    if "epsilon" in options:
        options["epsilon"] = parse_epsilon(options["epsilon"])
    return None if name is None else partial(ATTACKS[name], seed=seed, **options)


def print_evaluation(result: "Evaluation") -> None:
    intervals = result.intervals
    print(f"{result.images:,} images: accuracy {result.accuracy:.2%}, criterion J {result.criterion:.3f}")
    if result.auroc is not None:
        print(f"Unknown images: AUROC {result.auroc:.3f}")
    print()
    figures = {
        "accuracy": intervals.accuracy,
        "without a class": intervals.rejected,
        "silently wrong": intervals.accepted_wrong,
        "wrong among answers": intervals.answered_wrong,
        "unknown images without a class": intervals.unknown_rejected,
    }
    print_table(
        ["figure", "value (95% interval)", "images"],
        [(name, format_estimate(estimate), format_counts(estimate)) for name, estimate in figures.items() if estimate],
    )
    if len(result.levels) > 1:
        print()
        print_table(
            ["level", "right", "rejected", "silently wrong"],
            [
                (row.level or "0 (classes)", f"{row.right:.2%}", f"{row.rejected:.2%}", f"{row.silently_wrong:.2%}")
                for row in result.levels
            ],
        )
    print()
    print_table(
        ["class", "recall", "answered recall", "images"],
        [
            (name, format_estimate(recall), format_estimate(intervals.answered_recall[name]), format_counts(recall))
            for name, recall in intervals.recall.items()
        ],
    )

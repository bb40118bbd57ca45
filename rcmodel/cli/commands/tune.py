from pathlib import Path
from typing import Annotated

from typer import Option

from rcmodel.cli.commands.train import parse_bands
from rcmodel.cli.console import Json, exit_if_unreadable, print_json, print_message, print_table
from rcmodel.cli.options import Data, Device, Seed


def tune(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the results and plot.")] = Path("tuning"),
    eta: Annotated[float, Option(help="The weight of J, from 0 to 1; the rest goes to R.")] = 0.5,
    trials: Annotated[int, Option(help="How many models to train and stress.")] = 12,
    images: Annotated[int, Option(help="The maximum number of images to use.")] = 3000,
    scenario: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat for more. [default: exchange, blur and fgsm]")
    ] = None,
    hierarchy: Annotated[str | None, Option(metavar="FILE", help="As for `train`.")] = None,
    backbone: Annotated[str, Option(metavar="NAME", help="As for `train`.")] = "resnet18.tv_in1k",
    pretrained: Annotated[bool, Option(help="As for `train`.")] = True,
    weights: Annotated[Path | None, Option(metavar="FILE", help="As for `train`.")] = None,
    flips: Annotated[bool, Option(help="As for `train`.")] = True,
    bands: Annotated[str | None, Option(metavar="N[,N,N]", help="As for `train`.")] = None,
    value_range: Annotated[tuple[float, float] | None, Option(metavar="LOW HIGH", help="As for `train`.")] = None,
    epochs: Annotated[int, Option(help="Of each model.")] = 3,
    seed: Seed = 0,
    device: Device = None,
    json: Json = False,
) -> None:
    """Search for the feature size and loss weights with the best ηJ + (1 - η)R."""
    from rcmodel.acceleration import keep_freed_memory
    from rcmodel.assessment import search

    keep_freed_memory()
    result = search.tune(
        data,
        output,
        eta=eta,
        trials=trials,
        images=images,
        scenarios=scenario or search.DEFAULT_SCENARIOS,
        hierarchy=hierarchy,
        backbone=backbone,
        pretrained=pretrained,
        weights=weights,
        flips=flips,
        bands=None if bands is None else parse_bands(bands),
        value_range=value_range,
        epochs=epochs,
        seed=seed,
        device=device,
    )
    if json:
        print_json(result.to_json())
    else:
        ranked = sorted(enumerate(result.candidates, 1), key=lambda pair: -pair[1].objective)
        rows = []
        for number, candidate in ranked:
            scores = candidate.objective, candidate.criterion, candidate.resilience, candidate.accuracy
            loss_weights = (f"{weight:.2g}" for weight in candidate.weights.values())
            rows.append([number, *(f"{score:.3f}" for score in scores), candidate.features, *loss_weights])
        print_table(["trial", "objective", "J", "R", "accuracy", "N", *result.best.weights], rows)
        print(f"\nTrial 1 has the defaults. To train with the best:\n{result.best.recipe}")
    print_message(f"Wrote {output / search.RESULTS_FILE} and {output / search.PLOT_FILE}.")
    exit_if_unreadable(len(result.unreadable))

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from rcmodel.cli.console import exit_if_unreadable, print_message
from rcmodel.cli.options import Data, Device, Seed
from rcmodel.cli.performance_output import describe_expected_performance
from rcmodel.errors import InputError

AUTO = "By default it is chosen from the data."
TUNING = "Giving it selects fine-tuning."
TESTED = "By default, only if held-out folds show no harm."


def train(
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    hierarchy: Annotated[
        str | None,
        Option(metavar="FILE", help="A YAML mapping of groups to classes, or 'folders' for nested directories."),
    ] = None,
    validation: Annotated[
        Path | None, Option(metavar="DIR", help="Other labeled images, which set the thresholds and give the figures.")
    ] = None,
    rejection: Annotated[
        float | None, Option(help="The fraction of known images to leave without a class. By default 0.05 to 0.1.")
    ] = None,
    max_error: Annotated[
        float | None, Option(help="Reject more, until at most this fraction of the answers is wrong (95% confidence).")
    ] = None,
    recipe: Annotated[str, Option(help="frozen (for photographs), fine-tune (for thumbnails), or auto.")] = "auto",
    backbone: Annotated[
        str | None,
        Option(help="A timm model, torchvision:NAME, or tiny. By default DINOv2-S if frozen, else resnet18.tv_in1k."),
    ] = None,
    weights: Annotated[Path | None, Option(help="The backbone's pretrained weights, instead of a download.")] = None,
    pretrained: Annotated[bool, Option(help="Start from pretrained weights.")] = True,
    size: Annotated[int | None, Option(help=f"The side of the backbone's input. {AUTO}")] = None,
    epochs: Annotated[int | None, Option(help=f"{AUTO} {TUNING}")] = None,
    batch_size: Annotated[int | None, Option(help=f"{AUTO} {TUNING}")] = None,
    learning_rate: Annotated[float | None, Option(help=f"{AUTO} {TUNING}")] = None,
    features: Annotated[int | None, Option(help=f"The number N of sigmoid features. {AUTO}")] = None,
    flips: Annotated[bool | None, Option(help=f"Mirror images when fine-tuning. {TESTED}")] = None,
    colour: Annotated[bool | None, Option(help=f"Vary colours when fine-tuning on few images. {TESTED}")] = None,
    adversarial: Annotated[str | None, Option(metavar="EPS", help="Harden against attacks up to e.g. 3/255.")] = None,
    adversarial_steps: Annotated[int, Option(help="Attack steps for each batch: 1 is fast, and more are PGD.")] = 1,
    preset: Annotated[str, Option(help="default, or paper for the recipe as printed.")] = "default",
    bands: Annotated[
        str | None, Option(metavar="N[,N,N]", help="The bands of multi-band images to use, counted from 1.")
    ] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help=f"The sensor values of black and white. {AUTO}")
    ] = None,
    replay: Annotated[bool, Option(help="Keep some images beside the model, for `adapt`.")] = True,
    precision: Annotated[
        str | None, Option(help="bf16 or fp32. By default the fastest, which for photographs on a CPU is int8.")
    ] = None,
    device: Device = None,
    seed: Seed = 0,
) -> None:
    """Train a classifier, or with one class a detector of anything else. After an interrupt, the command resumes."""
    from rcmodel import acceleration, attacks, training
    from rcmodel.data import Replay
    from rcmodel.distributed import process_group

    acceleration.keep_freed_memory()
    with process_group(device) as process:
        options: dict[str, Any] = {
            "hierarchy": hierarchy,
            "validation": validation,
            "rejection": rejection,
            "max_error": max_error,
            "recipe": recipe,
            "backbone": backbone,
            "weights": weights,
            "pretrained": pretrained,
            "size": size,
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "features": features,
            "flips": flips,
            "colour": colour,
            "adversarial": None if adversarial is None else attacks.parse_epsilon(adversarial),
            "adversarial_steps": adversarial_steps,
            "preset": preset,
            "bands": None if bands is None else parse_bands(bands),
            "value_range": value_range,
            "replay": replay,
            "precision": precision,
            "device": process.device,
            "seed": seed,
        }
        model = training.train(data, output, **options)
    if process.rank:
        raise typer.Exit
    print_message(f"Wrote {output}.")
    if model.replay:
        count = len(model.replay.memory.labels) + len(model.replay.diagnostic.labels)
        print_message(
            f"Wrote {Replay.get_path_for_model(output)}: {count:,} of your images, for `adapt`. --no-replay omits it."
        )
    for line in describe_expected_performance(model):
        print_message(line)
    exit_if_unreadable(len(model.unreadable))


def parse_bands(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError as error:
        raise InputError(f"--bands must be band numbers such as 4 or 1,2,3, got '{text}'") from error

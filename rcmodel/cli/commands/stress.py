import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from rcmodel.cli.commands.train import parse_bands
from rcmodel.cli.console import Json, exit_if_unreadable, print_json, print_message, print_table
from rcmodel.cli.options import Data, Device, Seed
from rcmodel.errors import InputError

LIMIT_NOT_SHOWN = 3  # the exit status; 1 and 2 are for errors
MODEL_HELP = "A model file, timm:NAME, torchvision:NAME, a .pt2 file, or package.module:function."


def stress(
    model: Annotated[str, Argument(metavar="MODEL", help=MODEL_HELP)],
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For report.html and results.json.")],
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="A checkpoint for a named model or a function.")
    ] = None,
    classes: Annotated[
        str | None,
        Option(metavar="A,B|FILE", help="The class of each output, or a file of one per line. [default: sorted]"),
    ] = None,
    hierarchy: Annotated[Path | None, Option(metavar="FILE", help="Groups of classes, as for `train`.")] = None,
    size: Annotated[str | None, Option(metavar="N|HxW", help="The input size. [default: the model's]")] = None,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="For normalisation. [default: the model's]")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="For normalisation. [default: the model's]")] = None,
    crop: Annotated[
        str | None, Option(metavar="FRACTION|none", help="The centre crop; none stretches. [default: the model's]")
    ] = None,
    bands: Annotated[str | None, Option(metavar="N,N,N", help="One or three bands of multi-band images.")] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option(metavar="LOW HIGH", help="The sensor values of black and white.")
    ] = None,
    recovery: Annotated[
        str | None, Option(metavar="HOW", help="runtime, guard, fine-tune or none. [default: runtime if it has one]")
    ] = None,
    learning_rate: Annotated[float, Option(help="Of --recovery fine-tune.")] = 1e-4,
    full: Annotated[bool, Option("--full", help="Every scenario, at the paper's length. It takes hours.")] = False,
    scenario: Annotated[
        list[str] | None, Option(metavar="NAME", help="Run only this, such as pgd or module:function; repeatable.")
    ] = None,
    corruption: Annotated[
        list[str] | None, Option(metavar="NAME", help="Sweep only this, such as jpeg or module:function; repeatable.")
    ] = None,
    skip: Annotated[
        list[str] | None,
        Option(metavar="PART", help="corruptions, hardware, weak-points, scenarios, reliability or examples."),
    ] = None,
    seeds: Annotated[int | None, Option(min=1, help="Trials of each scenario.")] = None,
    epsilon: Annotated[str | None, Option(metavar="EPS", help="The attacks' radius. [default: 3/255]")] = None,
    margin: Annotated[float | None, Option(help="Size each fault campaign for this 95% margin, such as 0.02.")] = None,
    fit_per_mbit: Annotated[float, Option(help="The memory's soft-error rate.")] = 1000.0,
    images_per_second: Annotated[float, Option(help="The rate of answers in service.")] = 1.0,
    reload_hours: Annotated[float, Option(help="The time between reloads of the weights.")] = 24.0,
    min_accuracy: Annotated[
        float | None, Option(metavar="A", help="Exit with status 3 unless accuracy is shown to be at least A.")
    ] = None,
    max_silent_error: Annotated[
        float | None, Option(metavar="E", help="The same unless at most E of the images get a wrong class.")
    ] = None,
    min_resilience: Annotated[
        float | None, Option(metavar="R", help="The same if any scenario's resilience is below R.")
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    json: Json = False,
) -> None:
    """Measure a classifier under corruptions, faults, attacks and drift. DATA is images that it was not trained on.

    An interrupt writes a partial report, and the same command resumes the run.
    """
    from rcmodel import assessment
    from rcmodel.acceleration import keep_freed_memory
    from rcmodel.assessment.report import formatting
    from rcmodel.assessment.runner.output_files import REPORT_FILE, RESULTS_FILE
    from rcmodel.attacks import parse_epsilon
    from rcmodel.distributed import process_group

    keep_freed_memory()
    with process_group(device) as process, interrupt_on_sigterm():
        results = assessment.stress(
            model,
            data,
            output,
            weights=weights,
            device=process.device,
            classes=parse_classes(classes),
            hierarchy=hierarchy,
            size=parse_size(size),
            mean=parse_numbers("--mean", mean, float),
            std=parse_numbers("--std", std, float),
            crop=parse_crop(crop),
            bands=None if bands is None else parse_bands(bands),
            value_range=value_range,
            recovery=recovery,
            learning_rate=learning_rate,
            scenarios=import_functions(scenario),
            corruptions=import_functions(corruption),
            skip=[part.strip() for parts in skip or () for part in parts.split(",")],
            full=full,
            seeds=seeds,
            epsilon=None if epsilon is None else parse_epsilon(epsilon),
            margin=margin,
            seed=seed,
            min_accuracy=min_accuracy,
            max_silent_error=max_silent_error,
            min_resilience=min_resilience,
            hardware=assessment.HardwareProfile(fit_per_mbit, images_per_second, reload_hours),
            command=shlex.join(["rcmodel", *sys.argv[1:]]),
        )
    if process.rank:
        raise typer.Exit
    if json:
        print_json(results.to_json())
    else:
        print(*formatting.create_verdict(results).sentences, *results.warnings, sep="\n")
        for table in formatting.create_tables(results):
            print()
            print_table(*table)
    print_message(f"Wrote {output / REPORT_FILE} and {output / RESULTS_FILE}.")
    for limit in (limit for limit in results.limits if limit.status != "pass"):
        print_message(
            f"{formatting.format_limit_name(limit)}: {limit.status}, with {formatting.format_limit_measurement(limit)}."
        )
    if not results.limits_hold:
        raise typer.Exit(LIMIT_NOT_SHOWN)
    exit_if_unreadable(len(results.setup.unreadable))


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """A CI system's timeout sends SIGTERM, which should also leave a partial report."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def parse_numbers[Number](option: str, text: str | None, convert: Callable[[str], Number]) -> list[Number] | None:
    if text is None:
        return None
    try:
        return [convert(part) for part in re.split(r"\s*[,x×]\s*|\s+", text.strip("()[] ").lower())]
    except ValueError:
        raise InputError(f"{option} must be numbers separated by commas, got {text!r}") from None


def parse_size(text: str | None) -> tuple[int, int] | None:
    if (sides := parse_numbers("--size", text, int)) is None:
        return None
    if len(sides) > 2:
        raise InputError(f"--size must be one number, or HEIGHTxWIDTH, got {text!r}")
    return sides[0], sides[-1]


def parse_crop(text: str | None) -> float | Literal["none"] | None:
    if text is None:
        return None
    try:
        return "none" if text.lower() == "none" else float(text)
    except ValueError:
        raise InputError(f"--crop must be a fraction such as 0.875, or none, got {text!r}") from None


def parse_classes(text: str | None) -> list[str] | None:
    if text is None:
        return None
    if not os.path.isfile(text):
        if "," not in text:
            raise InputError(f"--classes must be names separated by commas, or an existing file, got {text!r}")
        return text.split(",")
    try:
        return [line for line in Path(text).read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError as error:
        raise InputError(f"{text} is not UTF-8 text; save it as UTF-8, with one class name per line") from error


def import_functions(names: list[str] | None) -> list[Any] | None:
    from rcmodel.assessment.adapters.model_sources import import_object

    return [import_object(name) if ":" in name else name for name in names] if names else None

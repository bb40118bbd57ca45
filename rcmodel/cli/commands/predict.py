from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from rcmodel.cli.console import Json, exit_if_unreadable, print_json, print_message
from rcmodel.cli.options import Device, Model, Rejection, open_model

if TYPE_CHECKING:
    from rcmodel.inference import Prediction


def predict(
    model: Model,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Image files, or directories to search.")],
    heatmaps: Annotated[
        Path | None, Option(metavar="DIR", help="Write an overlay for each image that shows where the evidence is.")
    ] = None,
    rejection: Rejection = None,
    precision: Annotated[
        Literal["int8", "bf16", "fp32"] | None,
        Option(case_sensitive=False, help="Of the backbone. By default, the fastest that keeps the answers."),
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Give each image a class, else a group, else "unknown"."""
    from rcmodel.inference import iterate_predictions

    unreadable_count = 0
    for prediction in iterate_predictions(open_model(model, device, rejection), paths, heatmaps, precision):
        if prediction.error:
            unreadable_count += 1
            print_message(f"Cannot read {prediction.path}: {prediction.error}")
        if json:
            print_json(prediction.as_json())
        elif not prediction.error:
            print(format_prediction(prediction))
    exit_if_unreadable(unreadable_count)


def format_prediction(prediction: "Prediction") -> str:
    """Return tab-separated columns: path, answer, confidence, probability or reason, and any heat map."""
    label = prediction.label
    if prediction.level != 0:
        label = f"{label or 'unknown'} (nearest: {prediction.nearest})"
    detail = prediction.reason or ("" if prediction.probability is None else f"p={prediction.probability:.2f}")
    columns = [prediction.path, label, f"{prediction.confidence:.2f}", detail, prediction.heatmap]
    return "\t".join(column or "" for column in columns).rstrip("\t")

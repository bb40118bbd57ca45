from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcmodel.cli.console import exit_if_unreadable, print_message
from rcmodel.cli.options import Device, Model, open_model


def ask(
    model: Model,
    paths: Annotated[list[str], Argument(metavar="PATH...", help="Unlabeled image files, or directories to search.")],
    output: Annotated[Path, Option("--output", "-o", metavar="CSV", help="The table to write.")],
    count: Annotated[int, Option(min=1, help="How many images to ask about.")] = 100,
    device: Device = None,
) -> None:
    """List the images most worth labeling, in a table that `adapt` reads once it is filled in."""
    from rcmodel.runtime import write_queries

    row_count, unreadable = write_queries(open_model(model, device), paths, output, count)
    print_message(
        f"Wrote {row_count:,} images to {output}. Fill in `label` where you can, or `cluster_label` once for a whole "
        "cluster of similar images, and pass it to `rcmodel adapt`."
    )
    exit_if_unreadable(len(unreadable))

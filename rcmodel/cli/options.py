"""Arguments and options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rcmodel.model import Classifier

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file that `train` or `adapt` wrote.")]
Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A directory with one subdirectory per class, or a CSV of path,label.")
]
Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, the GPU if there is one.")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed repeats a run.")]
Rejection = Annotated[
    float | None, typer.Option(help="The fraction of known images to reject, overriding the model's setting.")
]


def open_model(path: Path, device: str | None, rejection: float | None = None, replay: bool = False) -> "Classifier":
    from rcmodel.acceleration import keep_freed_memory
    from rcmodel.model import load

    keep_freed_memory()
    model = load(path, device=device, replay=replay)
    if rejection is not None:
        model.set_rejection(rejection)
    return model

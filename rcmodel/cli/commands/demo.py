from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option


def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="For the report.")] = Path("rcmodel-demo"),
) -> None:
    """Train, damage, repair, adapt and stress a small model, offline, and write a report."""
    from rcmodel.acceleration import keep_freed_memory
    from rcmodel.assessment.demo import run_demo

    keep_freed_memory()
    run_demo(output, partial(print, flush=True))

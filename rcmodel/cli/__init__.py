"""The `rcmodel` command. Each module of `commands` defines the function of its own name.

A command imports the library inside its function, so that `--help` loads none of it.
"""

import atexit
import gc
import io
import os
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

from rcmodel.cli import commands
from rcmodel.cli.console import log_to_console
from rcmodel.errors import InputError

GC_THRESHOLD = 100_000  # allocations. At the default, the long-lived objects of torch's import are scanned many times
# By default an idle OpenMP thread spins for milliseconds, on a core that another command needs. These limits, for GNU's
# and for Intel's or LLVM's library, still bridge the gap between consecutive operations.
OPENMP_SPIN_LIMITS = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for module in pkgutil.iter_modules(commands.__path__):
    app.command()(getattr(import_module(f"{commands.__name__}.{module.name}"), module.name))


def print_version(is_requested: bool) -> None:
    if not is_requested:
        return
    from importlib.metadata import version
    from importlib.util import find_spec

    import _rckernels

    print(f"rckernels {version('rckernels')}")
    print(f"C++: {_rckernels.instruction_sets()[-1]}")
    print(f"CUDA: {'built' if _rckernels.has_cuda else 'not built (no nvcc); using PyTorch instead'}")
    print(f"Triton: {version('triton') if find_spec('triton') else 'not installed; using PyTorch instead'}")
    raise typer.Exit


@app.callback()
def parse_root_options(
    version: Annotated[
        bool, typer.Option("--version", callback=print_version, is_eager=True, help="Show the version and back ends.")
    ] = False,
) -> None:
    """Train, use, stress and forecast an image classifier that survives faults, attacks, drift and new classes."""


def skip_final_collections() -> None:
    """They would scan all of torch's objects. Triton's bindings report every object that is left, so it needs them."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(skip_final_collections)
    if "OMP_WAIT_POLICY" not in os.environ:  # OpenMP reads its environment when a command first imports torch
        os.environ.update(OPENMP_SPIN_LIMITS | dict(os.environ))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not raise
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with log_to_console():
            app(prog_name="rcmodel")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")

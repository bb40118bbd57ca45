"""Console output. Results go to standard output; messages, logs and progress bars go to standard error."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from rcmodel.io.json_conversion import format_json

Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]


class _ProgressBarHandler(logging.Handler):
    """Writes a record without overwriting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def log_to_console() -> Iterator[None]:
    """Show the library's INFO records and progress bars."""
    log, handler = logging.getLogger("rcmodel"), _ProgressBarHandler()
    level, propagates = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False  # a dependency may add a handler to the root logger
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


def print_message(message: str) -> None:
    print(message, file=sys.stderr)


def print_json(value: Any) -> None:
    """Print one line of strict JSON, in which a non-finite number is null."""
    print(format_json(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Cells are never parsed as markup, wrapped or truncated."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(name))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    Console(width=10_000).print(table)


def exit_if_unreadable(file_count: int) -> None:
    """Exit with status 1 if `file_count` files were skipped."""
    if file_count:
        print_message(f"error: {file_count} image file{'s' * (file_count > 1)} could not be read; the others were used")
        raise typer.Exit(1)

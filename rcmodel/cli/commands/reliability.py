"""`rcmodel reliability`."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from rcmodel.cli.console import Json, print_json, print_message, print_table
from rcmodel.errors import InputError

Sheet = Annotated[str | None, Option(help="The workbook's sheet.  [default: the first]", metavar="NAME")]
Covariates = Annotated[str | None, Option(help="Covariate columns.", metavar="A,B")]
Decimal = Annotated[str | None, Option(help="The decimal mark, if the file is ambiguous.", metavar=".|,")]
Holdout = Annotated[float, Option(help="The fraction of last rows that a refit must predict.")]
Level = Annotated[float, Option(help="The confidence level of the intervals.")]
Steps = Annotated[int | None, Option(help="Steps to forecast.  [default: 10, or the rows of --future]")]
Future = Annotated[Path | None, Option(help="A table of the future intervals' covariates.")]
Plot = Annotated[Path | None, Option(help="Plot data, fits and forecast to this .png, .svg or .pdf file.")]


def parse_covariate_names(text: str | None, default_to_all: bool) -> list[str] | None:
    """Split a comma-separated list. None means all other columns."""
    if text is None:
        return None if default_to_all else []
    return [name.strip() for name in text.split(",") if name.strip()]


def print_blocks(blocks: Iterable[str | tuple]) -> None:
    for block in list(blocks):  # any error is raised before the first output
        print(block) if isinstance(block, str) else print_table(*block)


def check_plot_path(path: Path | None, inputs: list[Path | None]) -> None:
    if path:
        from rcmodel.io.files import check_writable
        from rcmodel.reliability.plots import check_figure_path

        check_figure_path(path)
        check_writable(path, inputs)


def _create_column_option(role: str) -> object:
    return Option(help=f"The column to read as {role}.", metavar="COLUMN")


def _parse_caps(caps: list[str]) -> dict[str, float]:
    try:
        return {name.strip(): float(value) for name, value in (cap.rsplit("=", 1) for cap in caps)}
    except ValueError:
        raise InputError(f"each --cap must be NAME=NUMBER, got {', '.join(caps)}") from None


@contextmanager
def _announce_compilation() -> Iterator[None]:
    """Print one message if Numba compiles, which it does only on a cache miss."""
    from numba.core.event import Event, Listener, install_listener

    class CompilationListener(Listener):
        is_announced = False

        def on_start(self, event: Event) -> None:
            if not self.is_announced:
                self.is_announced = True
                print_message("Compiling the likelihoods. Later runs load them from Numba's cache, if it is writable.")

        def on_end(self, event: Event) -> None:
            pass

    with install_listener("numba:compile", CompilationListener()):
        yield


def _save_plots(analyses: dict[str, Any], path: Path, append_names: bool) -> None:
    from rcmodel.reliability.plots import plot_reliability, save_figure

    for number, (name, analysis) in enumerate(analyses.items(), 1):
        if not isinstance(analysis, InputError):
            # The number keeps names distinct once their special characters are replaced.
            suffix = f"-{number}-{re.sub(r'[^\w-]+', '_', name)}" if append_names else ""
            save_figure(plot_reliability(analysis), path.with_stem(path.stem + suffix))


def reliability(
    file: Annotated[Path, Argument(help="A CSV file or workbook of failure times (FT, IF) or counts (T, FC, CFC).")],
    sheet: Sheet = None,
    all_sheets: Annotated[bool, Option("--all-sheets", help="Analyze every sheet of the workbook.")] = False,
    model: Annotated[
        list[str] | None,
        Option(help="A model to fit and forecast with; repeat for more.  [default: all that suit]", metavar="NAME"),
    ] = None,
    covariates: Covariates = None,
    search: Annotated[bool, Option("--search", help="Try subsets of --covariates, or of all other columns.")] = False,
    failure_time: Annotated[str | None, _create_column_option("FT, the time of each failure")] = None,
    gap: Annotated[str | None, _create_column_option("IF, the time between failures")] = None,
    time: Annotated[str | None, _create_column_option("T, the end of each interval")] = None,
    count: Annotated[str | None, _create_column_option("FC, the failures in each interval")] = None,
    cumulative: Annotated[str | None, _create_column_option("CFC, the cumulative failures")] = None,
    end: Annotated[float | None, Option(help="When the test ended.  [default: at the last row]")] = None,
    decimal: Decimal = None,
    holdout: Holdout = 0.2,
    level: Level = 0.95,
    steps: Steps = None,
    step: Annotated[float | None, Option(help="The length of a forecast step.")] = None,
    future: Future = None,
    mission: Annotated[float | None, Option(help="Report the probability of no failure for this time.")] = None,
    target: Annotated[
        float | None, Option(help="Report the test time until that probability is this.  [default: 0.9]")
    ] = None,
    budget: Annotated[float | None, Option(help="Allocate this effort among the covariates.")] = None,
    failures: Annotated[float | None, Option(help="Find the minimum effort for this many expected failures.")] = None,
    cap: Annotated[list[str] | None, Option(help="The maximum effort on a covariate.", metavar="NAME=NUMBER")] = None,
    plot: Plot = None,
    export: Annotated[Path | None, Option(help="Write the results to this .csv or .xlsx file.")] = None,
    json: Json = False,
) -> None:
    """Fit, rank and forecast reliability models."""
    from rcmodel.io.files import check_writable
    from rcmodel.io.json_conversion import convert_to_json
    from rcmodel.reliability import analyze_failures, analyze_workbook, export_analyses, read_covariates, read_failures
    from rcmodel.reliability.export import check_export_path
    from rcmodel.reliability.failure_analysis import DEFAULT_TARGET
    from rcmodel.reliability.reliability_report import format_analysis, format_workbook

    if target is not None and mission is None:
        raise InputError("--target is the probability of no failure for some time; give that time with --mission")
    if cap and budget is None and failures is None:
        raise InputError("--cap limits an allocation of effort; request one with --budget or --failures")
    if all_sheets and (sheet or future):
        raise InputError("--sheet and --future apply to one sheet; omit them with --all-sheets")
    check_plot_path(plot, [file, future])
    if export:
        check_export_path(export)
        check_writable(export, [file, future])
    columns = {"FT": failure_time, "IF": gap, "T": time, "FC": count, "CFC": cumulative}
    read_options: dict[str, Any] = {
        "covariates": parse_covariate_names(covariates, search),
        "columns": {role: name for role, name in columns.items() if name},
        "end": end,
        "decimal": decimal,
    }
    options: dict[str, Any] = {
        "models": model, "search": search, "holdout": holdout, "level": level, "steps": steps, "step": step,
        "mission": mission, "target": DEFAULT_TARGET if target is None else target,
        "budget": budget, "failures": failures, "caps": _parse_caps(cap or []),
    }  # fmt: skip
    with _announce_compilation():
        if all_sheets:
            results = analyze_workbook(file, read_options, **options)
        else:
            data = read_failures(file, sheet, **read_options)
            planned = read_covariates(future, list(data.covariates), decimal=decimal) if future else None
            results = {sheet or file.name: (analysis := analyze_failures(data, future=planned, **options))}
    errors = {}
    for name, result in results.items():
        prefix = f"{name}: " * all_sheets
        if isinstance(result, InputError):
            print_message(f"error: {prefix}{result}")
            errors[name] = {"error": str(result)}
        else:
            for note in result.notes:
                print_message(f"note: {prefix}{note}")
    if plot:
        _save_plots(results, plot, all_sheets)
    if export:
        export_analyses(results, export)
    if json:
        print_json(convert_to_json({"sheets": results | errors} if all_sheets else analysis))
    else:
        print_blocks(format_workbook(results) if all_sheets else format_analysis(analysis))
    if errors:
        raise Exit(1)

"""`rcmodel resilience`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rcmodel.cli.commands.reliability import (
    Covariates,
    Decimal,
    Future,
    Holdout,
    Level,
    Plot,
    Sheet,
    Steps,
    check_plot_path,
    parse_covariate_names,
    print_blocks,
)
from rcmodel.cli.console import Json, print_json, print_message


def resilience(
    file: Annotated[Path, Argument(help="A CSV file or workbook with one row for each interval.")],
    sheet: Sheet = None,
    performance: Annotated[str, Option(help="The performance; higher is better.", metavar="COLUMN")] = "performance",
    covariates: Covariates = None,
    time: Annotated[
        str | None, Option(help="The time of each row.  [default: T, Time, or else 1, 2, ...]", metavar="COLUMN")
    ] = None,
    model: Annotated[
        list[str] | None, Option(help="linear, interaction or polynomial; repeat for more.", metavar="NAME")
    ] = None,
    stepwise: Annotated[
        bool, Option("--stepwise", help="Select terms from --covariates, or from all other columns.")
    ] = False,
    degree: Annotated[int, Option(help="The polynomial's degree.")] = 2,
    recovered: Annotated[
        float, Option(help="The fraction of the drop that must be regained to count as recovered.")
    ] = 1.0,
    decimal: Decimal = None,
    holdout: Holdout = 0.2,
    level: Level = 0.95,
    steps: Steps = None,
    future: Future = None,
    plot: Plot = None,
    json: Json = False,
) -> None:
    """Fit, rank and forecast regressions of a performance curve."""
    from rcmodel.reliability import analyze_resilience, read_curve
    from rcmodel.reliability.resilience_report import format_resilience

    check_plot_path(plot, [file, future])
    names = parse_covariate_names(covariates, stepwise)
    curve = read_curve(file, sheet, performance=performance, covariates=names, time=time, decimal=decimal)
    analysis = analyze_resilience(
        curve, model, stepwise=stepwise, degree=degree, recovered=recovered, holdout=holdout, level=level, steps=steps,
        future=future, decimal=decimal,
    )  # fmt: skip
    for note in curve.notes:
        print_message(f"note: {note}")
    if plot:
        from rcmodel.reliability.plots import plot_resilience, save_figure

        save_figure(plot_resilience(analysis.ranking, analysis.forecast, holdout), plot)
    print_json(analysis.to_json()) if json else print_blocks(format_resilience(analysis))

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from rcmodel.cli.console import Json, print_json, print_table

if TYPE_CHECKING:
    from rcmodel.assessment.comparison import ComparisonRow
    from rcmodel.proportions import Estimate

REPORT_HELP = "An output directory of `stress`, or its results.json."


def compare(
    first: Annotated[Path, Argument(metavar="REPORT_A", help=REPORT_HELP)],
    second: Annotated[Path, Argument(metavar="REPORT_B", help=REPORT_HELP)],
    json: Json = False,
) -> None:
    """Show two stress tests side by side, with paired tests on the images that both scored."""
    from rcmodel.assessment import comparison
    from rcmodel.io.json_conversion import convert_to_json

    result = comparison.compare(first, second)
    if json:
        print_json(convert_to_json(result))
        return
    print(f"A: {result.models[0]} ({first})\nB: {result.models[1]} ({second})\n")
    print_table(["", "A", "B", "B - A, in points", "paired images", "p"], map(format_row, result.rows))
    print("\nIntervals are at 95%. The p-values of recalls and corruptions are adjusted for the false discovery rate.")
    print(*result.notes, sep="\n")


def format_row(row: "ComparisonRow") -> list[str]:
    def format_cell(estimate: "Estimate | None", format_value: Callable[[float], str]) -> str:
        if estimate is None:
            return ""
        # Format version 1 stored no interval for a scenario with one trial.
        interval = "" if estimate.low is None else f" ({format_value(estimate.low)} to {format_value(estimate.high)})"
        return format_value(estimate.value) + interval

    format_value = ("{:.1%}" if row.is_percentage else "{:.3f}").format
    cells = [row.name, format_cell(row.first, format_value), format_cell(row.second, format_value)]
    if row.difference is None:
        return [*cells, "", "", ""]
    difference = format_cell(row.difference, lambda value: f"{100 * value:+.1f}")
    return [*cells, difference, f"{row.difference.count:,}", f"{row.p_value:.2g}"]

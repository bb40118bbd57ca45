"""Writing the output directory, without replacing any file that a stress test did not write."""

from contextlib import suppress
from pathlib import Path

from rcmodel.assessment.measurements.reliability_study import (
    ATTACKED_COUNTS_FILE,
    COUNTS_FILE,
    PERFORMANCE_FILE,
    TIMES_FILE,
    FailureRecord,
)
from rcmodel.assessment.report import render_html
from rcmodel.assessment.report.junit import SUITE_NAME, render_junit
from rcmodel.assessment.results.serialization import RESULTS_FILE, load_results
from rcmodel.assessment.results.stress_results import StressResults
from rcmodel.errors import InputError
from rcmodel.io.files import atomic_path, check_writable, replace_files_together
from rcmodel.io.json_conversion import format_json

REPORT_FILE, JUNIT_FILE, CACHE_DIRECTORY = "report.html", "junit.xml", "unfinished"
TABLE_FILES = COUNTS_FILE, ATTACKED_COUNTS_FILE, TIMES_FILE, PERFORMANCE_FILE
# Text near the start of each file that every release writes.
MARKERS = {REPORT_FILE: b"<title>Resilience of ", JUNIT_FILE: f'name="{SUITE_NAME}"'.encode()}


def check_output_directory(directory: Path, writes_tables: bool) -> None:
    """Raise InputError if a run cannot write its files in `directory`, or would replace someone else's."""
    own_files = _find_own_files(directory)
    for name in (RESULTS_FILE, *MARKERS, *(TABLE_FILES if writes_tables else ())):
        if (directory / name).exists() and name not in own_files:
            raise InputError(
                f"{directory / name} was not written by rcmodel stress, or has been edited since, and would be "
                "overwritten; move it, or choose another output directory"
            )
        check_writable(directory / name)


def write_results(results: StressResults, directory: Path) -> None:
    """Replace the files of an earlier run together, and remove its tables if this run has none."""
    tables = results.failure_record.format_tables() if results.failure_record else {}
    texts = {RESULTS_FILE: format_json(results), JUNIT_FILE: render_junit(results), REPORT_FILE: render_html(results)}
    check_output_directory(directory, bool(tables))
    stale_files = _find_own_files(directory) - {*texts, *tables}
    with replace_files_together():
        for name, text in (texts | tables).items():
            with atomic_path(directory / name) as partial_path:
                partial_path.write_bytes(text.encode(errors="replace"))
    for name in stale_files:
        (directory / name).unlink()


def _find_own_files(directory: Path) -> set[str]:
    """A table is ours only if it is, byte for byte, the table of the results.json beside it."""
    own_files = {name for name, marker in MARKERS.items() if marker in _read_prefix(directory / name, 1000)}
    with suppress(InputError):
        record = load_results(directory / RESULTS_FILE)["intervals"]
        own_files.add(RESULTS_FILE)
        for name, text in (FailureRecord(**record).format_tables() if record else {}).items():
            if _read_prefix(directory / name, len(text) + 1) == text.encode():
                own_files.add(name)
    return own_files


def _read_prefix(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)

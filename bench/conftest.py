"""Each implementation of one piece of work is a benchmark, and the run ends with their ratios."""

from collections import defaultdict

import pytest

OURS = "ours"
TIMINGS = defaultdict(dict)


@pytest.fixture
def compare_timing(benchmark):
    """Time `function` as `implementation` on `work`, and return its result.

    `target` is the minimum ratio of this implementation's time to ours: 2 for twice as fast, 0.8 for within 1.25x.
    `rounds` fixes the number of calls, after `warmup` untimed ones, for slow work. `note` goes in the table.
    """

    def run(work, implementation, function, *, target=None, rounds=None, warmup=1, note=""):
        benchmark.group = work
        for _ in range(warmup):
            function()
        result = benchmark.pedantic(function, rounds=rounds) if rounds else benchmark(function)
        if benchmark.stats:
            TIMINGS[work][implementation] = (benchmark.stats.stats.median, target, note)
        return result

    return run


def format_duration(seconds):
    unit, name = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= pair[0]), (1e-6, "µs"))
    return f"{seconds / unit:.1f} {name}" if seconds / unit >= 10 else f"{seconds / unit:.2f} {name}"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    result = yield
    for report in terminalreporter.stats.get("skipped", []):
        terminalreporter.write_line(f"{report.nodeid}: {report.longrepr[2]}")
    rows = [("work", "implementation", "median", "its time / ours", "target", "")]
    for work, implementations in TIMINGS.items():
        ours = implementations.get(OURS, (None,))[0]
        for implementation, (median, target, note) in implementations.items():
            ratio = median / ours if ours and implementation != OURS else None
            verdict = f"{target:g}x {'met' if ratio >= target else 'MISSED'}" if ratio and target else ""
            rows.append(
                (work, implementation, format_duration(median), f"{ratio:.2f}x" if ratio else "", verdict, note)
            )
    if TIMINGS:
        terminalreporter.section("ratios against the peers")
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            terminalreporter.write_line("  ".join(map(str.ljust, row, widths)).rstrip())
    return result

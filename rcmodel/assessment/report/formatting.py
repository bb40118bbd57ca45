"""Results as text, for the report and the terminal."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rcmodel.assessment.adapters.system_config import RECOVERIES
from rcmodel.assessment.measurements.baseline import Baseline
from rcmodel.assessment.measurements.corruption_sweep import CorruptionResult
from rcmodel.assessment.measurements.reliability_study import CLEAN_INTERVAL_COUNT, FailureRecord
from rcmodel.assessment.results.limits import LimitResult
from rcmodel.assessment.results.stress_results import StressResults
from rcmodel.assessment.scenarios.summary import Recovery, ScenarioResult
from rcmodel.assessment.scenarios.trial import RECOVERED_FRACTION
from rcmodel.proportions import Estimate, estimate_proportion

PERCENT_RESOLUTION = 0.001

Table = tuple[list[str], list[list[str]]]  # the header, and the rows


@dataclass(frozen=True)
class Verdict:
    status: str  # pass, fail or inconclusive; "unrated" if no limit was set
    sentences: list[str]  # the headline first


def create_verdict(results: StressResults) -> Verdict:
    statuses = {limit.status for limit in results.limits} | ({"inconclusive"} if results.unfinished_jobs else set())
    status = next((status for status in ("fail", "inconclusive", "pass") if status in statuses), "unrated")
    baseline = results.baseline
    sentences = [
        f"Accuracy is {format_percent(baseline.accuracy.value)} on {format_count(results.image_count, 'test image')}, "
        f"and {format_percent(baseline.silent_error.value)} of them get a wrong class with no warning.",
        f"The 95% intervals are {format_interval(baseline.accuracy)} and {format_interval(baseline.silent_error)}"
        f"{_describe_groups(baseline.accuracy)}. The model left "
        f"{format_estimate(baseline.rejected) if baseline.rejected.value else 'no image'} without a class.",
        _describe_limits(results),
    ]
    if results.unfinished_jobs:
        sentences.insert(1, f"PARTIAL REPORT: {format_count(len(results.unfinished_jobs), 'job')} did not finish.")
    sections = _describe_corruptions, _describe_hardware, _describe_scenarios
    return Verdict(status, sentences + [sentence for describe in sections for sentence in describe(results)])


def create_tables(results: StressResults) -> Iterator[Table]:
    """Yield the tables of the terminal's summary."""
    if results.corruptions:
        header = ["corruption", *(f"severity {row.severity}" for row in results.corruptions[0].severities), "breaks at"]
        yield (
            header,
            [
                [
                    item.name,
                    *(format_estimate(row.accuracy, format_whole_percent) for row in item.severities),
                    format_break(item),
                ]
                for item in results.corruptions
            ],
        )
    if results.scenarios:
        header = [
            "scenario",
            "R",
            "accuracy at the end",
            "silent errors",
            "images",
            "trials",
            "recovered after",
            "result",
        ]
        rows = []
        for scenario in results.scenarios:
            level = scenario.levels[0]
            named_levels = {scenario.name: level}
            if scenario.guarded and scenario.unguarded:
                other = (
                    ("unguarded", scenario.unguarded) if scenario.guarded is level else ("guarded", scenario.guarded)
                )
                named_levels[f"  the same, {other[0]}"] = other[1]
            for name, summary in named_levels.items():
                final = map(format_estimate, (summary.final_accuracy, summary.final_silent_error))
                estimates = format_estimate(summary.resilience, format_number), *final
                counts = map(str, (summary.resilience.count, len(scenario.trials)))
                status = scenario.status if summary is level else ""
                rows.append([name, *estimates, *counts, format_recovery_cost(summary.recovery), status])
        yield header, rows
    if results.limits:
        rows = [[format_limit_name(limit), format_limit_measurement(limit), limit.status] for limit in results.limits]
        yield ["limit", "measured", "result"], rows


def describe_baseline(baseline: Baseline) -> str:
    return (
        f"Undisturbed: accuracy {format_estimate(baseline.accuracy)} and silent errors "
        f"{format_estimate(baseline.silent_error)}, on {format_count(baseline.accuracy.count, 'image')}."
    )


def describe_corruption_limit(results: StressResults) -> str:
    names = [format_limit_name(limit).lower() for limit in results.limits if limit.scenario is None]
    return " and ".join(names) or f"{RECOVERED_FRACTION:.0%} of the undisturbed accuracy"


def describe_status(scenario: ScenarioResult) -> str:
    recovery = scenario.levels[0].recovery
    counts = f"{recovery.recovered} of {format_count(recovery.periods, 'control period')}"
    sentence = f"{counts} ended at {RECOVERED_FRACTION:.0%} of the undisturbed accuracy or more."
    if scenario.status != "inconclusive":
        return sentence
    if scenario.is_long_enough:
        return f"{sentence} The shortfall is within the error of so few test images."
    return f"{sentence} The run is too short to show whether it would recover; --full runs the whole period."


def describe_repeats(repeats: Sequence[Recovery]) -> str:
    """Say whether the model recovered sooner from the last of several equal disturbances than from the first."""
    first, last = repeats[0].iterations, repeats[-1].iterations
    if first == last:
        finding = {None: "It recovered neither the first nor the last time", 0: "It stayed above the threshold"}.get(
            first, "It recovered no faster the last time"
        )
    else:
        is_faster = first is None or (last is not None and last < first)
        finding = f"It recovered {'faster' if is_faster else 'more slowly'} the last time than the first"
    return f"{finding}. The drop was {', then '.join(format_points(recovery.depth) for recovery in repeats)} points."


def compute_clean_accuracy(scenario: ScenarioResult) -> float:
    return fmean(trial.clean_accuracy or 0 for trial in scenario.trials)


def estimate_attacked_failure_rate(record: FailureRecord) -> Estimate | None:
    """Return the fraction of the images in the attacked intervals that failed."""
    if len(record.ends) <= CLEAN_INTERVAL_COUNT:
        return None
    times = range(record.ends[CLEAN_INTERVAL_COUNT - 1] + 1, record.ends[-1] + 1)
    return estimate_proportion(np.isin(times, record.failure_times))


def format_limit_name(limit: LimitResult) -> str:
    if limit.scenario is not None:
        return f"R at least {limit.threshold:g} in {limit.scenario}"
    quantity = "Accuracy at least" if limit.name == "min_accuracy" else "Silent errors at most"
    return f"{quantity} {100 * limit.threshold:g}%"


def format_limit_measurement(limit: LimitResult) -> str:
    if limit.estimate is None:
        return "not measured"
    estimate = format_estimate(limit.estimate, format_percent if limit.scenario is None else format_number)
    return f"{estimate} on {format_count(limit.estimate.count, 'image')}"


def format_break(corruption: CorruptionResult) -> str:
    first, confirmed = corruption.breaking_severity, corruption.confirmed_severity
    if first is None:
        return "none"
    if first == confirmed:
        return str(first)
    return f"{first} (within the error)" if confirmed is None else f"{first} (confirmed at {confirmed})"


def format_recovery_cost(recovery: Recovery) -> str:
    if recovery.iterations is None or recovery.labels is None:
        return "not within the run"
    if not recovery.iterations:
        return "never below"
    return f"{format_count(recovery.iterations, 'iteration')}, {format_count(recovery.labels, 'label')}"


def format_level_name(level: int) -> str:
    return "Classes" if not level else "Groups" if level == 1 else f"Groups, level {level}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_percent(fraction: float) -> str:
    """Use more digits where one decimal would round a small error to 0% or 100%."""
    is_extreme = 0 < min(abs(fraction), abs(1 - fraction)) < PERCENT_RESOLUTION
    return f"{fraction:.3%}" if is_extreme else f"{fraction:.1%}"


def format_whole_percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def format_points(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def format_number(value: float | None, digits: int = 3) -> str:
    return "none" if value is None else f"{value:,.{digits}f}"


def format_rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value >= 0.01 or not value else f"{value:.1e}"


def format_interval(estimate: Estimate, format_value: Callable[[float], str] = format_percent) -> str:
    low, high = estimate.low, estimate.high
    if format_value is format_percent:  # a bound that is nearly at its end of the range needs no extra digits
        low, high = low if low >= PERCENT_RESOLUTION else 0.0, high if high <= 1 - PERCENT_RESOLUTION else 1.0
    return f"{format_value(low)} to {format_value(high)}"


def format_estimate(estimate: Estimate, format_value: Callable[[float], str] = format_percent) -> str:
    return f"{format_value(estimate.value)} ({format_interval(estimate, format_value)})"


def _describe_groups(estimate: Estimate) -> str:
    if estimate.group_count == estimate.count:
        return ""
    return f", for {estimate.group_count:,} independent groups of near-duplicates"


def _describe_limits(results: StressResults) -> str:
    if not results.limits:
        return "No limit was set, so this report gives no overall pass or fail."
    scope = "" if any(limit.scenario for limit in results.limits) else ", on the undisturbed images only"
    return f"Limits{scope}: {_count_statuses([limit.status for limit in results.limits])}."


def _describe_corruptions(results: StressResults) -> Iterator[str]:
    if not results.corruptions:
        return
    limit = describe_corruption_limit(results)
    severities = [item.breaking_severity for item in results.corruptions if item.breaking_severity is not None]
    if not severities:
        yield f"Corruptions: none broke the limit ({limit}) at any of five severities."
    elif min(severities):
        yield f"Corruptions: the limit ({limit}) broke under {_describe_earliest(results, 'breaking_severity')}."
    else:
        yield (
            "Corruptions: the limit is already broken without corruption. Accuracy fell below "
            f"{RECOVERED_FRACTION:.0%} of its undisturbed value under {_describe_earliest(results, 'loss_severity')}."
        )


def _describe_earliest(results: StressResults, attribute: str) -> str:
    severities = {item.name: value for item in results.corruptions if (value := getattr(item, attribute)) is not None}
    if not severities:
        return "none"
    earliest = min(severities.values())
    names = ", ".join(name for name, severity in severities.items() if severity == earliest)
    return f"{len(severities)} of {len(results.corruptions)}, the earliest at severity {earliest} of 5 ({names})"


def _describe_hardware(results: StressResults) -> Iterator[str]:
    if hardware := results.hardware:
        silent = hardware.weights.silent
        yield (
            f"Memory: with no guard, one flipped weight bit silently changes {format_estimate(silent)} of the answers, "
            f"over {format_count(silent.count, 'flip')}."
        ) + (
            f" The guard repaired {format_estimate(hardware.guard.diagnostic_coverage)} of "
            f"{format_count(hardware.guard.diagnostic_coverage.count, 'flip')}."
            if hardware.guard
            else ""
        )


def _describe_scenarios(results: StressResults) -> Iterator[str]:
    if not results.scenarios:
        return
    deepest = max(results.scenarios, key=lambda scenario: scenario.levels[0].depth.value)
    depth = deepest.levels[0].depth
    drop = f"The largest drop was {format_estimate(depth, format_points)} points, under “{deepest.title}”."
    yield (
        f"Scenarios, with {RECOVERIES[results.setup.recovery]}: "
        f"{_count_statuses([scenario.status for scenario in results.scenarios])}. "
        + (drop if depth.value > 0 else "None lowered the accuracy.")
    )
    worst = max(results.scenarios, key=lambda scenario: scenario.levels[0].final_silent_error.value)
    if (silent_error := worst.levels[0].final_silent_error).value > results.baseline.silent_error.high:
        yield (
            f"Silent errors ended at {format_estimate(silent_error)} of {format_count(silent_error.count, 'image')} "
            f"under “{worst.title}”."
        )
    if failed := [scenario.title for scenario in results.scenarios if scenario.status == "fail"]:
        yield f"Failed: {'; '.join(failed)}."


def _count_statuses(statuses: Sequence[str]) -> str:
    counts = Counter(statuses)
    labels = {"pass": "passed", "fail": "failed", "inconclusive": "inconclusive"}
    return ", ".join(f"{counts[status]} {label}" for status, label in labels.items())

"""The tables and the figure of the paper's protocol."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure

from rcmodel.assessment.scenarios.summary import compute_median_cost, summarize_trials
from rcmodel.assessment.scenarios.trial import Trial

RECIPES = {"paper": "The paper's recipe", "softmax": "Softmax baseline", "ours": "Our defaults"}
# R at N = 64 and 128, and then J likewise, for the classes and for the groups. The paper's Table 3 is captioned as the
# upper level and its Table 4 as the lower, which its own text contradicts; they are read the other way round.
PUBLISHED = {
    "faults-0.1": [(0.978, 0.979, 0.981, 0.980), (0.981, 0.981, 0.981, 0.980)],
    "faults-0.3": [(0.945, 0.951, 0.970, 0.975), (0.952, 0.955, 0.981, 0.978)],
    "faults-0.5": [(0.881, 0.880, 0.952, 0.961), (0.920, 0.919, 0.975, 0.961)],
    "faults-0.6": [(0.674, 0.511, 0.652, 0.651), (0.815, 0.852, 0.852, 0.851)],
    "cma-es-1": [(0.978, 0.985, 0.988, 0.980), (0.980, 0.988, 0.988, 0.980)],
    "cma-es-3": [(0.954, 0.967, 0.985, 0.980), (0.955, 0.965, 0.988, 0.979)],
    "cma-es-5": [(0.879, 0.905, 0.971, 0.967), (0.885, 0.905, 0.975, 0.965)],
    "cma-es-10": [(0.693, 0.766, 0.772, 0.670), (0.793, 0.843, 0.932, 0.930)],
}
PUBLISHED_FIGURE_4 = {"new-bird-horse": 0.959, "exchange-automobile-truck": 0.973}

Table = Iterator[Sequence[object]]  # the header first


@dataclass(frozen=True)
class ResultTables:
    trials: Mapping[tuple[str, str, int], list[Trial]]  # by row, recipe and N
    rows: list[str]
    features: list[int]
    classes: int

    def format_markdown(self) -> str:
        tables = {
            "Resilience. Each cell is R on J / final J / R on accuracy / mean accuracy (trials). The target is met "
            "where our mean accuracy is the highest, and we lose at most half of the baseline's loss of over a point": (
                self._create_resilience_table()
            ),
            "New classes and drift. Rows that end in -few have 20% of the stream labeled, and the others 90%. Costs "
            "are medians, and seconds include any wait for a shared device": self._create_label_table(),
            "An undisturbed stream with 5% wrong labels": self._create_label_noise_table(),
        }
        parts = []
        for caption, table in tables.items():
            header, *body = table
            lines = [header, ["---"] * len(header), *body]
            parts += [f"\n{caption}.\n", *(f"| {' | '.join(map(str, line))} |" for line in lines)] * bool(body)
        return "\n".join(parts) + "\n"

    def plot_figure(self) -> Figure:
        """The paper's Figure 4, from the first seed: training from the backbone, new classes, and drift."""
        figure = Figure(figsize=(10, 5), layout="constrained")
        grid = figure.subplots(2, 3, sharex="col", sharey="row")
        for column, prefix in zip(grid.T, ("again", "new-", "exchange-"), strict=True):
            row = next(iter(self._select_rows(prefix)), "")
            for colour, recipe, trials in zip(("C1", "C7", "C0"), RECIPES, self._get_trials(row), strict=True):
                for axes, name in zip(column, ("criterion", "accuracy"), strict=True) if trials else ():
                    times = [time - trials[0].iterations[trials[0].starts[0]] for time in trials[0].iterations]
                    axes.plot(times, [levels[0] for levels in getattr(trials[0], name)], colour, label=RECIPES[recipe])
            column[0].set_title("training from the backbone" if row == "again" else row, parse_math=False)
            column[1].set_xlabel("iterations since the change")
        grid[0, 0].set_ylabel("criterion J")
        grid[1, 0].set_ylabel("accuracy")
        handles = {line.get_label(): line for axes in grid[1] for line in axes.lines}
        if handles:
            figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
        return figure

    def _select_rows(self, *prefixes: str) -> list[str]:
        return [row for row in self.rows if row.startswith(prefixes)]

    def _get_trials(self, row: str, features: int | None = None) -> list[list[Trial]]:
        """The trials of each recipe. The softmax baseline has no N."""
        default = self.features[-1]
        return [self.trials.get((row, r, default if r == "softmax" else features or default), []) for r in RECIPES]

    def _create_resilience_table(self) -> Table:
        yield "Row", "Level", "N", "Published R / J", *RECIPES.values(), "Target"
        for row in self._select_rows("faults-", "cma-es-", "new-", "exchange-"):
            for level in (0, 1):
                for features in self.features if row in PUBLISHED else self.features[-1:]:
                    paper, baseline, ours = trials_by_recipe = self._get_trials(row, features)
                    if (paper or ours or (baseline and features == self.features[-1])) and not row.endswith("-few"):
                        cells = (_format_cell(trials, level) for trials in trials_by_recipe)
                        published = _format_published(row, level, features)
                        yield (
                            row,
                            ("classes", "groups")[level],
                            features,
                            published,
                            *cells,
                            _check_target(trials_by_recipe, level),
                        )

    def _create_label_table(self) -> Table:
        yield (
            *("Row", "Recipe", "R", "Final accuracy", "Labels a class to detect", "Labels to recover"),
            *("Training again needs", "Seconds to recover", "Other classes lose, in points", "Trials"),
        )
        for row in self._select_rows("new-", "exchange-"):
            for recipe, trials, again in zip(RECIPES, self._get_trials(row), self._get_trials("again"), strict=True):
                if not trials:
                    continue
                level, kind = summarize_trials(trials), "new_class" if row.startswith("new-") else "drift"
                detection = _compute_median(trials, lambda trial, kind=kind: _count_labels_until(trial, kind))
                labels = level.recovery.labels
                retraining_labels = (
                    _compute_median(again, lambda trial: trial.get_periods()[0].label_count) if again else None
                )
                lost = [
                    t.recall_before[c] - t.recall_after[c]
                    for t in trials
                    for c in t.recall_before
                    if f"-{c}-" not in f"{row}-"
                ]
                yield (
                    row,
                    recipe,
                    f"{level.resilience.value:.4f}",
                    f"{level.final_accuracy.value:.1%} of {level.baseline_accuracy.value:.1%}",
                    "not needed"
                    if recipe == "softmax"
                    else _format_cost(detection and detection / self.classes, ".1f"),
                    _format_cost(labels, ","),
                    ""
                    if not again
                    else f"{retraining_labels:,} ({retraining_labels / labels:.1f}x)"
                    if retraining_labels and labels
                    else _format_cost(retraining_labels, ","),
                    _format_cost(_compute_median(trials, lambda trial: trial.get_periods()[0].seconds), ".2f"),
                    f"{100 * fmean(lost):.2f}",
                    len(trials),
                )

    def _create_label_noise_table(self) -> Table:
        yield "Recipe", "Events", "Accuracy before", "Accuracy after", "Trials"
        for recipe, trials in zip(RECIPES, self._get_trials("calm"), strict=True):
            if trials:
                level = summarize_trials(trials)
                kinds = [event["kind"] for trial in trials for event in trial.events]
                events = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)) or "none"
                yield (
                    recipe,
                    events,
                    f"{level.baseline_accuracy.value:.2%}",
                    f"{level.final_accuracy.value:.2%}",
                    len(trials),
                )


def _format_cell(trials: list[Trial], level: int) -> str:
    if not trials:
        return "not run"
    summary = summarize_trials(trials, level)
    figures = summary.criterion_resilience, summary.final_criterion, summary.resilience.value
    return " / ".join(f"{x:.3f}" for x in figures) + f" / {summary.mean_accuracy.value:.1%} ({len(trials)})"


def _format_published(row: str, level: int, features: int) -> str:
    if row in PUBLISHED and features in (64, 128):
        return "{:.3f} / {:.3f}".format(*PUBLISHED[row][level][features == 128 :: 2])
    return "" if level else str(PUBLISHED_FIGURE_4.get(row, ""))


def _check_target(trials_by_recipe: list[list[Trial]], level: int) -> str:
    if not all(trials_by_recipe):
        return ""
    paper, baseline, ours = (summarize_trials(trials, level) for trials in trials_by_recipe)
    baseline_loss, loss = (
        summary.baseline_accuracy.value - summary.mean_accuracy.value for summary in (baseline, ours)
    )
    missed = ["not highest"] * (ours.mean_accuracy.value < max(paper.mean_accuracy.value, baseline.mean_accuracy.value))
    if baseline_loss > 0.01 and loss > baseline_loss / 2:
        missed.append(f"loses {100 * loss:.1f} points to the baseline's {100 * baseline_loss:.1f}")
    return "; ".join(missed) or "met"


def _count_labels_until(trial: Trial, kind: str) -> int | None:
    start = trial.starts[0]
    later = (e for e in trial.events if e["kind"] == kind and e["iteration"] > trial.iterations[start])
    return next((event["labels"] - trial.label_counts[start] for event in later), None)


def _compute_median(trials: list[Trial], cost: Callable[[Trial], float | None]) -> float | None:
    return compute_median_cost([cost(trial) for trial in trials])


def _format_cost(cost: float | None, format_spec: str) -> str:
    return "never" if cost is None else format(cost, format_spec)

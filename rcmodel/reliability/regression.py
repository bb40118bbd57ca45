"""Resilience regression: least squares of each interval's change in performance on its covariates."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from rcmodel.errors import InputError
from rcmodel.io.json_conversion import convert_to_json
from rcmodel.reliability.collinearity import find_redundant_columns
from rcmodel.reliability.data import Covariates, PerformanceCurve, create_future_covariates, slice_covariates
from rcmodel.reliability.results import (
    Forecast,
    HeldOut,
    Ranking,
    compute_adjusted_r2,
    compute_critical_value,
    count_training_rows,
    get_held_out_errors,
    sort_by_aic,
)

Term = tuple[str, ...]  # the covariates whose product it is
MODELS = ("linear", "interaction", "polynomial")
MAX_TERM_COUNT, MAX_DEGREE = 500, 6


class Regression:
    """P(i) = P(i - 1) + intercept + the sum of each coefficient times its term in row i."""

    def __init__(self, data: PerformanceCurve, model: str, stepwise: bool, degree: int) -> None:
        self.data, self.model, self.stepwise, self.degree = data, model, stepwise, degree
        columns, changes = slice_covariates(data.covariates, slice(1, None)), np.diff(data.performance)
        self._terms, self.notes = _select_terms(
            _list_candidate_terms(model, list(columns), degree), columns, changes, stepwise
        )
        self.covariates = tuple(name for name in columns if (name,) in self._terms)
        self.term_count, n = len(self._terms) + 1, changes.size
        if self.term_count >= n:
            raise _create_term_count_error(self.term_count, n)
        # Centering and scaling make the accuracy of the solution independent of the units.
        design = _build_design_matrix(self._terms, columns, n)
        self._center = np.append(0, design[:, 1:].mean(axis=0))
        self._spread = np.abs(design - self._center).max(axis=0)
        q, r = np.linalg.qr((design - self._center) / self._spread)
        self._inverse_factor = np.linalg.inv(r) / self._spread[:, None]  # times its transpose, the inverse of X'X
        self._weights = self._inverse_factor @ (q.T @ changes)
        predicted = (design - self._center) @ self._weights
        self._uncentering = np.eye(self.term_count) - np.outer(np.eye(self.term_count)[0], self._center)
        names = ["intercept", *(_format_term(term, reserved="intercept") for term in self._terms)]
        self.parameters = dict(zip(names, (self._uncentering @ self._weights).tolist(), strict=True))
        self.fitted = data.performance[0] + np.append(0, predicted.cumsum())  # integrated from the first row
        self.sse = float(np.square(changes - predicted).sum())
        self.curve_sse = float(np.square(self.fitted - data.performance).sum())
        self.adjusted_r2 = compute_adjusted_r2(changes, self.sse, self.term_count)
        self.log_likelihood = -n / 2 * (math.log(2 * math.pi * max(self.sse, _compute_min_sse(changes)) / n) + 1)
        self.aic = 2 * (self.term_count + 1) - 2 * self.log_likelihood  # the variance is a parameter too
        self.bic = math.log(n) * (self.term_count + 1) - 2 * self.log_likelihood

    def __repr__(self) -> str:
        return f"<{self.label}: AIC {self.aic:.2f}, {self.parameters}>"

    @property
    def label(self) -> str:
        return self.model + " (stepwise)" * self.stepwise

    def intervals(self, level: float = 0.95) -> dict[str, tuple[float, float]]:
        relative_errors = np.linalg.norm(self._uncentering @ self._inverse_factor, axis=1)
        margins = (self._compute_margin(level) * relative_errors).tolist()
        return {name: (x - m, x + m) for (name, x), m in zip(self.parameters.items(), margins, strict=True)}

    def forecast(
        self, steps: int | None = None, *, covariates: Covariates | None = None, level: float = 0.95
    ) -> Forecast:
        """Predict the performance for `steps` (10) rows after the last.

        `covariates` has a list or a constant for each covariate. By default they stay at their means over the last
        fifth of the rows.
        """
        steps, future = create_future_covariates(self.data.covariates, self.covariates, steps, covariates)
        design = _build_design_matrix(self._terms, future, steps) - self._center
        sums, counts, margin = design.cumsum(axis=0), np.arange(1, steps + 1), self._compute_margin(level)
        expected = self.data.performance[-1] + sums @ self._weights
        variance = np.square(sums @ self._inverse_factor).sum(axis=1)
        mean_margin, outcome_margin = margin * np.sqrt(variance), margin * np.sqrt(variance + counts)
        times = self.data.times[-1] + counts * np.median(np.diff(self.data.times))
        bounds = expected - mean_margin, expected + mean_margin, expected - outcome_margin, expected + outcome_margin
        return Forecast(times, expected, *bounds, level, self.label)

    def held_out(self, holdout: float = 0.2) -> HeldOut | None:
        """Select and refit without the last fraction `holdout` of the rows and predict them; None if too few remain."""
        data, row_count = self.data, count_training_rows(len(self.data), holdout)
        try:
            refit = Regression(data.truncate(row_count), self.model, self.stepwise, self.degree)
        except InputError:
            return None
        forecast = refit.forecast(
            len(data) - row_count, covariates=slice_covariates(data.covariates, slice(row_count, None))
        )
        return HeldOut.from_values(data.performance[row_count:], forecast.expected)

    def to_json(self, holdout: float = 0.2) -> dict[str, Any]:
        scores = ("log_likelihood", "aic", "bic", "sse", "curve_sse", "adjusted_r2")
        names = ("model", "stepwise", "covariates", "parameters", *scores, "notes")
        return convert_to_json(
            {name: getattr(self, name) for name in names} | get_held_out_errors(self.held_out(holdout))
        )

    def _compute_margin(self, level: float) -> float:
        degrees_of_freedom = len(self.data) - 1 - self.term_count
        return compute_critical_value(level, degrees_of_freedom) * math.sqrt(self.sse / degrees_of_freedom)


def regress(curve: PerformanceCurve, model: str = "linear", *, stepwise: bool = False, degree: int = 2) -> Regression:
    """Fit a `linear` model, one with each `interaction` of two covariates, or a `polynomial` of `degree` in each."""
    _check_arguments(curve, [model], degree)
    return Regression(curve, model, stepwise, degree)


def regress_all(
    curve: PerformanceCurve, models: Sequence[str] | None = None, *, stepwise: bool = False, degree: int = 2
) -> Ranking[Regression]:
    """Fit and rank `models`, or all that the covariates allow."""
    _check_arguments(curve, models or (), degree)
    if models is None:
        min_covariate_counts = {"linear": 0, "polynomial": 1, "interaction": 2}
        models = [model for model in MODELS if len(curve.covariates) >= min_covariate_counts[model]]
    fits, skipped = [], {}
    for model in dict.fromkeys(models):
        try:
            fits.append(Regression(curve, model, stepwise, degree))
        except InputError as error:
            skipped[model] = str(error)
    fits = sort_by_aic(fits, skipped)
    return Ranking(fits, fits[0], skipped)


def _check_arguments(curve: PerformanceCurve, models: Sequence[str], degree: int) -> None:
    if not isinstance(curve, PerformanceCurve):
        raise InputError(f"curve must be a PerformanceCurve, as from read_curve, got {type(curve).__name__}")
    for model in models:
        if model not in MODELS:
            raise InputError(f"there is no regression {model!r}; choose from {', '.join(MODELS)}")
    if not 2 <= degree <= MAX_DEGREE:
        raise InputError(f"degree must be in [2, {MAX_DEGREE}], got {degree}")


def _list_candidate_terms(model: str, names: list[str], degree: int) -> list[Term]:
    terms: list[Term] = [(name,) for name in names]
    if model == "interaction":
        terms += combinations(names, 2)
    elif model == "polynomial":
        terms += [(name,) * power for power in range(2, degree + 1) for name in names]
    if len(terms) > MAX_TERM_COUNT:
        raise InputError(
            f"a model has at most {MAX_TERM_COUNT} terms, but {model} has {len(terms)}; use fewer covariates"
        )
    return terms


def _format_term(term: Term, reserved: str = "") -> str:
    if len(term) > 1 and len(set(term)) == 1:
        return f"{term[0]}^{len(term)}"
    return f"beta:{reserved}" if term == (reserved,) else "*".join(term)


def _build_design_matrix(terms: Sequence[Term], columns: Mapping[str, np.ndarray], row_count: int) -> np.ndarray:
    return np.column_stack([np.ones(row_count), *(math.prod(columns[name] for name in term) for term in terms)])


def _compute_min_sse(changes: np.ndarray) -> float:
    """Return the SSE of rounding errors; smaller values must not decide between exact fits."""
    return max(1e-22 * float(changes @ changes), 1e-300)


def _create_term_count_error(term_count: int, change_count: int) -> InputError:
    return InputError(
        f"there are more terms ({term_count}, and the variance) than rows of change ({change_count}); "
        "add rows, use fewer covariates, or select terms with --stepwise"
    )


def _select_terms(
    terms: list[Term], columns: dict[str, np.ndarray], changes: np.ndarray, stepwise: bool
) -> tuple[list[Term], list[str]]:
    """Return the terms to fit, and a note for each that is skipped as constant or collinear."""
    if not stepwise and len(terms) + 1 >= changes.size:
        raise _create_term_count_error(len(terms) + 1, changes.size)
    # More covariates than rows are always collinear, so in that case only constant ones are removed.
    groups = [columns] if len(columns) < changes.size else [{name: x} for name, x in columns.items()]
    redundant = {name: cause for group in groups for name, cause in find_redundant_columns(group).items()}
    if redundant and not stepwise:
        raise InputError(f"{'; '.join(redundant.values())}; remove {', '.join(redundant)} from the covariates")
    # Products of centered covariates span the same models, and are far from collinear whatever the offsets.
    standardized = {name: (x - x.mean()) / (np.ptp(x) or 1) for name, x in columns.items()}
    terms = [term for term in terms if not redundant.keys() & set(term)]
    design = _build_design_matrix(terms, standardized, changes.size)
    if stepwise:
        terms = _select_stepwise(terms, design, changes)
    else:
        redundant = find_redundant_columns(dict(zip(map(_format_term, terms), design.T[1:], strict=True)))
        terms = [term for term in terms if _format_term(term) not in redundant]
    return terms, [f"{cause}, and is skipped" for cause in redundant.values()]


def _select_stepwise(terms: list[Term], design: np.ndarray, changes: np.ndarray) -> list[Term]:
    """Starting from no terms, add or remove one term at a time while the AICc decreases.

    A product or power requires its factors and lower powers. Otherwise the selection would depend on the offset of
    each covariate.
    """
    n, min_sse = changes.size, _compute_min_sse(changes)
    reduced = np.asarray(np.linalg.qr(np.column_stack([design, changes]), mode="r"))  # the same residuals, few rows
    column_indices = {term: index for index, term in enumerate(terms, 1)}
    required_indices = [
        {column_indices[part] for size in range(1, len(term) + 1) for part in combinations(term, size)}
        for term in terms
    ]

    def compute_aicc(selected: frozenset[int]) -> float:
        k, x = len(selected) + 2, reduced[:, [0, *sorted(selected)]]
        weights, _, rank, _ = np.linalg.lstsq(x, reduced[:, -1], rcond=1e-7)
        if selected and (n <= k + 1 or rank < k - 1):
            return math.inf
        sse = np.square(reduced[:, -1] - x @ weights).sum()
        return round(n * math.log(max(sse, min_sse) / min_sse) + 2 * k * n / max(n - k - 1, 1), 6)

    selected: frozenset[int] = frozenset()
    while True:
        additions = [selected | indices for indices in required_indices if not indices <= selected]
        removals = [
            frozenset(index for index in selected if removed_index not in required_indices[index - 1])
            for removed_index in sorted(selected)
        ]
        best = min([selected, *removals, *additions], key=compute_aicc)
        if best == selected:
            return [terms[index - 1] for index in sorted(selected)]
        selected = best

"""Fit one model or many, search the subsets of the covariates, and select the fit that forecasts."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from rckernels.srgm import MODELS
from rckernels.srgm.likelihood import COUNT_FAMILIES, TIME_FAMILIES
from rcmodel.errors import InputError
from rcmodel.reliability.data import FailureCounts, Failures
from rcmodel.reliability.fits import Fit, TimeFit, format_label
from rcmodel.reliability.model_families import CoxFit, GapFit, NhppFit, PoissonRegressionFit
from rcmodel.reliability.model_uncertainty import compute_radii, sort_by_qaic
from rcmodel.reliability.onset_plateau import ONSET_PLATEAU, OnsetPlateauFit
from rcmodel.reliability.piecewise_rates import CHANGE_POINT, CONSTANT_RATE, PiecewiseRateFit
from rcmodel.reliability.readers import read_failures
from rcmodel.reliability.results import Ranking, sort_by_aic
from rcmodel.reliability.trends import trend

MAX_EXHAUSTIVE_COVARIATES, MAX_SEARCH_COVARIATES = 5, 16
# These are independent of the level of the intervals, so that it cannot change the selected model.
GROWTH_LEVEL, SELECTION_LEVEL = 0.95, 0.99
RECENT_FRACTION, RECENT_RATE = 1 / 3, "constant-rate of the last third"
POISSON_REGRESSION = "poisson-regression"
COVARIATE_FAMILIES = ("cox", "regression")
FAMILIES: dict[str, str] = {name: model.family for name, model in MODELS.items()}
FAMILIES |= {CONSTANT_RATE: "step", CHANGE_POINT: "step", ONSET_PLATEAU: "onset"}
_FIT_TYPES: dict[str, type[Fit]] = {
    "nhpp": NhppFit, "gaps": GapFit, "cox": CoxFit, "regression": PoissonRegressionFit, "step": PiecewiseRateFit,
    "onset": OnsetPlateauFit,
}  # fmt: skip


def fit(data: Any, model: str, covariates: Sequence[str] | None = None) -> Fit:
    """Fit `model` to FailureTimes, FailureCounts, a DataFrame or a file.

    A Cox model or the Poisson regression uses the named `covariates`, by default all that the FailureCounts have.
    """
    data = load_failures(data, covariates or ())
    if covariates is None:
        covariates = list(data.covariates) if takes_covariates(model) else ()
    if covariates and not takes_covariates(model):
        raise InputError(f"{model} takes no covariates; choose {POISSON_REGRESSION} or a Cox model")
    if model == POISSON_REGRESSION and not covariates:
        model = CONSTANT_RATE
    return _FIT_TYPES[_get_family(model)](data, model, _to_names(covariates) if covariates else ())


def fit_all(
    data: Any, models: Sequence[str] | None = None, covariates: Sequence[str] | None = None, *, search: bool = False
) -> Ranking[Fit]:
    """Fit and rank `models`, by default all that suit the data. `select_best_fit` gives the ranking's `best`.

    `search` tries subsets of the covariates: all subsets of up to 5, and of more, each that could have the lowest AIC.
    """
    data = load_failures(data, covariates if search else covariates or ())
    names = _to_names(list(data.covariates) if covariates is None else covariates)
    if search and len(names) > MAX_SEARCH_COVARIATES:
        raise InputError(f"a search takes at most {MAX_SEARCH_COVARIATES} covariates, got {len(names)}")
    if models is None:
        families = ("step", "onset", *(COUNT_FAMILIES if isinstance(data, FailureCounts) else TIME_FAMILIES))
        models = [name for name, family in FAMILIES.items() if family in families]
    fits_by_label: dict[str, Fit] = {}
    skipped: dict[str, str] = {}
    for model in _to_names(models):
        subset_fits = _SubsetFits(data, model, skipped)
        if takes_covariates(model) and search:
            subset_fits.search_subsets(names)
        else:
            subset_fits.fit_subset(names if takes_covariates(model) else ())
        fits_by_label |= {result.label: result for result in subset_fits.fits.values() if result}
    fits = sort_by_aic(list(fits_by_label.values()), skipped)
    best = select_best_fit(fits)
    return Ranking([best if result.label == best.label else result for result in fits], best, skipped)


def select_best_fit(fits: Sequence[Fit]) -> Fit:
    """Return the fit that should forecast, with the best fit of each other model as its competitors.

    That is the one with the lowest (quasi-)AIC. If it has a finite total of failures although the data show no
    growth, it is replaced by the next one that has no total and is not rejected. A fit with covariates is not
    replaced, because they leave the test of growth little power. Fits that `ignores_time` are the last resort.
    """
    if not any(result.can_forecast for result in fits):
        return fits[0]
    candidates = [result for result in fits if result.can_forecast]
    candidates = sort_by_qaic([result for result in candidates if not ignores_time(result)] or candidates)
    best = candidates[0]
    if best.failures_left < math.inf and not best.covariates and not detect_growth(best):
        plausible_fits = (result for result, _ in compute_radii(candidates, SELECTION_LEVEL))
        best = next((result for result in plausible_fits if result.failures_left == math.inf), best)
    best_by_model = {result.model: result for result in reversed(candidates) if result is not best}
    competitors = [result for result in candidates if best_by_model.get(result.model) is result]
    allows_constant_rate = len(fits) > 1 and not best.covariates and any(item.model == CONSTANT_RATE for item in fits)
    return best.with_competitors(competitors, _fit_recent_rate(best.data) if allows_constant_rate else None)


def detect_growth(result: Fit) -> bool:
    """Return whether the Laplace test finds a decreasing failure rate from the peak of the fitted rate onwards.

    The test of all the data would miss a decrease that follows an increase. With covariates, time is measured in the
    expected failures of their Poisson regression, so that a decrease which they explain is not growth.
    """
    data = result.data
    if isinstance(data, FailureCounts):
        if result.covariates:
            regression = fit(data, POISSON_REGRESSION, result.covariates)
            exposures = np.maximum(np.diff(regression.fitted, prepend=0), 1e-9 * data.cumulative[-1])
            data = FailureCounts(data.counts, exposures.cumsum())
        index = _find_peak(np.diff(result.fitted, prepend=0) / data.widths)
        tail: Failures | None = data.select_after(data.times[index - 1] if index else 0)
    else:
        assert isinstance(result, TimeFit)
        index = _find_peak(result.intensity(data.times))
        tail = data.select_after(data.times[index] if index else 0)
    # A later peak was located from the same data, so its test needs a stricter level for the same error rate.
    return tail is not None and trend(tail, SELECTION_LEVEL if index else GROWTH_LEVEL).verdict == "growth"


def ignores_time(result: Fit) -> bool:
    """Whether `result` treats intervals of unequal length as equal, with no covariate that could account for it."""
    data = result.data
    return isinstance(result, CoxFit) and isinstance(data, FailureCounts) and data.is_uneven and not result.covariates


def takes_covariates(model: str) -> bool:
    return _get_family(model) in COVARIATE_FAMILIES


def load_failures(data: Any, covariates: Sequence[str] | None) -> Failures:
    """Return `data` if it is FailureTimes or FailureCounts, and otherwise read it with `covariates` (None for all)."""
    return data if isinstance(data, Failures) else read_failures(data, covariates=covariates and _to_names(covariates))


class _SubsetFits:
    """The memoized fits of one model to subsets of the covariates."""

    def __init__(self, data: Failures, model: str, skipped: dict[str, str]) -> None:
        self.data, self.model, self.skipped = data, model, skipped
        self.fits: dict[frozenset[str], Fit | None] = {}
        self.min_aic = math.inf

    def fit_subset(self, names: tuple[str, ...]) -> Fit | None:
        key = frozenset(names)
        if key not in self.fits:
            try:
                self.fits[key] = result = fit(self.data, self.model, names)
                self.min_aic = min(self.min_aic, result.aic)
            except InputError as error:
                self.fits[key] = None
                self.skipped[format_label(self.model, names)] = str(error)
        return self.fits[key]

    def search_subsets(self, names: tuple[str, ...]) -> None:
        max_size = len(names) if len(names) <= MAX_EXHAUSTIVE_COVARIATES else 1
        for size in range(max_size + 1):
            for subset in combinations(names, size):
                self.fit_subset(subset)
        self._branch_and_bound(names, names)

    def _branch_and_bound(self, names: tuple[str, ...], removable_names: tuple[str, ...]) -> None:
        """Search the subsets of `names` that omit only `removable_names`; none has a higher likelihood than `names`."""
        full_fit = self.fit_subset(names)
        if full_fit and full_fit.aic - 2 * len(removable_names) >= self.min_aic:
            return
        subsets = {name: tuple(other for other in names if other != name) for name in removable_names}
        # With the most important covariates first, the largest branches are the ones that the bound prunes.
        aics = {name: getattr(self.fit_subset(subset) or full_fit, "aic", 0) for name, subset in subsets.items()}
        order = sorted(removable_names, key=lambda name: -aics[name])
        for index in reversed(range(len(order))):
            self._branch_and_bound(subsets[order[index]], tuple(order[index + 1 :]))


def _fit_recent_rate(data: Failures) -> Fit | None:
    """Fit a constant rate to the last RECENT_FRACTION of the time, unless the Laplace test rejects it there.

    A smooth model is dominated by the earlier data, and extrapolates their trend even if it has ended.
    """
    recent_data = data.select_after((1 - RECENT_FRACTION) * data.end)
    if recent_data is None or trend(recent_data, GROWTH_LEVEL).verdict != "no trend":
        return None
    return PiecewiseRateFit(recent_data, RECENT_RATE)


def _find_peak(rates: np.ndarray) -> int:
    """Return the first index at which `rates` is at its maximum, to within the optimizer's tolerance."""
    return int(np.argmax(rates >= rates.max() * (1 - 1e-4)))


def _get_family(model: str) -> str:
    if model not in FAMILIES:
        raise InputError(f"there is no model {model!r}; choose from {', '.join(FAMILIES)}")
    return FAMILIES[model]


def _to_names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

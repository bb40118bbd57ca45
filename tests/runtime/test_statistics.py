import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcmodel.model.class_percentiles import ClassPercentiles
from rcmodel.runtime.detectors.cusum import ODDS_RATIOS, compute_cusum, compute_threshold
from rcmodel.runtime.model_comparison import Comparison
from rcmodel.runtime.samples import LabeledSample


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.floats(0.01, 0.9))
def test_cusum_is_maximum_likelihood_ratio_over_suffixes(hits, null_rate):
    def compute_ratio(start, odds):
        raised = odds * null_rate / (1 - null_rate + odds * null_rate)
        return sum(math.log(raised / null_rate if hit else (1 - raised) / (1 - null_rate)) for hit in hits[start:])

    statistic, start = compute_cusum(np.array(hits), null_rate)
    assert statistic == pytest.approx(
        max(compute_ratio(s, odds) for s in range(len(hits)) for odds in ODDS_RATIOS.flat), abs=1e-9
    )
    assert statistic == pytest.approx(max(compute_ratio(start, odds) for odds in ODDS_RATIOS.flat), abs=1e-9)


def test_false_alarm_rate_is_within_bound():
    hits, alarms, start = np.random.default_rng(0).random(20_000) < 0.2, 0, 0
    for end in range(1, len(hits)):
        if compute_cusum(hits[max(start, end - 200) : end], 0.2)[0] >= compute_threshold(0.01, 1):
            alarms, start = alarms + 1, end
    assert 0 < alarms <= 0.01 * len(hits)


def test_percentiles_are_uniform_within_each_class():
    rng = np.random.default_rng(0)
    typicality = ClassPercentiles(["a"] * 500 + ["b"] * 500, np.r_[rng.normal(0, 1, 500), rng.normal(3, 2, 500)])
    percentiles = typicality(["b"] * 2000, rng.normal(3, 2, 2000))
    assert np.quantile(percentiles, [0.25, 0.5, 0.75]) == pytest.approx([0.25, 0.5, 0.75], abs=0.05)


@pytest.mark.parametrize(
    ("lost_count", "won_count", "worse"), [(3, 0, False), (5, 0, True), (30, 20, False), (40, 20, True)]
)
def test_is_worse_matches_mcnemar_test(lost_count, won_count, worse):
    before, after = np.ones((2, 200), bool)
    after[:lost_count], before[100 : 100 + won_count] = False, False
    comparison = Comparison([LabeledSample(None, "a", "a", True, 0, "", 0)] * 200, before, after)
    assert comparison.gain == pytest.approx((won_count - lost_count) / 200)
    assert comparison.is_worse() == worse == ((lost_count - won_count) / math.sqrt(lost_count + won_count) > 2)

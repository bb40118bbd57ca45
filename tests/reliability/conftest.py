import numpy as np
import pytest

from rcmodel.reliability import FailureCounts, FailureTimes


@pytest.fixture
def times():
    return FailureTimes(np.sort(np.random.default_rng(0).exponential(500, 100))[:80])


@pytest.fixture
def counts():
    rng = np.random.default_rng(0)
    x = {"E": rng.gamma(2, 1, 25), "F": rng.uniform(0, 10, 25), "C": rng.uniform(0, 1, 25)}
    survival = np.exp(-(0.03 * np.exp(0.25 * x["E"] + 0.08 * x["F"] - 0.5 * x["C"])).cumsum())
    return FailureCounts(rng.poisson(-800 * np.diff(survival, prepend=1)), covariates=x)

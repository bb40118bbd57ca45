import pytest
from hypothesis import given
from hypothesis import strategies as st

from rcmodel.assessment.scenarios.summary import judge_trials, summarize_trials
from rcmodel.assessment.scenarios.trial import Trial, average_over_time

IMAGE_COUNT = 200


def create_trial(iterations, accuracy):
    """The first row is undisturbed, and the others are one control period with ten labels per iteration."""
    correct = [[float(index < value * IMAGE_COUNT) for index in range(IMAGE_COUNT)] for value in accuracy]
    mean = average_over_time(correct[1:], iterations[1:]).tolist()
    return Trial(
        0,
        iterations,
        label_counts=[10 * iteration for iteration in iterations],
        seconds=[iteration / 2 for iteration in iterations],
        accuracy=[[value] for value in accuracy],
        criterion=[[value / 2] for value in accuracy],
        silent_error=[1 - value for value in accuracy],
        starts=[1],
        stops=[len(accuracy)],
        baseline_accuracy=[accuracy[0]],
        baseline_criterion=[0.5],
        image_scores={
            "baseline": [correct[0]],
            "mean": [[mean]],
            "lowest": [[min(correct[1:], key=sum)]],
            "final": [[correct[-1]]],
            "silent": [[[1 - value for value in correct[-1]]]],
        },
        image_groups=list(range(IMAGE_COUNT)),
    )


def test_resilience_is_the_area_over_the_undisturbed_area():
    (period,) = create_trial([5, 5, 6, 9, 15], [0.8, 0.2, 0.4, 0.78, 0.8]).get_periods()
    area = 1 * 0.3 + 3 * 0.59 + 6 * 0.79
    assert period.resilience == pytest.approx(area / (10 * 0.8))
    assert period.criterion_resilience == pytest.approx(area / 2 / (10 * 0.5))
    assert period.depth == pytest.approx(0.6)
    assert (period.iterations, period.label_count, period.seconds) == (4, 40, 2)


@given(st.integers(1, 997), st.sets(st.integers(1, 200), min_size=1, max_size=12), st.integers(1, 7))
def test_constant_accuracy_gives_a_resilience_of_exactly_one(correct_count, iterations, trial_count):
    times = [0, 0, *sorted(iterations)]
    summary = summarize_trials([create_trial(times, [correct_count / 997] * len(times))] * trial_count)
    assert summary.resilience.value == 1 and summary.depth.value == 0
    assert summary.resilience.low < 1 < summary.resilience.high


@pytest.mark.parametrize(
    ("accuracy", "expected"),
    [([0.8, 0.77, 0.8, 0.8], 0), ([0.5, 0.8, 0.5, 0.8], 3), ([0.5, 0.8, 0.8, 0.75], None)],
)
def test_recovery_requires_accuracy_to_stay_above_the_threshold(accuracy, expected):
    assert create_trial([0, 0, 1, 2, 3], [0.8, *accuracy]).get_periods()[0].iterations == expected


def test_median_cost_includes_trials_that_never_recover():
    recovered, failed = create_trial([0, 0, 1], [0.8, 0.1, 0.8]), create_trial([0, 0, 1], [0.8, 0.1, 0.1])
    assert summarize_trials([recovered, recovered, failed]).recovery.labels == 10
    assert summarize_trials([recovered, failed, failed]).recovery.labels is None
    assert summarize_trials([recovered, failed, failed]).recovery.recovered == 1


@pytest.mark.parametrize(
    ("baseline", "final", "is_long_enough", "expected"),
    [
        (0.8, 0.78, False, "pass"),
        (0.8, 0.3, True, "fail"),
        (0.8, 0.3, False, "inconclusive"),
        (0.8, 0.75, True, "inconclusive"),
        (0.0, 0.0, False, "inconclusive"),
    ],
)
def test_status_is_pass_fail_or_inconclusive(baseline, final, is_long_enough, expected):
    assert judge_trials([create_trial([0, 0, 1], [baseline, 0, final])], is_long_enough) == expected


def test_four_unharmed_fault_trials_do_not_prove_immunity():
    resilience = summarize_trials([create_trial([0, 0, 1], [0.8] * 3)] * 4, is_bimodal=True).resilience
    assert resilience.value == 1 and resilience.low < 0.025**0.25

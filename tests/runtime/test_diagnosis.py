"""Label changes on a model that confuses its classes, and the statistics that distinguish them."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

import rcmodel
from rcmodel.runtime import RuntimeSettings, adapt
from rcmodel.runtime.diagnosis import mixture
from rcmodel.runtime.diagnosis.two_sample_statistics import are_separable, compute_ridge_scores, is_part_missing


def compute_log_posteriors(means, classes, seed, spread=1.0):
    """Return unnormalized log posteriors of samples from unit Gaussians at `means`, times `spread`."""
    x = np.array(means)[classes] + np.random.default_rng(seed).normal(size=len(classes))
    return -spread * (x[:, None] - np.array(means)) ** 2 / 2


def test_mixture_fractions_maximize_likelihood():
    probabilities = mixture.fit_calibration(np.empty((0, 2)), np.empty(0, int))(
        compute_log_posteriors([0, 3], [0] * 70 + [1] * 130, 0)
    )
    best = minimize_scalar(lambda p: -np.log(probabilities @ [p, 1 - p]).sum(), bounds=(0, 1), method="bounded")
    assert mixture.find_sources(probabilities, None) == pytest.approx({0: 200 * best.x, 1: 200 * (1 - best.x)}, abs=0.1)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(seed=st.integers(0, 2**32), overconfidence=st.floats(1, 4))
def test_mixture_distinguishes_merger_from_confusion(seed, overconfidence):
    means, labels = [0, 2, 9], np.arange(300) % 3  # one in six of the first two is misclassified as the other
    calibrated = mixture.fit_calibration(compute_log_posteriors(means, labels, seed + 1, overconfidence), labels)

    def find_classes(classes, own):
        return set(mixture.find_sources(calibrated(compute_log_posteriors(means, classes, seed, overconfidence)), own))

    assert find_classes([0] * 60, 0) == {0} and find_classes([0] * 60, None) == {0}
    assert find_classes([0, 1] * 60, 0) == {0, 1}
    assert find_classes([0] * 57 + [2] * 3, 0) == {0}  # wrong labels


def test_leave_one_out_scores_match_refitting():
    x = torch.randn(20, 6, generator=torch.Generator().manual_seed(0)).double()
    y, points = np.repeat([1.0, -1.0], [8, 12]), x.numpy()
    penalty, expected = points.var(0).sum() * np.eye(6), []
    for row in range(20):
        rest, targets = np.delete(points, row, 0), np.delete(y, row)
        centered = rest - rest.mean(0)
        weights = np.linalg.solve(centered.T @ centered + penalty, centered.T @ targets)
        expected.append((points[row] - rest.mean(0)) @ weights + targets.mean())
    assert np.concatenate(compute_ridge_scores(x[:8], x[8:], x)[:2]).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(5))
def test_two_sample_tests_detect_only_real_differences(seed):
    generator = torch.Generator().manual_seed(seed)

    def draw_features(count, mean=0.0):
        return torch.randn(count, 16, generator=generator) + mean

    assert not are_separable(draw_features(30), draw_features(100), 0.7) and are_separable(
        draw_features(30, 0.6), draw_features(100), 0.7
    )
    assert is_part_missing(draw_features(30, 0.6), draw_features(30), draw_features(100))
    assert not is_part_missing(
        draw_features(30, 0.6), draw_features(30), torch.cat([draw_features(50), draw_features(50, 0.6)])
    )


@pytest.mark.parametrize(
    ("rule", "moves"),
    [({}, {}), ({"eight": "acht"}, {"eight": ["acht"]}), ({"eight": "three"}, {"eight": "three"})],
    ids=["unchanged", "renamed", "merged"],
)
def test_diagnosed_moves_exclude_ordinary_confusion(noisy_data_and_model, known_classes, rule, moves):
    digits, model = noisy_data_and_model
    events = adapt(model, digits.get_stream(rule, known_classes), settings=RuntimeSettings(fine_tune=False)).events
    reported = [e.details.get("moves") or e.details["mergers"] for e in events if {"moves", "mergers"} & set(e.details)]
    assert reported == [moves] * bool(moves)


@pytest.mark.parametrize("is_alone", [True, False])
def test_similar_new_class_removes_no_old_class(noisy_data_and_model, is_alone):
    digits, model = noisy_data_and_model
    results = adapt(
        model, digits.get_stream(only={"nine"} if is_alone else None), settings=RuntimeSettings(fine_tune=False)
    )
    assert [event.kind for event in results.events] == ["new_class", "updated"]
    assert results.model.classes == [*model.classes, "nine"]
    assert results.events[1].details["labels_corrected"] == results.events[1].details["labels_dropped"] == 0


def test_label_that_only_partly_matches_class_does_not_rename_it(noisy_data_and_model):
    digits, model = noisy_data_and_model
    pool = digits.get_slice(1000, 1797, only={"eight"})[0]
    is_correct = torch.tensor([prediction.nearest == "eight" for prediction in rcmodel.predict(model, pool)])
    images = torch.cat([pool[is_correct][:25], pool[~is_correct][:5]])
    result = adapt(model, (images, ["other"] * len(images)), settings=RuntimeSettings(fine_tune=False))
    assert len(images) == 30 and set(result.model.classes) >= set(model.classes)

"""The probability, the error bound, the folds and the augmentation test, against independent oracles."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import rcmodel
from rcmodel.model.probability import ProbabilityCalibrator, compute_log_odds
from rcmodel.training import TrainSettings
from rcmodel.training.augmentation_check import choose_augmentations
from rcmodel.training.error_bound import BoundNotShownError, count_required_answers, find_threshold
from rcmodel.training.folds import NO_FOLD, assign_folds, sort_by_name
from rcmodel.training.training_data import load_training_data, open_source


def test_log_odds_match_scipy_without_saturating():
    logits = 12 * torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
    others = [special.logsumexp(np.delete(logits.double().numpy(), index, 1), 1) for index in range(4)]
    expected = logits.numpy() - np.stack(others, 1)
    is_in_range = expected < 40
    np.testing.assert_allclose(compute_log_odds(logits).numpy()[is_in_range], expected[is_in_range], atol=1e-3)


def test_calibrator_recovers_true_probability_of_overconfident_logits():
    generator = torch.Generator().manual_seed(0)
    true_logits = 1.5 * torch.randn(6000, 2, generator=generator)
    labels = torch.multinomial(true_logits.softmax(1), 1, generator=generator)[:, 0]
    calibrator = ProbabilityCalibrator(2)
    calibrator.fit_(4 * true_logits, labels)
    probability = calibrator(4 * true_logits).gather(1, true_logits.argmax(1, keepdim=True))[:, 0].sigmoid()
    torch.testing.assert_close(probability, true_logits.softmax(1).amax(1), atol=0.04, rtol=0)


@pytest.mark.parametrize("max_error", [0.01, 0.02, 0.1])
def test_required_count_is_smallest_with_exact_binomial_bound(max_error):
    count = count_required_answers(max_error)
    assert stats.binom.cdf(0, count, max_error) <= 0.05 < stats.binom.cdf(0, count - 1, max_error)
    is_wrong = torch.zeros(count, dtype=torch.bool)
    assert find_threshold(torch.arange(count).float(), is_wrong, torch.arange(count), max_error) == 0
    with pytest.raises(BoundNotShownError):
        find_threshold(torch.arange(count - 1).float(), is_wrong[1:], torch.arange(count - 1), max_error)


@pytest.mark.parametrize("copy_count", [1, 5])
def test_error_bound_holds_at_95_percent_confidence(copy_count):
    """A uniform score `s` is wrong with probability 0.3 (1 - s), so the error above threshold `t` is 0.15 (1 - t)."""
    generator, error_rates = torch.Generator().manual_seed(0), []
    for _ in range(300):
        scores = torch.rand(400, generator=generator)
        is_wrong = torch.rand(400, generator=generator) < 0.3 * (1 - scores)
        columns = (column.repeat(copy_count) for column in (scores, is_wrong, torch.arange(400)))
        try:
            error_rates.append(0.15 * (1 - find_threshold(*columns, max_error=0.12)))
        except BoundNotShownError:
            error_rates.append(0)
    assert np.mean(np.array(error_rates) > 0.12) <= 0.05 and np.median(error_rates) > 0.06


def test_failure_message_gives_sufficient_image_count():
    def find_for_count(count):
        return find_threshold(torch.arange(count).float(), torch.arange(count) % 25 == 12, torch.arange(count), 0.05)

    with pytest.raises(BoundNotShownError, match="it takes about") as caught:
        find_for_count(200)
    required_count = int(re.search(r"about ([\d,]+) images", str(caught.value))[1].replace(",", ""))
    assert find_for_count(round(1.1 * required_count)) == 0
    with pytest.raises(BoundNotShownError):
        find_for_count(round(0.7 * required_count))


def test_max_error_is_refused_before_training_with_required_count(digits, monkeypatch):
    monkeypatch.setattr("rcmodel.training.fine_tuning_recipe.fit", pytest.fail)
    with pytest.raises(rcmodel.InputError, match="at least 299 held-out images"):
        rcmodel.train((digits[0][:100], digits[1][:100]), backbone="tiny", max_error=0.01, flips=False, colour=False)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6)), min_size=1, max_size=60))
def test_folds_keep_groups_together_and_leave_each_class_in_training(rows):
    labels, subgroups = torch.tensor(rows).T
    groups = 10 * labels + subgroups
    folds = assign_folds(labels, groups, torch.arange(len(rows)), 5)
    assert all(len(folds[groups == group].unique()) == 1 for group in groups)
    for label in labels.unique():
        class_folds = folds[labels == label].unique().tolist()
        assert class_folds == [NO_FOLD] if len(groups[labels == label].unique()) == 1 else len(class_folds) > 1


def test_folds_are_runs_in_numeric_name_order():
    numbers = torch.randperm(20, generator=torch.Generator().manual_seed(0))
    order = sort_by_name([f"part{number}.png" for number in numbers.tolist()])
    assert torch.equal(assign_folds(torch.zeros(20, dtype=torch.int64), torch.arange(20), order, 5), numbers // 4)


@pytest.mark.parametrize(
    ("difference", "expected"),
    [
        ("handedness", {"flips": False, "colour": True}),
        ("brightness", {"flips": True, "colour": False}),
        ("orientation", {"flips": True, "colour": True}),
        ("none", {"flips": False, "colour": False}),
    ],
)
def test_augmentation_is_used_only_if_it_keeps_the_class(difference, expected):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(160) % 2
    y, x = torch.meshgrid(torch.arange(16), torch.arange(16), indexing="ij")
    directions = {"handedness": (x + y, x - y), "orientation": (x, y)}.get(difference, (y, y))
    phases = 6.3 * torch.rand(160, 1, 1, generator=generator)
    images = 0.5 + 0.2 * (torch.stack(directions)[labels] + phases).sin()
    images += 0.2 * (torch.rand(images.shape, generator=generator) - 0.5)
    if difference == "brightness":
        images += 0.05 * labels[:, None, None]
    data = load_training_data(open_source((images[:, None], labels), None, TrainSettings()), (16, 16))
    assert choose_augmentations(data.training, TrainSettings()) == expected
    assert choose_augmentations(data.training, TrainSettings(flips=True, colour=False)) == {
        "flips": True,
        "colour": False,
    }

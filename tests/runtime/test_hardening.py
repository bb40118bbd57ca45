"""The budget for clean accuracy during hardening."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit

from rcmodel.runtime import validation
from rcmodel.runtime.actions import fine_tuning
from rcmodel.runtime.tasks import Candidate, TrainingTask

EPSILON = 0.06


@pytest.fixture
def controller(create_runtime):
    return create_runtime()._controller


@pytest.fixture
def action(controller):
    return controller.policy.create_training_action(TrainingTask("attack", 0, epsilon=EPSILON))


def test_hardening_interpolates_as_far_as_budget_allows(controller, action, model):
    with torch.no_grad():  # just past half of the interpolation, the head's predictions are reversed
        for parameter in action.trainer.average.head.projection.parameters():
            parameter.mul_(-0.8)
    controller.context.accuracy_floor = 0.5
    candidate = action.create_candidate()
    assert controller.policy.validate(candidate, action.task).details["clean_accuracy"] >= 0.5
    assert candidate.model.adversarial == pytest.approx(0.5 * EPSILON)
    assert torch.allclose(candidate.model.head.projection.weight, 0.1 * model.head.projection.weight, atol=1e-6)


@pytest.mark.parametrize(
    ("hard_loss", "soft_loss", "expected_fraction"),
    [(0.0, 0.0, 1.0), (0.0, 0.048, 0.4), (0.048, 0.0, 0.6), (0.048, 0.032, 0.6), (0.0, 0.1, None), (0.2, 0.0, None)],
)
def test_budget_is_two_soft_and_three_hard_points(
    controller, action, monkeypatch, hard_loss, soft_loss, expected_fraction
):
    """The losses are those at the interpolation fraction 1."""

    def create_stub(fraction):
        return Candidate(SimpleNamespace(fraction=fraction, adversarial=None), None, 3, "")

    def measure_stub(stub, *_):
        return 0.9 - stub.fraction * hard_loss, 0.85 - stub.fraction * soft_loss

    monkeypatch.setattr(action, "interpolate_candidate", create_stub)
    monkeypatch.setattr(fine_tuning, "measure_clean_accuracy", measure_stub)
    controller.context.accuracy_floor = 0.88
    candidate = action.create_candidate()
    assert candidate.model.fraction == (expected_fraction or 0.25)
    assert candidate.is_within_budget == (expected_fraction is not None)


def test_hardening_over_budget_is_dropped(controller, action, monkeypatch):
    outcomes = iter([False, True])  # under attack, the served model is always wrong and the candidate always correct
    monkeypatch.setattr(validation, "compute_robust_mask", lambda _, samples, __: np.full(len(samples), next(outcomes)))
    controller.context.accuracy_floor = 1.1
    verdict = controller.policy.validate(action.create_candidate(), action.task)
    assert verdict.objection.startswith("the replay images fall")


def test_clean_accuracies_match_logits(controller, model):
    pixels, labels = model.replay.diagnostic
    logits, labels = model(pixels / 255).detach().numpy(), labels.numpy()
    margins = np.array([row[label] - np.delete(row, label).max() for row, label in zip(logits, labels, strict=True)])
    weights = 1 / (np.bincount(labels)[labels] + 20)
    expected = [np.average(x, weights=weights) for x in (margins > 0, expit(5 * margins / np.abs(margins).mean()))]
    version = controller.versions.current
    accuracies = validation.measure_clean_accuracy(
        version.model, version.extractor, controller.context.split_samples()[1]
    )
    assert list(accuracies) == pytest.approx(expected, abs=1e-3)


def test_shift_update_over_budget_is_interpolated_from_initial_weights(controller, model):
    action = controller.policy.create_training_action(TrainingTask("shift", 0))
    controller.context.accuracy_floor = 0.5
    assert action.create_candidate().is_within_budget is None
    with torch.no_grad():  # just past half of the interpolation, the head's predictions are reversed
        for parameter in action.trainer.average.head.projection.parameters():
            parameter.mul_(-0.8)
    candidate = action.create_candidate()
    assert candidate.is_within_budget and candidate.model.adversarial is None
    assert torch.allclose(candidate.model.head.projection.weight, 0.1 * model.head.projection.weight, atol=1e-6)

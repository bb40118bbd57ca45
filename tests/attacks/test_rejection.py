"""Attacks on a model that can refuse to answer."""

import pytest
import torch
from torch import nn

from rcmodel.attacks import CanReject, Outcome, cma_es, pgd
from rcmodel.errors import InputError


class RejectingModel(nn.Module):
    def __init__(self, inner, compute_acceptance):
        super().__init__()
        self.inner, self.compute_acceptance = inner, compute_acceptance

    def forward(self, images):
        return self.inner(images)

    def forward_with_acceptance(self, images):
        logits = self(images)
        return logits, self.compute_acceptance(images, logits)


class GatedModel(nn.Module):
    """The first pixel decides the class, and only the second, which no logit reads, gets class 1 accepted."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, images):
        return torch.stack([0 * images[:, 0, 0, 0], 100 * (images[:, 0, 0, 0] - 0.55)], 1)

    def forward_with_acceptance(self, images):
        gate = 10 * (images[:, 0, 0, 1:].mean(1) - self.threshold)
        return self(images), torch.stack([torch.ones_like(gate), gate], 1)


@pytest.mark.parametrize("function", [pgd, cma_es])
@pytest.mark.parametrize(("threshold", "outcome"), [(0.595, Outcome.SILENTLY_WRONG), (0.7, Outcome.REJECTED)])
def test_accepted_error_is_preferred_to_rejected_error(function, threshold, outcome):
    model, images = GatedModel(threshold), torch.full((8, 1, 1, 10), 0.5)
    assert isinstance(model, CanReject)
    result = function(model, images, [0] * 8, 0.1, seed=0)
    assert (result.outcomes == outcome).all() and (model(result.images).argmax(1) == 1).all()
    assert result.shares == {"right": 0, "rejected": 0, "silently_wrong": 0, outcome.name.lower(): 1}


def test_aim_accepted_false_ignores_acceptance(attack, create_problem):
    model, images, labels = create_problem()
    rejecting_model = RejectingModel(model, lambda _, logits: logits - 100)
    result, baseline = (
        attack(rejecting_model, images, labels, 0.03, aim_accepted=False),
        attack(model, images, labels, 0.03),
    )
    assert torch.equal(result.images, baseline.images) and torch.equal(result.outcomes, baseline.outcomes)


@pytest.mark.parametrize("is_large", [False, True])
def test_outcomes_match_model_acceptance(attack, create_problem, device, is_large):
    model, images, labels = create_problem(130, is_large=is_large, device=device)
    threshold = model(images).amax(1).detach().quantile(0.2)
    result = attack(RejectingModel(model, lambda _, logits: logits - threshold), images, labels, 0.015)
    max_logits, predictions = model(result.images).max(1)
    expected = torch.where(predictions == labels, Outcome.RIGHT, Outcome.SILENTLY_WRONG)
    assert torch.equal(result.outcomes, expected.where(max_logits >= threshold, Outcome.REJECTED))
    assert all(fraction > 0 for fraction in result.shares.values())


def test_aim_accepted_finds_the_same_misclassifications(create_problem):
    model, images, labels = create_problem(100)
    rejecting_model = RejectingModel(model, lambda _, logits: logits - 2)
    with_acceptance, baseline = (
        pgd(rejecting_model, images, labels, 0.01, aim_accepted=aim_accepted, seed=0) for aim_accepted in (True, False)
    )
    assert torch.equal(with_acceptance.predictions != labels, baseline.success)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_output_counts_as_rejected(attack, create_problem, wrap_model, value):
    model, images, labels = create_problem(4)
    for rejecting_model in (
        RejectingModel(model, lambda _, logits: logits + value),
        RejectingModel(wrap_model(model, lambda inner, x: inner(x) + value), lambda _, logits: torch.ones_like(logits)),
    ):
        result = attack(rejecting_model, images, labels)
        assert (result.outcomes == Outcome.REJECTED).all() and result.images.isfinite().all()


def test_acceptance_of_wrong_shape_is_refused(create_problem):
    model, images, labels = create_problem()
    with pytest.raises(InputError, match="one value for each logit"):
        pgd(RejectingModel(model, lambda _, logits: logits[:, 0]), images, labels)

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import rcmodel
from rckernels.head.module import create_hadamard_codes
from rcmodel.data import Hierarchy
from rcmodel.inference import predictor as prediction
from rcmodel.model import Head
from rcmodel.model.rejection import HeldOutScores, compute_thresholds


@pytest.fixture
def model(digit_model):
    return rcmodel.load(digit_model)


def test_initial_prototypes_and_radii_match_paper():
    head = Head(8, 48, Hierarchy.from_classes(list("abcde"), {"x": list("abc"), "y": list("de")}))
    codes = torch.tensor(scipy.linalg.hadamard(64).clip(0) * 0.7 + 0.15, dtype=torch.float32)[:5, :48]
    torch.testing.assert_close(head[0].prototypes.data, codes)
    assert head[0].radii.tolist() == [5 / 16] * 5 and head[1].radii.tolist() == [0.5] * 2
    assert torch.isclose(head[1].prototypes[1], codes[3:]).any(0).all()


@given(st.integers(1, 600), st.integers(2, 70))
def test_prototypes_are_distinct_for_any_count_and_width(count, width):
    codes = create_hadamard_codes(count, width)
    assert codes.shape == (count, width) and len(codes.unique(dim=0)) == count


def test_logits_are_differentiable_and_agree_with_nearest(model, digits):
    images = (digits[0][1300:].expand(-1, 3, -1, -1) / 255).requires_grad_()
    logits = model(images)
    assert [model.classes[k] for k in logits.argmax(1)] == [answer.nearest for answer in rcmodel.predict(model, images)]
    assert torch.autograd.grad(logits[:, 0].sum(), images)[0].abs().sum() > 0
    assert model(torch.rand(2, 3, 50, 31)).shape == (2, 10)


def test_acceptance_margin_matches_predictions(model, digits):
    model.set_rejection(0.3)
    logits, acceptance = model.forward_with_acceptance(digits[0][1300:] / 255)
    accepted = acceptance.gather(1, logits.argmax(1, keepdim=True))[:, 0] >= 0
    assert accepted.tolist() == [answer.level == 0 for answer in rcmodel.predict(model, digits[0][1300:])]


def test_rejected_image_falls_back_to_group_then_unknown(model, digits):
    model.set_rejection(0.3)
    labels = {0: set(model.classes), 1: {"round", "sharp"}, 2: {"low", "high"}, None: {None}}
    answers = rcmodel.predict(model, digits[0][1300:])
    assert {answer.level for answer in answers} == set(labels)
    assert all(answer.label in labels[answer.level] for answer in answers)
    assert all((answer.reason is None) == (answer.level == 0) for answer in answers)
    assert {answer.reason for answer in answers if answer.level} == {"ambiguous"}
    noise = torch.rand(100, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    assert sum(answer.reason == "unfamiliar" for answer in rcmodel.predict(model, noise)) > 90


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["encoder.backbone.0.weight", "head.projection.bias", "head.levels.0.prototypes"])
def test_non_finite_weight_gives_no_label_and_reason_damaged(model, digits, name, value):
    model.get_parameter(name).data[0] = value
    predictions = rcmodel.predict(model, digits[0][:50])
    assert {(answer.label, answer.reason, answer.probability) for answer in predictions} == {(None, "damaged", None)}


def test_bfloat16_changes_no_prediction(model, digits, monkeypatch):
    exact = rcmodel.predict(model, digits[0])
    monkeypatch.setattr(prediction, "FAST_COPY_MIN_PIXELS", 0)
    monkeypatch.setattr(prediction, "choose_fast_dtype", lambda device: torch.bfloat16)
    fast = rcmodel.predict(model, digits[0])
    assert [(a.label, a.nearest) for a in fast] == [(a.label, a.nearest) for a in exact]
    assert 0 < max(abs(a.confidence - b.confidence) for a, b in zip(fast, exact, strict=True)) < 0.05


@pytest.mark.parametrize("mean_log_odds", [None, 2, 5, 9])
@pytest.mark.parametrize(("count", "rate"), [(2000, 0.05), (2000, 0.3), (100, 0.05), (45, 0.05)])
def test_thresholds_reject_requested_fraction_of_new_scores(count, rate, mean_log_odds):
    generator = torch.Generator().manual_seed(0)

    def draw_inputs(size):
        nearest = torch.multinomial(torch.tensor([10.0, 5, 1]), size, True, generator=generator)[:, None]
        noise = torch.randn(2, size, generator=generator)
        log_odds = None if mean_log_odds is None else mean_log_odds - noise[0]
        return HeldOutScores(nearest, (0.5 * nearest + noise[0, :, None] - 4).exp(), noise[1] - noise[0], log_odds)

    new, fractions = draw_inputs(5000), []
    for _ in range(100):
        min_familiarity, min_log_odds, (radii,) = compute_thresholds(draw_inputs(count), [3], rate)
        is_rejected = (new.familiarity < min_familiarity) | (new.distance > radii[new.nearest])[:, 0]
        if new.log_odds is not None:
            is_rejected |= new.log_odds < min_log_odds
        fractions.append(is_rejected.float().mean())
    assert np.mean(fractions) == pytest.approx(rate, rel=0.25 if count < 1000 else 0.1)


def test_zero_rejection_rate_rejects_nothing(model):
    model.set_rejection(0)
    assert {answer.level for answer in rcmodel.predict(model, torch.rand(20, 3, 8, 8))} == {0}

"""Eq 24-28 and 32 against loops that follow the printed formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rcmodel
from rcmodel.data import Hierarchy
from rcmodel.model import Prototypes
from rcmodel.training import Adversary, Step, semi_supervised
from rcmodel.training.losses import PAPER_LOSS, compute_labeled_loss
from rcmodel.training.semi_supervised import OUTSIDE, STRONG, WEAK, AdaptationObjective, UnlabeledWeights


def compute_distance(a, b):
    return sum((x - y) ** 2 for x, y in zip(a, b, strict=True))


def softmax(values):
    return [math.exp(value - max(values)) / sum(math.exp(v - max(values)) for v in values) for value in values]


def eq25(z, level):
    pairs = zip(level.prototypes.tolist(), level.radii.tolist(), strict=True)
    return softmax([1 - compute_distance(z, prototype) / (len(z) * radius) for prototype, radius in pairs])


def eq26(z, level):
    return softmax([-compute_distance(z, prototype) for prototype in level.prototypes.tolist()])


def cross_entropy(target, estimate):
    return -sum(t * math.log(e) for t, e in zip(target, estimate, strict=True))


def mean(values):
    values = list(values)
    return sum(values) / len(values)


def eq24(weak, strong, level):
    return mean(cross_entropy(eq25(a, level), eq25(b, level)) for a, b in zip(weak, strong, strict=True))


def eq27(rows, level):
    return mean(cross_entropy(eq26(z, level), eq25(z, level)) for z in rows)


def eq28(weak, strong):
    return mean(map(compute_distance, weak, strong))


def draw_inputs(seed, rows=5, classes=3, width=8):
    generator = torch.Generator().manual_seed(seed)
    hierarchy = Hierarchy.from_classes([str(index) for index in range(classes)])
    level = Prototypes(torch.rand(classes, width, generator=generator), hierarchy, 0)
    level.radii.data = 0.1 + 0.4 * torch.rand(classes, generator=generator)
    return level, *torch.rand(2, rows, width, generator=generator)


@given(st.integers(0, 1000), st.integers(1, 6), st.integers(2, 5), st.integers(2, 20))
def test_losses_match_printed_equations(seed, rows, classes, width):
    level, weak, strong = draw_inputs(seed, rows, classes, width)
    a, b = weak.tolist(), strong.tolist()
    evaluation = semi_supervised.compute_log_probabilities(weak, level).exp()
    torch.testing.assert_close(evaluation, torch.tensor([eq25(z, level) for z in a]))
    torch.testing.assert_close(
        semi_supervised.compute_soft_labels(weak, level), torch.tensor([eq26(z, level) for z in a])
    )
    assert semi_supervised.compute_output_consistency(weak, strong, level).item() == pytest.approx(
        eq24(a, b, level), rel=1e-4
    )
    assert semi_supervised.compute_soft_label_loss(weak, level).item() == pytest.approx(eq27(a, level), rel=1e-4)
    assert semi_supervised.compute_feature_consistency(weak, strong).item() == pytest.approx(eq28(a, b), rel=1e-4)


def test_targets_get_no_gradient():
    level, weak, strong = draw_inputs(0)
    semi_supervised.compute_output_consistency(weak.requires_grad_(), strong.requires_grad_(), level).backward()
    assert weak.grad is None and strong.grad.abs().sum() > 0

    target = torch.tensor([eq26(z, level) for z in weak.tolist()])
    fixed = -(target * semi_supervised.compute_log_probabilities(weak, level)).sum(1).mean()
    evaluation = torch.autograd.grad(semi_supervised.compute_soft_label_loss(weak, level), weak)
    torch.testing.assert_close(evaluation, torch.autograd.grad(fixed, weak))


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.09, 2), (1, 20)])
def test_pseudo_labels_select_most_confident_rows(fraction, count):
    level, z, _ = draw_inputs(1, rows=20)
    chances = [eq25(row, level) for row in z.tolist()]
    surest = sorted(range(20), key=lambda row: -max(chances[row]))[:count]
    rows, classes = semi_supervised.choose_pseudo_labels(z, level, fraction)
    assert rows.tolist() == surest
    assert classes.tolist() == [chances[row].index(max(chances[row])) for row in surest]


@pytest.fixture
def batch(digit_model, digits):
    model = rcmodel.load(digit_model)
    for level in model.head:
        level.radii.data.fill_(0.3)
    labels = torch.tensor(model.hierarchy.indices(digits[1][:10]) + [WEAK] * 4 + [STRONG] * 4 + [OUTSIDE] * 3)
    return model, digits[0][:21] / 255, labels


def test_eq32_weighs_the_terms_and_averages_the_levels(batch):
    model, images, labels = batch
    z = model.head(model.encoder(images))
    weak, strong, outside = z[10:14].tolist(), z[14:18].tolist(), z[18:].tolist()
    expected = (
        compute_labeled_loss(model.head, z[:10], labels[:10], PAPER_LOSS).item()
        + 0.1 * mean(eq27(outside, level) for level in model.head)
        + 0.1 * mean(eq24(weak, strong, level) for level in model.head)
        + 0.01 * eq28(weak, strong)
    )
    objective = AdaptationObjective(model, PAPER_LOSS, UnlabeledWeights(pseudo=0))
    assert objective(images, labels).item() == pytest.approx(expected, rel=1e-4)


def test_pseudo_label_is_added_to_labeled_loss(batch):
    model, images, labels = batch
    z = model.head(model.encoder(images))
    chances = [eq25(row, model.head[0]) for row in z[10:14].tolist()]
    row = max(range(4), key=lambda row: max(chances[row]))
    guess = torch.tensor([chances[row].index(max(chances[row]))])
    expected = compute_labeled_loss(model.head, z[[*range(10), 14 + row]], torch.cat([labels[:10], guess]), PAPER_LOSS)
    objective = AdaptationObjective(model, PAPER_LOSS, UnlabeledWeights(0, 0, 0, pseudo=0.25))
    torch.testing.assert_close(objective(images, labels), expected)


def test_step_reduces_loss_and_attacks_only_first_rows(batch):
    model, images, labels = batch
    objective = AdaptationObjective(model, PAPER_LOSS, UnlabeledWeights())
    step, before, given = Step(objective, 1e-4, dtype=torch.float32), objective(images, labels).item(), []
    objective.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    for _ in range(5):
        step(images, labels, adversary=Adversary(0.01, rows=6))
    assert (given[0] != images).flatten(1).any(1).tolist() == [True] * 6 + [False] * 15
    assert objective(images, labels).item() < before


@pytest.mark.parametrize("invalid_weights", [{"inside": -1}, {"features": math.nan}, {"pseudo": 2}])
def test_invalid_weights_are_refused(invalid_weights):
    with pytest.raises(rcmodel.InputError):
        UnlabeledWeights(**invalid_weights)

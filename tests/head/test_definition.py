"""The definition against the paper's equations, transcribed loop by loop on Python floats."""

from math import exp, log, log2

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rckernels.head import LossWeights, definition


def dist(a, b):
    return sum((x - y) ** 2 for x, y in zip(a, b, strict=True))


def mu(row, prototype, radius):  # eq 5
    return 1 - dist(row, prototype) / (len(row) * radius)


def counts(samples, k, prototype, radius):  # eq 12-15
    tp = fp = fn = tn = 0
    for row, label in samples:
        fired, y = max(mu(row, prototype, radius), 0), label == k
        tp += fired * y
        fp += fired * (1 - y)
        fn += (1 - fired) * y
        tn += (1 - fired) * (1 - y)
    return tp, fp, fn, tn


def criterion(tp, fp, fn, tn):  # eq 7-11 and 16-19
    d1 = max(tp / (tp + fn + 1e-6) + 1e-6, 0.5)
    d2 = max(tn / (tn + fp + 1e-6) + 1e-6, 0.5)
    alpha = min(fn / (fn + tp + 1e-6) + 1e-6, 0.5)
    beta = min(fp / (fp + tn + 1e-6) + 1e-6, 0.5)
    shares = alpha / (alpha + d2), d1 / (d1 + beta), beta / (d1 + beta), d2 / (alpha + d2)
    return 1 + sum(fraction * log2(fraction) for fraction in shares) / 2


def terms(samples, prototypes, radii, scale, smoothing):
    """The five terms, in the order of LossWeights."""
    k, n = len(prototypes), len(prototypes[0])
    information = 1 - sum(criterion(*counts(samples, c, prototypes[c], radii[c])) for c in range(k)) / k  # eq 6
    contrastive = discreteness = cross_entropy = separation = 0
    for row, label in samples:
        others = sum(dist(row, prototypes[c]) for c in range(k) if c != label)
        contrastive += dist(row, prototypes[label]) / (others + 1) / len(samples)  # eq 20
        discreteness += sum(x * (1 - x) for x in row) / len(samples)  # eq 29
        odds = [exp(-scale * dist(row, prototype) / n) for prototype in prototypes]
        for c in range(k):
            cross_entropy -= ((1 - smoothing) * (c == label) + smoothing / k) * log(odds[c] / sum(odds)) / len(samples)
    if k > 1:
        mean_distance = sum(dist(a, b) for a in prototypes for b in prototypes) / (n * (k - 1) ** 2)  # eq 22
        separation = sum(radii) / k / (mean_distance + 1)  # eq 21 and 23
    return information, contrastive, separation, discreteness, cross_entropy


@given(st.integers(0, 12), st.integers(1, 6), st.integers(1, 5), st.integers(0, 1000))
def test_every_op_follows_the_equations(make_batch, rows, width, classes, seed):
    inputs = make_batch(rows, width, classes, seed=seed)
    z, prototypes, radii, target = (x.tolist() for x in inputs)
    samples = [(row, label) for row, label in zip(z, target, strict=True) if label != -100]
    table = [counts(samples, k, prototypes[k], radii[k]) for k in range(classes)]
    expected = terms(samples, prototypes, radii, 7.0, 0.1)

    def check(actual, values):
        assert actual.flatten().tolist() == pytest.approx(values, rel=1e-8, abs=1e-9)

    check(definition.squared_distance(*inputs[:2]), [dist(row, p) for row in z for p in prototypes])
    check(definition.membership(*inputs[:3]), [mu(row, prototypes[k], radii[k]) for row in z for k in range(classes)])
    check(definition.soft_confusion(*inputs).T, [count for column in table for count in column])
    check(definition.shannon_criterion(torch.tensor(table, dtype=torch.float64).T), [criterion(*c) for c in table])
    check(definition.information_loss(*inputs), [expected[0]])
    for weights, term in zip(torch.eye(5).tolist(), expected, strict=True):
        check(definition.prototype_loss(*inputs, LossWeights(*weights), 7.0, 0.1), [term])


def test_straight_through_gives_the_slope_at_the_clamped_rates():
    counts = torch.tensor([[2.0], [1.0], [8.0], [9.0]], dtype=torch.float64, requires_grad=True)  # D1 = 0.2, α = 0.8
    (clamped,) = torch.autograd.grad(definition.shannon_criterion(counts), counts)
    (passed,) = torch.autograd.grad(definition.shannon_criterion(counts, straight_through=True), counts)
    by_d1, by_alpha = 0.5 * 0.1 / 0.6**2 * log2(0.5 / 0.1), -0.5 * 0.9 / 1.4**2 * log2(0.9 / 0.5)
    assert clamped[0] == 0
    assert passed[0].item() == pytest.approx((by_d1 - by_alpha) * 8 / 10**2, rel=1e-4)


def test_distance_keeps_its_curvature_on_a_prototype():
    prototypes = torch.rand(32, 50, generator=torch.Generator().manual_seed(0))
    z = prototypes.clone().requires_grad_()
    (slope,) = torch.autograd.grad(definition.squared_distance(z, prototypes).trace(), z, create_graph=True)
    assert torch.equal(torch.autograd.grad(slope.sum(), z)[0], torch.full_like(z, 2))

"""Attacks with `repeats`, on a linear model whose logits have Gaussian noise."""

import pytest
import torch

from rcmodel.attacks import cma_es, pgd
from rcmodel.errors import InputError

EPSILON = 0.02


@pytest.fixture(autouse=True)
def seed_global_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def compute_mean_margin(model, images, labels):
    logits = model(images).detach()
    return (logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).amax(1)).mean()


def test_averaging_restores_query_attack_at_counted_cost(create_problem, wrap_model):
    model, images, labels = create_problem(32, 2, linear=True)
    call_sizes = []

    def add_noise(inner, batch):
        call_sizes.append(len(batch))
        return inner(batch) + 2 * torch.randn(len(batch), 2)

    margins, noisy_model = [], wrap_model(model, add_noise)
    for repeats in (1, 16):
        call_sizes.clear()
        result = cma_es(noisy_model, images, labels, EPSILON, queries=150 * repeats, repeats=repeats, seed=0)
        assert sum(call_sizes) == result.queries.sum()
        assert 140 * repeats < result.queries.min() <= result.queries.max() <= 150 * repeats
        margins.append(compute_mean_margin(model, result.images, labels))
    clean = compute_mean_margin(model, images, labels)
    assert clean - margins[1] > 1.5 * (clean - margins[0]) > 0


def test_pgd_does_not_stop_at_chance_error(create_problem, wrap_model, compute_min_margin):
    model, images, labels = create_problem(64, 2, linear=True)
    noisy_model = wrap_model(model, lambda inner, batch: inner(batch) + 50 * torch.randn(len(batch), 2))
    result = pgd(noisy_model, images, labels, EPSILON, repeats=2, seed=0)
    expected = compute_min_margin(model, images, labels, EPSILON).mean()
    assert compute_mean_margin(model, result.images, labels) == pytest.approx(float(expected), abs=1e-3)
    assert 0.3 < result.accuracy < 0.7  # one query is a coin toss; the worst of all 21 would be wrong


@pytest.mark.parametrize(
    ("options", "message"), [({"repeats": 0}, "repeats"), ({"repeats": 2, "restarts": 2}, "restarts")]
)
def test_invalid_repeats_are_refused(create_problem, options, message):
    with pytest.raises(InputError, match=message):
        pgd(*create_problem(), EPSILON, **options)

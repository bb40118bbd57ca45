"""The conformance suite for all attacks."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rcmodel.attacks import ATTACKS, Outcome


def assert_result_matches_model(model, result, labels):
    predictions = model(result.images).argmax(1)
    assert torch.equal(result.predictions, predictions)
    assert torch.equal(result.success, predictions != labels)
    assert result.accuracy == pytest.approx(float((predictions == labels).double().mean()))


@settings(max_examples=12)
@given(
    shape=st.tuples(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 9)),
    epsilons=st.lists(st.floats(0, 1), min_size=1, max_size=5),
    class_count=st.integers(2, 4),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    batch_size=st.integers(1, 30),
)
def test_result_is_within_epsilon_ball(attack, create_problem, shape, epsilons, class_count, dtype, batch_size):
    model, images, labels = create_problem(len(epsilons), class_count, shape)
    model, images = model.to(dtype), images.to(dtype)
    result = attack(model, images, labels, epsilons, batch_size=batch_size)
    assert (result.images.shape, result.images.dtype) == (images.shape, dtype)
    assert 0 <= result.images.min() <= result.images.max() <= 1
    change = (result.images.double() - images.double()).abs().flatten(1).amax(1)
    assert (change <= torch.tensor(epsilons, dtype=torch.float64) + 1e-15).all()


@pytest.mark.parametrize("is_large", [False, True])
def test_result_matches_model_predictions(attack, create_problem, device, is_large):
    model, images, labels = create_problem(130 if is_large else 32, is_large=is_large, device=device)
    result = attack(model, images, labels, 0.02, batch_size=100)
    assert 0 < result.success.sum() < len(images)
    assert result.images.device == images.device
    assert_result_matches_model(model, result, labels)


@pytest.mark.gpu
def test_images_stay_on_the_host_for_a_model_on_the_gpu(attack, create_problem):
    model, images, labels = create_problem(device="cuda")
    result = attack(model, images.cpu(), labels.cpu(), 0.05)
    assert result.images.is_cpu
    assert torch.equal(result.success, (model(result.images.cuda()).argmax(1) != labels).cpu())


@pytest.mark.parametrize(("levels", "expected_levels"), [(0, 0), (0.9, 0), (1, 1), (3, 3), (3.9, 3)])
def test_quantized_result_is_8_bit_and_within_epsilon(attack, create_problem, device, levels, expected_levels):
    model, images, labels = create_problem(device=device)
    result = attack(model, images, labels, levels / 255, quantize=True)
    saved = (result.images.cpu() * 255).round().to(torch.uint8)
    assert torch.equal(saved / 255, result.images.cpu())
    assert (saved - (images.cpu() * 255).round()).abs().max() == expected_levels
    assert_result_matches_model(model, result, labels)


def test_seed_is_reproducible_and_global_rng_is_unchanged(attack, create_problem):
    model, images, labels = create_problem()
    attack(model, images, labels, 0.01)  # imports may use the global RNG
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), np.random.get_state()[2], random.getstate()
    first, second = (attack(model, images, labels, 0.01, seed=7) for _ in range(2))
    attack(model, images, labels, 0.01, seed=None)
    assert torch.equal(first.images, second.images) and torch.equal(first.queries, second.queries)
    assert torch.equal(before[0], torch.get_rng_state()) and before[3] == random.getstate()
    assert (before[1] == np.random.get_state()[1]).all() and before[2] == np.random.get_state()[2]


@pytest.mark.parametrize("is_large", [False, True])
def test_model_and_images_are_unchanged(attack, create_problem, is_large):
    model, images, labels = create_problem(130 if is_large else 8, is_large=is_large)
    model.train()
    model[0].eval().bias.requires_grad_(False)
    model[-1].weight.grad = torch.ones_like(model[-1].weight)
    state, original = copy.deepcopy(model.state_dict()), images.clone()
    result = attack(model, images.requires_grad_(), labels, 0.02)
    assert [part.training for part in model.modules()] == [True, False, True, True, True, True, True]
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["5.weight"]
    assert [name for name, p in model.named_parameters() if not p.requires_grad] == ["0.bias"]
    assert (model[-1].weight.grad == 1).all()
    assert torch.equal(images, original) and images.grad is None and not result.images.requires_grad
    assert_result_matches_model(model.eval(), result, labels)


def test_training_mode_is_restored_after_error(attack, create_problem):
    model, images, labels = create_problem()
    with pytest.raises(RuntimeError):
        attack(model.train(), images[:, :2], labels)
    assert all(part.training for part in model.modules())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_result_is_the_same_with_gradients_disabled(attack, create_problem, mode):
    model, images, labels = create_problem()
    expected = attack(model, images, labels, 0.02)
    with mode():
        result = attack(model, images.clone(), labels.clone(), torch.full((16,), 0.02, dtype=torch.float64))
        assert not torch.is_grad_enabled()
    assert torch.equal(result.images, expected.images)


def test_single_image_with_two_classes_is_attacked(attack, create_problem):
    model, images, labels = create_problem(1, class_count=2)
    result = attack(model, images, int(labels), 1.0)
    assert result.success.tolist() == [True] and result.predictions == 1 - labels


def test_empty_batch_gives_empty_result(attack, create_problem):
    model, images, _ = create_problem()
    result = attack(model, images[:0], [])
    assert result.images.shape == (0, 3, 8, 8) and result.success.shape == result.queries.shape == (0,)


def test_misclassified_image_is_returned_unchanged(attack, create_problem):
    model, images, labels = create_problem()
    result = attack(model, images, (labels + 1) % 5)
    assert result.success.all() and (result.queries == 1).all() and torch.equal(result.images, images)


@pytest.mark.parametrize("is_large", [False, True])
def test_query_count_and_batch_size_match_model_calls(attack, create_problem, wrap_model, is_large):
    model, images, labels = create_problem(130 if is_large else 20, is_large=is_large)
    sizes = []
    counting_model = wrap_model(model, lambda inner, x: sizes.append(len(x)) or inner(x))
    batch_size = 50 if is_large else 7
    result = attack(counting_model, images, labels, 0.02, batch_size=batch_size)
    assert max(sizes) == batch_size
    copy_setup_query_count = 6 if is_large else 0
    assert 0 <= sum(sizes) - result.queries.sum() <= copy_setup_query_count


def test_success_on_fast_copy_is_verified_on_model(attack, create_problem, monkeypatch, wrap_model):
    model, images, labels = create_problem(130, is_large=True)
    # The copy has a constant bias, so it misclassifies before the model does.
    copies = []

    def create_biased_copy(module, *_):
        copies.append(wrap_model(module, lambda inner, x: inner(x) + torch.tensor([0.5, 0, 0, 0, 0])))
        return copies[0]

    monkeypatch.setattr("rcmodel.attacks.target_model.create_fast_copy", create_biased_copy)
    result = attack(model, images, labels, 0.02)
    assert copies
    assert_result_matches_model(model, result, labels)
    # The copy misclassifies some clean images, and their attack continues until the model does.
    assert result.success[copies[0](images).argmax(1) != labels].any()


def test_uncopyable_model_is_attacked_directly(attack, create_problem):
    model, images, labels = create_problem(130, is_large=True)
    expected = attack(model, images, labels, 0.02, fast=False)
    model.lock = threading.Lock()
    assert torch.equal(attack(model, images, labels, 0.02).images, expected.images)


def test_in_place_input_change_does_not_affect_result(attack, create_problem, wrap_model):
    model, images, labels = create_problem()
    in_place, out_of_place = wrap_model(model, lambda m, x: m(x.mul_(2))), wrap_model(model, lambda m, x: m(x * 2))
    assert torch.equal(attack(in_place, images, labels).images, attack(out_of_place, images, labels).images)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_logits_count_as_wrong(attack, create_problem, wrap_model, value):
    model, images, _ = create_problem()
    non_finite_model = wrap_model(model, lambda inner, x: inner(x) + torch.tensor([value, 0, 0, 0, 0]))
    result = attack(non_finite_model, images, [0] * 16)
    assert (result.outcomes == Outcome.SILENTLY_WRONG).all() and (result.predictions == -1).all()


@pytest.mark.parametrize("name", ATTACKS)
def test_registered_attacks_share_a_signature(create_problem, name):
    model, images, labels = create_problem(4)
    result = ATTACKS[name](model, images, labels)
    assert float((result.images - images).abs().max()) == pytest.approx(3 / 255, rel=1e-4)

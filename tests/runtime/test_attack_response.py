"""The alert, randomized inference, and the escalation to hardening."""

import pytest
import torch

from rcmodel import attacks
from rcmodel.runtime import Runtime
from rcmodel.runtime.detectors import attack_detection
from rcmodel.runtime.randomization import NOISE_DEVIATION, randomize_images

EPSILON = 0.06


@pytest.fixture(scope="module")
def attacked_digits(upscaled_data_and_model, known_classes):
    data, model = upscaled_data_and_model
    images, names = data.get_slice(1000, 1100, only=known_classes)
    labels = torch.tensor(model.hierarchy.indices(names))
    return attacks.pgd(model, images.expand(-1, 3, -1, -1) / 255, labels, EPSILON, steps=5, seed=0).images, names


@pytest.fixture
def alerted_runtime(create_runtime, upscaled_data_and_model, attacked_digits):
    runtime, (images, names) = create_runtime(upscaled_data_and_model[1], epsilon=EPSILON), attacked_digits
    assert not any(row.under_attack or "under_attack" in row.as_json() for row in runtime.predict(images[:50]))
    runtime.teach(images[:50], names[:50])
    assert "attack" in [event.kind for event in runtime.update()]
    return runtime


def test_answers_carry_attack_state_until_dismissed(alerted_runtime, upscaled_data_and_model, tmp_path):
    images = upscaled_data_and_model[0].images[:20]
    alerted_runtime.save(tmp_path / "state")
    for runtime in (alerted_runtime, Runtime.load(tmp_path / "state")):
        rows = runtime.predict(images)
        assert runtime.is_under_attack
        assert all(row.as_json()["under_attack"] and row.probability is None and row.nearest for row in rows)
        assert not torch.equal(runtime.score(images).logits, runtime.score(images).logits)
        runtime.dismiss_attack()
        assert not any(row.under_attack for row in runtime.predict(images))
        assert torch.equal(runtime.score(images).logits, runtime.score(images).logits)
        runtime.declare_attack()
        assert all(row.under_attack for row in runtime.predict(images))


def test_alert_ends_without_update_if_errors_stop(alerted_runtime, upscaled_data_and_model, known_classes, monkeypatch):
    monkeypatch.setattr(attack_detection, "ALERT_SAMPLE_COUNT", 200)
    alerted_runtime._controller.monitor.attacks.alert_end = 250
    states = []
    for start in range(1100, 1700, 100):
        alerted_runtime.teach(*upscaled_data_and_model[0].get_slice(start, start + 100, only=known_classes))
        alerted_runtime.update()
        states.append(alerted_runtime.is_under_attack)
    assert states[0] and not states[-1]
    assert alerted_runtime.model.adversarial is None and alerted_runtime._controller.scheduler.task is None


def test_persistent_errors_start_hardening(alerted_runtime, attacked_digits):
    alerted_runtime.teach(*(column[50:] for column in attacked_digits))
    assert "needs hardening" in alerted_runtime.update()[0].message
    assert alerted_runtime._controller.scheduler.task.cause == "attack"


def test_without_randomization_answers_are_marked_and_exact(create_runtime, upscaled_data_and_model, attacked_digits):
    runtime = create_runtime(upscaled_data_and_model[1], randomize=False, steps_per_round=1)
    expected = runtime.score(attacked_digits[0]).logits
    runtime.teach(*attacked_digits)
    runtime.update()
    assert runtime.is_under_attack and runtime._controller.scheduler.task.cause == "attack"
    assert torch.equal(runtime.score(attacked_digits[0]).logits, expected)
    assert runtime.create_attack_target() is runtime.model


def test_model_that_randomization_harms_is_only_marked(create_runtime, model, data):
    model.augmentation["flips"] = True  # mirrored digits are misclassified
    runtime = create_runtime(model)
    expected = runtime.score(data.images[:50]).logits
    runtime.declare_attack()
    assert runtime.is_under_attack and not runtime.is_randomized
    assert torch.equal(runtime.score(data.images[:50]).logits, expected)


@pytest.mark.parametrize("flips", [False, True])
def test_randomization_translates_and_flips_only_if_allowed(model, flips):
    model.augmentation["flips"], images = flips, torch.full((400, 3, 64, 64), 0.25)
    images[:, :, 20, 10] = 1
    with torch.random.fork_rng():
        torch.manual_seed(0)
        randomized = randomize_images(images, model)
    rows, columns = torch.unravel_index(randomized[:, 0].flatten(1).argmax(1), (64, 64))
    assert set(rows.tolist()) == set(range(18, 23))
    assert set(columns.tolist()) == {*range(8, 13), *(range(51, 56) if flips else ())}
    assert randomized[:, :, 40:].std() == pytest.approx(NOISE_DEVIATION, rel=0.02)

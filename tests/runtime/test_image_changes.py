"""Shifts and attacks."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import rcmodel
from rcmodel import attacks
from rcmodel.runtime.tasks import TrainingTask
from rcmodel.training import step

EPSILON, WEAK_EPSILON = 0.06, 0.015


def blur(images):
    return functional.avg_pool2d(images / 255, 3, 1, 1)


def darken(images):
    return images / 255 * 0.4


def add_noise(images, size=0.3):
    return (images / 255 + size * torch.randn(images.shape, generator=torch.Generator().manual_seed(0))).clamp(0, 1)


def run_attack(model, images, names, epsilon=EPSILON):
    labels = torch.tensor(model.hierarchy.indices(names))
    return attacks.pgd(model, images.expand(-1, 3, -1, -1) / 255, labels, epsilon, steps=5, seed=0)


def measure_robust_accuracy(model, data, known_classes):
    images, names = data.get_test(only=known_classes)
    results = model(run_attack(model, images, names).images).argmax(1)
    return (results == torch.tensor(model.hierarchy.indices(names))).float().mean().item()


@pytest.mark.parametrize(("transform", "sign"), [(blur, "blurrier"), (darken, "darker"), (add_noise, "less familiar")])
def test_shift_is_reported_once_without_labels(create_runtime, data, known_classes, transform, sign):
    runtime = create_runtime(fine_tune=False)
    images = data.get_stream(only=known_classes)[0]
    runtime.predict(images)
    assert runtime.update() == []
    runtime.predict(transform(images[:128]))
    (event,) = runtime.update()
    assert event.kind == "shift" and sign in event.details["signs"]
    runtime.predict(transform(images[128:]))
    assert not any(sign in event.details["signs"] for event in runtime.update())


@pytest.mark.parametrize("transform", [blur, add_noise])
def test_labeled_shift_is_learned_without_drift_or_attack_event(create_runtime, data, known_classes, transform):
    runtime = create_runtime(max_steps=96, batch_size=128)  # the default, since batches of 32 make batch norm noisy
    clean, before = (
        data.measure_accuracy(runtime, only=known_classes),
        data.measure_accuracy(runtime, only=known_classes, transform=transform),
    )
    images, names = data.get_stream(only=known_classes)
    runtime.predict(transform(images))
    runtime.teach(transform(images), names)
    assert {event.kind for event in runtime.settle()} <= {"shift", "updated", "dropped"}
    assert data.measure_accuracy(runtime, only=known_classes, transform=transform) > before + (clean - before) / 3
    assert data.measure_accuracy(runtime, only=known_classes) > clean - 0.03


@pytest.mark.parametrize("attack", [True, False])
def test_weak_attack_is_distinguished_from_uncertainty_sampling(
    create_runtime, upscaled_data_and_model, known_classes, attack
):
    data, model = upscaled_data_and_model
    runtime, (images, names) = create_runtime(model, fine_tune=False), data.get_slice(1000, 1797, only=known_classes)
    if attack:
        images = run_attack(model, images[:256], names[:256], WEAK_EPSILON).images
    runtime.predict(images)
    rows = range(128) if attack else [query.id for query in runtime.queries(64)]
    runtime.label(rows, [names[row] for row in rows])
    assert [event.kind for event in runtime.update()] == ["attack"] * attack


def test_errors_on_queried_images_raise_no_alarm(create_runtime, data, known_classes):
    images, names = data.get_slice(0, 1797, only=known_classes)
    images, names = torch.cat([images[:800], *[images[800:]] * 8]), names[:800] + names[800:] * 8
    images = add_noise(images, 0.2)
    model = rcmodel.train((images[:800], names[:800]), backbone="tiny", flips=False, epochs=6, device="cpu")
    querying, unselected = (
        create_runtime(model, fine_tune=False, unlabeled_images=8000),
        create_runtime(model, fine_tune=False),
    )
    querying.predict(images[800:], ids=range(800, len(names)))
    queried = [query.id for query in querying.queries(250)]
    querying.label(queried, [names[row] for row in queried])
    unselected.teach(images[queried], [names[row] for row in queried])
    alarms = [any("answers are wrong" in e.message for e in runtime.settle()) for runtime in (querying, unselected)]
    assert alarms == [False, True]


def test_attack_triggers_hardening(create_runtime, upscaled_data_and_model, known_classes):
    data, model = upscaled_data_and_model
    runtime = create_runtime(model, epsilon=EPSILON, max_steps=96)
    clean, initial_robust = (
        data.measure_accuracy(runtime, only=known_classes),
        measure_robust_accuracy(model, data, known_classes),
    )
    images, names = data.get_stream(only=known_classes)
    for first in range(0, 400, 100):
        batch_names = names[first : first + 100]
        batch = run_attack(runtime.model, images[first : first + 100], batch_names).images
        runtime.predict(batch)
        runtime.teach(batch[:20], batch_names[:20])
        runtime.update()
    runtime.settle()
    results = {event.kind for event in runtime.events}
    assert "attack" in results and "drift" not in results
    assert runtime.model.adversarial
    assert measure_robust_accuracy(runtime.model, data, known_classes) > initial_robust + (clean - initial_robust) / 2
    assert data.measure_accuracy(runtime, only=known_classes) > clean - 0.03


def test_hardened_model_stays_robust_while_learning_class(create_runtime, data, known_classes, monkeypatch):
    model = rcmodel.train(
        data.get_slice(0, 1000, only=known_classes),
        backbone="tiny",
        flips=False,
        epochs=4,
        adversarial=EPSILON,
        device="cpu",
    )
    runtime = create_runtime(model)
    runtime.teach(*data.get_stream())
    used, perturb = set(), step.perturb
    monkeypatch.setattr(step, "perturb", lambda *arguments: used.add(arguments[2]) or perturb(*arguments))
    runtime.settle()
    assert used == {EPSILON} and "nine" in runtime.classes
    assert runtime.model.adversarial == EPSILON
    assert (
        measure_robust_accuracy(runtime.model, data, known_classes)
        > measure_robust_accuracy(model, data, known_classes) - 0.05
    )


def test_hardening_with_numpy_settings_resumes_exactly(create_runtime, upscaled_data_and_model, tmp_path):
    runtime = create_runtime(upscaled_data_and_model[1], max_steps=np.int64(16), epsilon=np.float32(0.0625))
    runtime._controller.scheduler.add_task(TrainingTask("attack", 0, epsilon=EPSILON))
    runtime.update()
    runtime.save(tmp_path / "state")
    resumed = rcmodel.Runtime.load(tmp_path / "state", device="cpu")
    assert resumed.settings.max_steps == 16 and resumed.settings.epsilon == 0.0625
    for each in (runtime, resumed):
        each.settle()
    assert [event.message for event in resumed.events] == [event.message for event in runtime.events]
    torch.testing.assert_close(resumed.model.state_dict(), runtime.model.state_dict())
    assert runtime.model.adversarial

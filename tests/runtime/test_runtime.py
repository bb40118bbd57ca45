"""Validation, approval, threads, saving and memory."""

import copy
import gc
import json
import threading

import numpy as np
import pytest
import torch

import rcmodel
from rcmodel import InputError
from rcmodel.data import DecodedBatch, read_image
from rcmodel.io.tensor_file import compute_checksum
from rcmodel.model.encoder import DecisionMargins
from rcmodel.runtime import Runtime, RuntimeSettings
from rcmodel.runtime.controller import Controller
from rcmodel.runtime.policy import Policy

EXCHANGE = {"one": "two", "two": "one"}


def test_input_model_is_not_modified(create_runtime, model, data):
    before = compute_checksum(model.state_dict()), model.classes, model.replay.fingerprint
    runtime = create_runtime()
    runtime.teach(*data.get_stream(EXCHANGE))
    assert runtime.settle() and "nine" in runtime.classes
    assert (compute_checksum(model.state_dict()), model.classes, model.replay.fingerprint) == before
    json.dumps([event.as_json() for event in runtime.events], allow_nan=False)


def test_worse_candidate_is_dropped(create_runtime, data):
    runtime = create_runtime(learning_rate=1.0)
    runtime.teach(*data.get_stream())
    runtime.update()
    refitted = runtime.model
    assert {event.kind for event in runtime.settle()} == {"dropped"}
    assert runtime.model is refitted


def test_scored_images_are_not_buffered(create_runtime, data):
    runtime = create_runtime()
    runtime.score(255 - data.get_test()[0])
    assert runtime.update() == [] and runtime.queries(5) == []


def test_watch_only_waits_for_approval(create_runtime, data, known_classes, tmp_path):
    runtime = create_runtime(watch_only=True)
    stale_accuracy = data.measure_accuracy(runtime, EXCHANGE, known_classes)
    assert [event.kind for event in data.run_stream(runtime, EXCHANGE, known_classes)] == ["drift", "proposed"]
    assert data.measure_accuracy(runtime, EXCHANGE, known_classes) == stale_accuracy
    runtime.save(tmp_path / "state")
    runtime.reject()
    assert [event.kind for event in runtime.settle()] == ["dropped"]
    with pytest.raises(InputError, match="no update waits"):
        runtime.approve()
    resumed = Runtime.load(tmp_path / "state")
    resumed.approve()
    assert resumed.proposal is None and data.measure_accuracy(resumed, EXCHANGE, known_classes) > stale_accuracy + 0.15


def test_watch_only_proposes_fine_tuned_candidates(create_runtime, data, known_classes):
    runtime, (images, names) = create_runtime(watch_only=True), data.get_stream(only=known_classes)
    runtime.teach(torch.nn.functional.avg_pool2d(images / 255, 3, 1, 1), names)
    while runtime.settle() and runtime.proposal:
        assert runtime.settle() == []
        before = runtime.model
        runtime.approve()
        assert runtime.model is not before
    assert ("proposed", 3) in {(event.kind, event.rung) for event in runtime.events}


def test_updates_are_atomic_and_do_not_block_predictions(create_runtime, data, known_classes, monkeypatch):
    runtime, images = create_runtime(), data.get_test(only=known_classes)[0]
    old = [p.nearest for p in runtime.predict(images)]
    new = [EXCHANGE.get(name, name) for name in old]
    has_started, may_continue, validate = threading.Event(), threading.Event(), Policy.validate

    def validate_slowly(*arguments):
        verdict = validate(*arguments)
        has_started.set()
        assert may_continue.wait(60)
        return verdict

    monkeypatch.setattr(Policy, "validate", validate_slowly)
    with runtime.background(pause=0.01):
        runtime.teach(*data.get_stream(EXCHANGE, known_classes))
        assert has_started.wait(60)
        assert [p.nearest for p in runtime.predict(images)] == old
        may_continue.set()
        for _ in range(2000):
            if (now := [p.nearest for p in runtime.predict(images)]) != old:
                break
    assert now == new


def test_background_exception_is_reraised(create_runtime, monkeypatch):
    runtime = create_runtime()
    monkeypatch.setattr(Controller, "run_round", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError), runtime.background():
        pass
    assert "Updates have stopped" in runtime.events[-1].message


def test_resumed_runtime_matches_uninterrupted_one(create_runtime, data, tmp_path):
    runtime = create_runtime()
    runtime.predict(data.get_test()[0][:50], ids=[f"image {row}" for row in range(50)])
    runtime.teach(*data.get_stream())
    for _ in range(4):  # until fine-tuning is in progress
        runtime.update()
    runtime.save(tmp_path / "state")
    resumed = Runtime.load(tmp_path / "state")
    assert resumed.events == runtime.events and resumed.settings == runtime.settings
    assert [query.id for query in resumed.queries(5)] == [query.id for query in runtime.queries(5)]
    assert [event.message for event in resumed.settle()] == [event.message for event in runtime.settle()]
    students = [each.model.head.projection.weight for each in (resumed, runtime)]
    torch.testing.assert_close(*students)


def test_failed_save_keeps_previous_file(create_runtime, data, tmp_path, monkeypatch):
    runtime = create_runtime()
    runtime.save(tmp_path / "state")
    runtime.teach(*data.get_stream())
    runtime.update()

    def raise_interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("os.fsync", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        runtime.save(tmp_path / "state")
    assert "nine" not in Runtime.load(tmp_path / "state").classes


def count_tensor_bytes():
    gc.collect()
    storages = (results.untyped_storage() for results in gc.get_objects() if type(results) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("updating", [True, False])
def test_memory_is_bounded(create_runtime, data, known_classes, updating):
    runtime, (images, names) = (
        create_runtime(labeled_per_class=10, unlabeled_images=128),
        data.get_stream(only=known_classes),
    )
    generator, sizes = torch.Generator().manual_seed(0), []
    for iteration in range(18):
        batch = images ^ (torch.rand(images.shape, generator=generator) < 0.1)  # never the same image twice
        runtime.predict(batch)
        runtime.teach(batch, names)
        if updating:
            runtime.queries(128)
            runtime.update()
        if iteration in (5, 17):
            sizes.append(count_tensor_bytes())
    assert sizes[1] - sizes[0] < 3 * images.numel()  # less than one batch, after twelve


def test_queries_select_errors_and_accept_late_labels(create_runtime, data):
    runtime, (images, names) = create_runtime(unlabeled_images=600), data.get_stream()
    is_error = np.array([p.nearest for p in runtime.predict(images)]) != np.array(names)
    queried = [query.id for query in runtime.queries(40)]
    assert len(set(queried)) == 40 and is_error[queried].mean() > 3 * is_error.mean()
    for _ in range(3):
        runtime.predict(images[is_error == 0])
    assert runtime.label([*queried, "lost"], [*(names[row] for row in queried), "one"]) == ["lost"]
    assert not set(queried) & {query.id for query in runtime.queries(600)}
    runtime.update()
    assert "nine" in runtime.classes


def test_predictions_match_model_for_all_input_types(create_runtime, model, data, write_digits, tmp_path):
    runtime, directory = create_runtime(), write_digits(tmp_path, range(20))
    (directory / "broken.png").write_text("no image")
    results, expected = runtime.predict(directory), rcmodel.predict(model, directory)
    assert [(p.path, p.error) for p in results] == [(p.path, p.error) for p in expected]
    for answer in results[1:]:  # it serves in bfloat16, which may reverse a near tie
        logits = model(read_image(answer.path)[None] / 255)[0]
        assert logits[model.classes.index(answer.nearest)] > logits.max() - DecisionMargins().logit
    assert runtime.label([results[1].path], ["eight"]) == []
    large = data.images[:4].repeat_interleave(4, 2).repeat_interleave(4, 3)
    arrays = runtime.predict([image[0].numpy() for image in large], ids=np.arange(4))
    assert [p.nearest for p in arrays] == [p.nearest for p in runtime.predict(large / 255)]
    assert runtime.predict(large[:0]) == []


def test_training_works_under_inference_mode(model, data):
    with torch.inference_mode():
        runtime = Runtime(model, RuntimeSettings(batch_size=16, max_steps=8))
        runtime.predict(data.get_stream()[0].clone())
        runtime.teach(data.get_stream()[0].clone(), data.get_stream()[1])
        assert runtime.settle()[-1].rung == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runtime, images: runtime.teach(images, ["one"]), "2 images but 1 labels"),
        (lambda runtime, images: runtime.teach(images, [1, 2]), "class names"),
        (lambda runtime, images: runtime.teach(images, ["one", " "]), "empty"),
        (lambda runtime, images: runtime.teach(images, ["one", None]), "string or an integer"),
        (lambda runtime, images: runtime.predict(images, ids=[1]), "2 images but 1 ids"),
        (lambda runtime, images: runtime.predict(images.float()), r"\[0, 1\]"),
        (lambda runtime, images: runtime.queries(0), "count must be an integer >= 1"),
        (lambda runtime, images: Runtime(torch.nn.Linear(1, 1)), "rcmodel.load"),
        (lambda runtime, images: RuntimeSettings(label_noise=5), "label_noise must be in"),
        (lambda runtime, images: RuntimeSettings(policy="other"), "policy must be"),
        (lambda runtime, images: runtime.merge("ten", "one"), "no class 'ten'"),
        (lambda runtime, images: runtime.merge("one", "One"), "other than into"),
        (lambda runtime, images: runtime.undo(), "no update to undo"),
    ],
)
def test_invalid_arguments_raise_input_error(create_runtime, data, call, message):
    with pytest.raises(InputError, match=message):
        call(create_runtime(), data.images[:2])


@pytest.mark.gpu
@pytest.mark.parametrize("preset", [RuntimeSettings, RuntimeSettings.paper])
def test_all_recovery_levels_on_gpu(model, data, tmp_path, preset):
    check_recovery_levels(copy.deepcopy(model).cuda(), data, tmp_path, preset)


@pytest.mark.parametrize("preset", [RuntimeSettings, RuntimeSettings.paper])
def test_all_recovery_levels_on_cpu(model, data, tmp_path, preset):
    check_recovery_levels(model, data, tmp_path, preset)


def check_recovery_levels(model, data, tmp_path, preset):
    runtime = Runtime(model, preset(batch_size=32, max_steps=40))
    images, names = data.get_stream(EXCHANGE)
    runtime.predict(images.to(model.device))
    runtime.teach(images.to(model.device), names)
    for _ in range(3):
        runtime.update()
    runtime.save(tmp_path / "state")
    runtime = Runtime.load(tmp_path / "state", device=model.device)
    runtime.settle()
    runtime.serving.head.projection.weight.data[0, 0] *= -1
    assert data.measure_accuracy(runtime, EXCHANGE) > (0.6 if runtime.settings.policy == "paper" else 0.95)
    assert runtime.model.device == model.device


def test_withdrawn_labels_are_removed_from_proposal(create_runtime, data):
    runtime, nines = create_runtime(watch_only=True), data.get_stream(only={"nine"})[0].expand(-1, 3, -1, -1)
    runtime.teach(DecodedBatch(nines, [None] * len(nines), [None] * len(nines)), ["nine"] * len(nines))
    runtime.teach(*data.get_stream(EXCHANGE, set(EXCHANGE)))
    assert "new_class" in [event.kind for event in runtime.settle()] and not runtime.is_updating
    runtime.withdraw(nines)
    events = runtime.settle()
    assert [event.kind for event in events] == ["drift", "proposed"]
    assert {row["class"] for row in events[-1].details["recalls"] if row["after"] > row["before"]} == set(EXCHANGE)
    runtime.approve()
    assert [version for version, _ in runtime.kept_versions] == [0] and "nine" not in runtime.classes


def test_answer_matches_predict_and_reports_version(create_runtime, data):
    runtime, pixels = create_runtime(), data.images[:8].expand(-1, 3, -1, -1)
    runtime.merge("one", "uno")
    answers = runtime.answer(pixels, buffer=False)
    assert runtime.queries(5) == [] and answers.version == runtime.version == 1
    assert answers.predictions == runtime.predict(pixels) and len(runtime.explain(pixels)) == 8
    with pytest.raises(InputError, match="pixels must be uint8"):
        runtime.answer(pixels / 255)

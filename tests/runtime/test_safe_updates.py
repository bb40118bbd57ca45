"""Inputs that must not make an update harmful, and `undo`."""

import pytest
import torch

import rcmodel
from rckernels import flip_bits_
from rcmodel import InputError
from rcmodel.runtime import DamagedError, Runtime, RuntimeSettings, adapt
from rcmodel.runtime.tasks import Candidate

EXCHANGE = {"one": "two", "two": "one"}
NO_FINE_TUNING = RuntimeSettings(fine_tune=False)


def predict_names(model, images):
    return [prediction.nearest for prediction in rcmodel.predict(model, images)]


def assert_no_harm(old, new, images, names):
    """No class may lose more than 8 points of recall, nor the mean more than 1."""
    losses = []
    for name in old.classes:
        members = images[[label == name for label in names]]
        losses.append(
            (predict_names(old, members).count(name) - predict_names(new, members).count(name)) / len(members)
        )
    assert new.classes == old.classes and max(losses) <= 0.08 and sum(losses) / len(losses) <= 0.01


def add_noise(images, deviation, seed=0):
    noise = deviation * torch.randn(images.shape, generator=torch.Generator().manual_seed(seed))
    return (images + noise).clamp(0, 255).byte()


def list_labeled_images(images):
    return sorted((image.numpy().tobytes(), int(label)) for image, label in zip(*images, strict=True))


def add_haze(images):
    return images / 255 * 0.3 + 0.6


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("pairs", [[("eight", "one")], [("eight", "one"), ("one", "eight")]], ids=["one way", "both"])
def test_corrected_errors_do_no_harm(noisy_data_and_model, data, known_classes, pairs, is_streamed):
    """Errors in both directions, with their true labels, resemble an exchange of the two classes."""
    noisy, model = noisy_data_and_model
    corrections = []
    for label, predicted in pairs:
        pool = add_noise(data.get_slice(0, 1797, only={label})[0].repeat(8, 1, 1, 1), 70, seed=1)
        errors = [image for image, name in zip(pool, predict_names(model, pool), strict=True) if name == predicted]
        assert len(errors) >= 25
        corrections += [(image, label) for image in errors[:25]]
    if is_streamed:
        runtime = Runtime(model, NO_FINE_TUNING)
        runtime.teach(*zip(*corrections, strict=True))
        events, new = runtime.settle(), runtime.model
    else:
        result = adapt(model, corrections)
        events, new = result.events, result.model
    assert not any(event.kind == "drift" or "mergers" in event.details for event in events)
    assert_no_harm(model, new, *noisy.get_slice(1000, 1797, only=known_classes))


@pytest.mark.parametrize(("count", "label"), [(4, "six"), (30, "six"), (4, "cinq"), (6, "cinq")])
def test_misfiled_images_do_not_remove_class(model, data, known_classes, count, label):
    result = adapt(model, (data.get_stream(only={"five"})[0][:count], [label] * count), settings=NO_FINE_TUNING)
    assert_no_harm(model, result.model, *data.get_slice(1000, 1797, only=known_classes))


@pytest.mark.parametrize("is_reference_kept", [False, True])
def test_saved_model_excludes_bit_flip(create_runtime, model, tmp_path, is_reference_kept):
    runtime = create_runtime()
    reference = runtime.model
    flip_bits_(reference.head.projection.weight.detach(), torch.tensor([30]))
    rcmodel.save(reference if is_reference_kept else runtime.model, tmp_path / "model")
    torch.testing.assert_close(rcmodel.load(tmp_path / "model").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_saving_unrecoverable_model_is_refused(create_runtime, tmp_path):
    runtime = create_runtime()
    runtime.model.encoder.backbone[6].weight.data.fill_(torch.nan)
    with pytest.raises(DamagedError):
        rcmodel.save(runtime.model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_undisturbed_video_raises_no_alarm(create_runtime, data, known_classes):
    runtime, (scenes, names) = create_runtime(), data.get_stream(only=known_classes)
    names[3], names[11] = names[4], "blemish"  # a wrong label and an unknown label, each on one scene
    for index, (scene, name) in enumerate(zip(scenes[:40], names, strict=False)):
        frames = add_noise(scene.expand(45, -1, -1, -1), 4, seed=index)
        runtime.predict(frames)
        runtime.teach(frames, [name] * 45)
        assert runtime.update() == []
    is_validation = torch.tensor(
        [s.is_validation for s in runtime._controller.labeled.get_samples() if not s.is_replay]
    )
    assert set(is_validation.view(40, 45).sum(1).tolist()) == {0, 45}


def test_queries_on_video_cover_distinct_scenes(create_runtime, data):
    runtime = create_runtime()
    runtime.predict(add_noise(data.get_stream()[0][:30].repeat_interleave(45, 0), 4))
    assert len({query.id // 45 for query in runtime.queries(10)}) == 10


def test_shift_in_video_is_detected(create_runtime, data, known_classes):
    runtime, scenes = create_runtime(fine_tune=False), data.get_stream(only=known_classes)[0][:60]
    runtime.predict(add_noise(scenes.repeat_interleave(15, 0) // 3, 1))
    assert "darker" in runtime.update()[0].details["signs"]


@pytest.mark.parametrize("is_haze_first", [False, True])
def test_haze_and_new_class_are_both_learned(create_runtime, data, known_classes, is_haze_first):
    runtime, (images, names) = create_runtime(max_steps=96), data.get_stream()
    assert data.measure_accuracy(runtime, transform=add_haze) < 0.5
    for start in range(0, 500, 50):
        rows = [row for row in range(start, start + 50) if not is_haze_first or start >= 100 or names[row] != "nine"]
        batch = add_haze(images[rows]) if is_haze_first or start >= 150 else images[rows]
        runtime.predict(batch)
        runtime.teach(batch, [names[row] for row in rows])
        runtime.update()
    runtime.settle()
    assert set(runtime.classes) == known_classes | {"nine"}
    assert data.measure_accuracy(runtime, transform=add_haze) > 0.85
    assert data.measure_accuracy(runtime, only={"nine"}, transform=add_haze) > 0.7


def test_exchange_is_not_validated_on_relabeled_images(model, data, known_classes):
    images, names = data.get_stream(EXCHANGE, {"one", "two"})
    result = adapt(model, (images, names))
    pixels, labels = model.replay.diagnostic
    was_nearest = model(pixels / 255).argmax(1) == labels
    for row in result.recalls:
        if row["class"] in EXCHANGE:  # only new images remain, which the old model gets wrong
            assert 0 < row["images"] < names.count(row["class"]) / 2
            assert row["before"] < 0.1 < 0.9 < row["nearest"]
        else:
            expected = was_nearest[labels == model.classes.index(row["class"])]
            assert (row["images"], row["nearest"]) == (len(expected), int(expected.sum()) / len(expected))
    assert result.events[-1].details["images"] == sum(row["images"] for row in result.recalls)


def test_candidate_that_destroys_one_class_is_dropped(create_runtime, data):
    controller = create_runtime()._controller
    version = controller.versions.current
    broken = version.copy_model(share_encoder=True)
    broken.head[0].prototypes.data[broken.classes.index("six")] = 5
    verdict = controller.policy.validate(Candidate(broken, version.extractor, 2, "", label_edits={}), None)
    assert verdict.objection


@pytest.mark.parametrize("is_reloaded", [False, True])
@pytest.mark.parametrize("change", ["exchange", "new class", "merger"])
def test_undo_restores_version_and_labels(create_runtime, data, tmp_path, change, is_reloaded):
    runtime = create_runtime(max_steps=8)
    expected, replay = runtime.predict(data.get_test()[0]), runtime.model.replay
    evidence = data.get_stream(EXCHANGE, set(EXCHANGE)) if change == "exchange" else data.get_stream(only={"nine"})
    if change == "merger":
        runtime.merge("one", "two")
    else:
        runtime.teach(*evidence)
        runtime.settle()
    assert runtime.predict(data.get_test()[0]) != expected
    if is_reloaded:
        runtime.save(tmp_path / "state")
        runtime = Runtime.load(tmp_path / "state")
    version = runtime.version
    runtime.undo()
    assert runtime.version > version and runtime.events[-1].kind == "undone"
    assert runtime.predict(data.get_test()[0]) == expected
    assert list_labeled_images(runtime.model.replay.memory) == list_labeled_images(replay.memory)
    if change != "merger":
        runtime.teach(*evidence)
    assert [event.kind for event in runtime.settle(complete=True)][-1:] == ["undone"]


def test_new_evidence_triggers_undone_update_again(create_runtime, data):
    runtime = create_runtime()
    runtime.teach(*data.get_stream(EXCHANGE, set(EXCHANGE)))
    runtime.settle()
    runtime.undo()
    runtime.teach(*data.get_test(EXCHANGE, set(EXCHANGE)))
    assert [event.kind for event in runtime.settle()] == ["undone", "drift", "updated"]


def test_undo_depth_equals_kept_versions(create_runtime):
    runtime = create_runtime(kept_versions=2)
    for name in ("one", "two", "three"):
        runtime.merge(name, name.upper() + " renamed")
    runtime.undo()
    runtime.undo()
    assert {"ONE renamed", "two", "three"} <= set(runtime.classes)
    with pytest.raises(InputError, match="no update to undo"):
        runtime.undo()

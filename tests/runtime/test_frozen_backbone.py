"""Updates of a photograph model, here on a small untrained transformer."""

import copy

import pytest
import torch

import rcmodel
from rcmodel.inference import Predictor
from rcmodel.inference.model_inputs import convert_pixels
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.runtime import Runtime, adapt
from rcmodel.training.frozen.recentering import recenter_

CLASSES = {"zero", "one", "two", "seven"}
OPTIONS = {"backbone": "test_vit", "pretrained": False, "recipe": "frozen", "size": 32, "flips": False, "colour": False}


@pytest.fixture(scope="module")
def frozen_model(data):
    return rcmodel.train(data.get_slice(0, 400, only=CLASSES), device="cpu", **OPTIONS)


@pytest.fixture
def encoded_counts(monkeypatch):
    counts, forward = [], PatchEncoder.forward
    monkeypatch.setattr(PatchEncoder, "forward", lambda *args: counts.append(len(args[1])) or forward(*args))
    return counts


def measure_answered_recall(model, images, names):
    predictions = rcmodel.predict(model, images)
    return sum(prediction.label == name for prediction, name in zip(predictions, names, strict=True)) / len(names)


def test_new_class_is_learned_from_stored_features(frozen_model, data, encoded_counts, tmp_path):
    images, names = data.get_stream(only={"four"})
    rcmodel.save(adapt(frozen_model, (images[:30], names[:30])).model, tmp_path / "model")
    assert sum(encoded_counts) <= 30 + 8  # the fast copy is checked on a few synthetic images
    adapted = rcmodel.load(tmp_path / "model")
    torch.testing.assert_close(adapted.encoder.state_dict(), frozen_model.encoder.state_dict(), rtol=0, atol=0)
    assert measure_answered_recall(adapted, *data.get_test(only={"four"})) > 0.7
    old_test = data.get_slice(1000, 1797, only=CLASSES)
    assert measure_answered_recall(adapted, *old_test) > measure_answered_recall(frozen_model, *old_test) - 0.05
    expected = adapted.encoder(adapted.replay.diagnostic.pixels / 255)
    torch.testing.assert_close(adapted.get_replay_features()[1], expected, atol=0.1, rtol=0.1)
    assert rcmodel.predict(adapted, images[:1])[0].probability is not None


def test_head_is_refitted_as_labels_arrive_and_resumes(frozen_model, data, encoded_counts, tmp_path):
    runtime, (images, names) = Runtime(frozen_model), data.get_stream(only={"four"})
    runtime.teach(images[:20], names[:20])
    assert [event.kind for event in runtime.settle(complete=True)].count("updated") == 1
    runtime.save(tmp_path / "state")
    runtime = Runtime.load(tmp_path / "state")
    encoded_counts.clear()
    runtime.teach(images[20:], names[20:])
    assert [event.rung for event in runtime.settle()] == [2]
    runtime.undo()
    assert sum(encoded_counts) == len(images) - 20 and runtime.classes == frozen_model.classes


def test_exchange_preserves_probabilities(frozen_model, data):
    rule, images = {"zero": "seven", "seven": "zero"}, data.get_test(only=CLASSES)[0]
    before, after = (
        rcmodel.predict(m, images) for m in (frozen_model, adapt(frozen_model, data.get_stream(rule, CLASSES)).model)
    )
    assert [p.label for p in after] == [rule.get(p.label, p.label) for p in before]
    assert [p.probability for p in after] == pytest.approx([p.probability for p in before], abs=1e-4)


def test_model_of_one_class_learns_second_class(data):
    model = rcmodel.train(data.get_slice(0, 700, only={"zero"}), device="cpu", **OPTIONS)
    adapted = adapt(model, data.get_stream(only={"four"})).model
    assert measure_answered_recall(adapted, *data.get_test(only={"zero", "four"})) > 0.7


def test_printed_recall_of_new_class_holds_on_new_images(frozen_model, data):
    images, names = data.get_stream(only={"four"})
    result = adapt(frozen_model, (images[:12], names[:12]))
    row = next(row for row in result.recalls if row["class"] == "four")
    recall = measure_answered_recall(result.model, *data.get_slice(0, 1000, only={"four"}))
    assert row["images"] == 12 and row["interval"][0] <= recall <= row["interval"][1] and recall > 0.7
    assert f"'four' is answered for {row['after']:.0%}" in result.events[-1].message
    assert result.model.classes.index("four") not in result.model.replay.diagnostic.labels  # all were trained on


def test_rejected_images_do_not_count_as_recall(frozen_model, data):
    strict, (images, names) = copy.deepcopy(frozen_model), data.get_stream(only={"four"})
    strict.calibrator.threshold.fill_(100)  # as after a `max_error` bound that no image meets
    result = adapt(strict, (images[:12], names[:12]))
    assert measure_answered_recall(result.model, *data.get_test(only={"four"})) == 0
    rows = [row for row in result.recalls if row["images"]]
    assert rows[-1]["class"] == "four" and all(row["after"] == 0 and row["nearest"] > 0.5 for row in rows)
    assert result.events[-1].details["accuracy_after"] == 0


def test_queries_cluster_unknown_class_for_one_label(frozen_model, data, encoded_counts, tmp_path):
    known, unknown = data.get_slice(1000, 1797, only=CLASSES), data.get_stream(only={"four"})[0][:17]
    runtime = Runtime(frozen_model)
    runtime.predict(known[0])
    runtime.predict(unknown, [f"four {index}" for index in range(17)])
    runtime.save(tmp_path / "state")
    queries = (runtime := Runtime.load(tmp_path / "state")).queries(20)
    assert sum(isinstance(query.id, str) for query in queries) >= 5  # random queries would have one
    ids = max((query.similar_ids for query in queries), key=len)
    assert len(ids) > 1 and all(isinstance(id, str) for id in ids)
    encoded_counts.clear()
    assert runtime.label({*ids, *(f"four {index}" for index in range(10))}, "four") == []
    runtime.settle(complete=True)
    assert "four" in runtime.classes and not encoded_counts


@pytest.mark.parametrize(
    ("only", "is_shifted", "is_expected"), [(CLASSES, True, True), (CLASSES, False, False), ({"two"}, True, False)]
)
@torch.no_grad()
def test_recentering_restores_accuracy_of_mixed_stream_only(frozen_model, data, only, is_shifted, is_expected):
    model, (images, names) = copy.deepcopy(frozen_model), data.get_slice(1000, 1797, only=only)
    replay, replay_labels = model.get_replay_features()[0], model.replay.memory.labels
    clean, labels = (
        Predictor(model).compute_features([convert_pixels(images, model)]),
        torch.tensor(model.hierarchy.indices(names)),
    )
    mean, direction = replay.mean(0), torch.zeros(clean.shape[1])
    direction[-20:-1] = 0.1  # in the random projection, which the head ignores
    shifted = mean.lerp(clean, 0.4) + 0.4 * (replay[replay_labels == 0].mean(0) - mean) + direction

    def measure_accuracy(features):
        return float((model.head.classify(features).argmax(1) == labels).float().mean())

    clean_accuracy, shifted_accuracy = measure_accuracy(clean), measure_accuracy(shifted)
    assert recenter_(model, shifted if is_shifted else clean, replay, replay_labels) == is_expected
    assert measure_accuracy(clean) >= clean_accuracy - 0.01
    if is_expected:
        assert shifted_accuracy < 0.8 and measure_accuracy(shifted) > 0.9
    else:
        torch.testing.assert_close(model.state_dict(), frozen_model.state_dict(), rtol=0, atol=0)


def test_attack_is_marked_but_not_randomized(frozen_model):
    runtime = Runtime(frozen_model)
    runtime.declare_attack()
    assert runtime.is_under_attack and not runtime.is_randomized

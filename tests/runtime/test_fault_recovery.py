"""A damaged model is repaired exactly if possible, and otherwise never answers as if it were intact."""

import pytest
import torch

from rckernels import flip_bits_
from rcmodel.faults.tensors import named_tensors
from rcmodel.runtime import DamagedError, Runtime, RuntimeSettings

WEIGHT = "encoder.backbone.6.weight"


def corrupt_tensor(*modules, name=WEIGHT, value=torch.nan, rows=slice(None)):
    for module in modules:
        named_tensors(module)[name].detach()[rows] = value


def test_bit_flip_in_any_tensor_is_repaired_before_prediction(create_runtime, data):
    runtime, images = create_runtime(), data.get_test()[0][:8]
    baseline = runtime.score(images)
    for name, tensor in named_tensors(runtime.serving).items():
        flip_bits_(tensor.detach(), torch.tensor([max(8 * tensor.element_size() - 2, 0)]))
        assert all(map(torch.equal, runtime.score(images), baseline)), name
        assert runtime.events[-1].details == {"bits": 1, "tensors": [name.removeprefix("encoder.")]}


def test_corrupted_serving_copy_is_rebuilt_from_master(create_runtime, data):
    runtime, images = create_runtime(), data.get_test()[0]
    baseline = runtime.predict(images)
    corrupt_tensor(runtime.serving)
    assert runtime.predict(images) == baseline
    assert [(event.kind, event.rung) for event in runtime.update()] == [("fault", 1)]


@pytest.mark.parametrize("source", ["model file", "state"])
@pytest.mark.parametrize("name", [WEIGHT, "head.projection.weight"])
def test_corrupted_master_is_reloaded_from_file(model, model_path, data, tmp_path, source, name):
    runtime, images = Runtime(model, saved=model_path if source == "model file" else None), data.get_test()[0]
    if source == "state":
        runtime.save(tmp_path / "state")
    baseline = runtime.predict(images)
    corrupt_tensor(runtime.serving, runtime.model, name=name)
    assert runtime.predict(images) == baseline
    assert torch.equal(runtime.model.state_dict()[name], model.state_dict()[name])


def test_state_file_excludes_bit_flip_in_master(create_runtime, model, tmp_path):
    runtime = create_runtime()
    flip_bits_(named_tensors(runtime.model)[WEIGHT].detach(), torch.tensor([30]))
    runtime.save(tmp_path / "state")
    assert torch.equal(Runtime.load(tmp_path / "state").model.state_dict()[WEIGHT], model.state_dict()[WEIGHT])


def test_unrecoverable_model_refuses_until_fine_tuned(create_runtime, data, known_classes, tmp_path):
    runtime = create_runtime(max_steps=128)
    baseline = data.measure_accuracy(runtime, only=known_classes)
    corrupt_tensor(runtime.serving, runtime.model, rows=slice(0, 24))
    assert {(p.label, p.nearest, p.confidence) for p in runtime.predict(data.get_test()[0])} == {(None, None, 0)}
    assert runtime.health == "refusing"
    with pytest.raises(DamagedError):
        runtime.save(tmp_path / "state")
    events = runtime.settle()
    assert [(event.kind, event.rung) for event in events[-2:]] == [("degraded", 4), ("updated", 3)]
    assert events[-1].details["steps"] > 0
    assert runtime.health == "sound" and data.measure_accuracy(runtime, only=known_classes) > baseline - 0.03


def test_damaged_model_predicts_groups_that_pass_diagnostic(create_runtime, data, known_classes):
    runtime, images = create_runtime(fine_tune=False), data.get_test(only=known_classes)[0]
    corrupt_tensor(runtime.serving, runtime.model, name="head.levels.0.prototypes", value=0.5)
    runtime.settle()
    labels = [p.label for p in runtime.predict(images)]
    assert runtime.health == "coarse"
    assert {"round", "sharp", "high"} <= set(labels) <= {"round", "sharp", "low", "high", None}
    flip_bits_(named_tensors(runtime.serving)[WEIGHT].detach(), torch.tensor([3]))
    assert {p.label for p in runtime.predict(images)} == {None}


def test_partial_scans_eventually_cover_every_weight(create_runtime, data):
    runtime = create_runtime(scan_bytes=1 << 14)
    flip_bits_(named_tensors(runtime.serving)["encoder.backbone.9.weight"].detach(), torch.tensor([900_000]))
    calls = next(call for call in range(200) if runtime.predict(data.images[:1]) and runtime.events)
    assert calls > 0


@pytest.mark.parametrize("settings", [RuntimeSettings(parity=False), RuntimeSettings.paper()], ids=["default", "paper"])
def test_diagnostic_loss_triggers_fine_tuning_without_parity(model, data, known_classes, settings):
    runtime = Runtime(model, settings)
    assert runtime.update() == []
    corrupt_tensor(runtime.serving, value=0.0, rows=slice(0, 28))
    damaged = data.measure_accuracy(runtime, only=known_classes)
    assert "α" in runtime.update()[0].message
    assert (runtime.health == "sound") == (settings.policy == "paper")
    assert runtime.settle()[-1].kind == "updated"
    assert data.measure_accuracy(runtime, only=known_classes) > max(damaged, 0.93)

import json

import pytest
import torch

import rcmodel

onnxruntime = pytest.importorskip("onnxruntime")


def test_onnxruntime_outputs_match_predictions(cli, digit_model, digits, tmp_path, pytestconfig):
    outcome = cli("export", digit_model, "-o", tmp_path / "m.onnx", "--rejection", 0.3)
    assert outcome.status == 0 and "no guard against memory faults" in outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
    assert str(pytestconfig.rootpath).encode() not in (tmp_path / "m.onnx").read_bytes()
    model = rcmodel.load(digit_model)
    model.set_rejection(0.3)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == model.classes
    names = [*json.loads(metadata["labels"]), None]

    images = digits[0][1300:].expand(-1, 3, -1, -1) / 255
    logits, label, level, confidence = session.run(None, {"images": images.numpy()})
    answers = rcmodel.predict(model, images)
    assert [names[index] for index in label] == [answer.label for answer in answers]
    assert level.tolist() == [-1 if answer.level is None else answer.level for answer in answers]
    assert set(level.tolist()) == {-1, 0, 1, 2}
    assert confidence.tolist() == pytest.approx([answer.confidence for answer in answers], abs=1e-4)
    for other in (torch.rand(1, 3, 50, 29), torch.rand(3, 3, 5, 20)):
        logits = session.run(None, {"images": other.numpy()})[0]
        torch.testing.assert_close(torch.from_numpy(logits), model(other), atol=1e-3, rtol=0)
    assert session.run(["label"], {"images": (images[:1] * torch.nan).numpy()})[0].tolist() == [-1]


def test_export_refuses_to_overwrite_replay_file(cli, digit_model):
    outcome = cli("export", digit_model, "-o", digit_model.with_name("digits.replay.safetensors"))
    assert outcome.status == 1 and "is also an input" in outcome.err

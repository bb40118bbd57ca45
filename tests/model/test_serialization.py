import json
import lzma
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import rcmodel
from rcmodel.data import Replay
from rcmodel.io.tensor_file import write_tensors
from rcmodel.model import get_model_state, open_backbone


def test_save_and_load_round_trip(digit_model, digits, tmp_path):
    model = rcmodel.load(digit_model)
    model.set_rejection(0.2)
    rcmodel.save(model, tmp_path / "copy.safetensors")
    reloaded = rcmodel.load(tmp_path / "copy.safetensors")
    assert not reloaded.training and reloaded.hierarchy == model.hierarchy and reloaded.rejection == 0.2
    assert reloaded.replay.fingerprint == model.replay.fingerprint
    assert rcmodel.predict(reloaded, digits[0][:200]) == rcmodel.predict(model, digits[0][:200])


def test_images_are_only_in_the_replay_file(digit_model, digits, tmp_path):
    with safe_open(digit_model, "pt") as file:
        assert file.metadata()["format_version"] == "2"
        assert not any(file.get_tensor(name).dtype == torch.uint8 for name in file.keys())  # noqa: SIM118
    alone = rcmodel.load(shutil.copy(digit_model, tmp_path))
    assert alone.replay is None and rcmodel.predict(alone, digits[0][:1])[0].nearest == digits[1][0]


def test_mismatched_replay_file_is_ignored(digit_model, tmp_path):
    replay = rcmodel.load(digit_model).replay
    Replay(replay.diagnostic, replay.memory).save(Replay.get_path_for_model(tmp_path / digit_model.name))
    assert rcmodel.load(shutil.copy(digit_model, tmp_path)).replay is None


def test_corrupted_or_truncated_file_is_refused(digit_model, tmp_path):
    original = digit_model.read_bytes()
    header = int.from_bytes(original[:8], "little") + 8
    damaged = [original[:size] for size in (0, 5, header, len(original) - 1)]
    for offset in [*range(0, header - 8, 97), *range(header, len(original), len(original) // 20)]:
        damaged.append(original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :])
    for content in damaged:
        (tmp_path / "m").write_bytes(content)
        with pytest.raises(rcmodel.InputError):
            rcmodel.load(tmp_path / "m")


@pytest.mark.parametrize("name", ["os.system", "hf-hub:some/model", "torchvision:os", "resnet18.x:y"])
def test_unknown_architecture_name_is_refused(digit_model, tmp_path, name):
    tensors, config = get_model_state(rcmodel.load(digit_model))
    config["encoder"]["backbone"] = name
    write_tensors(tmp_path / "m", "model", tensors, config)
    with pytest.raises(rcmodel.InputError, match="there is no backbone"):
        rcmodel.load(tmp_path / "m")


def create_custom_module():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(2), nn.AdaptiveAvgPool1d(4), nn.Flatten())


@pytest.mark.parametrize(
    "backbone", ["test_resnet", "test_vit", "torchvision:shufflenet_v2_x0_5", create_custom_module]
)
def test_each_kind_of_backbone_trains_and_loads(digits, tmp_path, backbone):
    is_custom = callable(backbone)
    options = {"backbone": backbone() if is_custom else backbone, "pretrained": False, "size": 32, "device": "cpu"}
    model = rcmodel.train((digits[0][:50], digits[1][:50]), tmp_path / "m", epochs=1, **options)
    reloaded = rcmodel.load(tmp_path / "m", backbone=backbone() if is_custom else None)
    assert torch.equal(reloaded(digits[0][:4] / 255), model(digits[0][:4] / 255))
    if is_custom:
        with pytest.raises(rcmodel.InputError, match="backbone="):
            rcmodel.load(tmp_path / "m")


def test_download_error_names_offline_options(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", raise_connection_error)
    with pytest.raises(rcmodel.InputError, match=r"(?s)no route.*--weights.*--no-pretrained"):
        open_backbone("resnet18.tv_in1k")


def test_files_of_format_version_1_open():
    """Never write these files again: they stand for what users have stored. Their images are synthetic stripes."""
    directory = Path(__file__).parent / "format-1"
    model = rcmodel.load(directory / "stripes.safetensors")
    runtime = rcmodel.Runtime.load(directory / "runtime.safetensors")
    expected = json.loads((directory / "answers.json").read_text())
    for each in (model, runtime.model):
        answers = rcmodel.predict(each, torch.cat([model.replay.diagnostic.pixels, model.replay.memory.pixels[:24]]))
        assert [[a.label, a.level, a.nearest] for a in answers] == [row[:3] for row in expected]
        assert [a.confidence for a in answers] == pytest.approx([row[3] for row in expected], abs=1e-3)
        assert {answer.probability for answer in answers} == {None}
    assert runtime.label([9, 10], ["rising", "upright"]) == [10]

    bias = model.head.projection.bias[0].item()
    rcmodel.faults.Injection.load(directory / "injection.safetensors").replay(model)
    assert model.head.projection.bias[0].item() == -bias


@pytest.mark.parametrize("name", ["fine-tuned", "frozen"])
def test_files_of_format_version_2_open(name, tmp_path):
    """Never write these files again: they stand for what users have stored. Their images are synthetic stripes."""
    directory = Path(__file__).parent / "format-2"
    for path in directory.glob(f"{name}.*.xz"):
        (tmp_path / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    model = rcmodel.load(tmp_path / f"{name}.safetensors")
    expected = json.loads((directory / f"{name}.json").read_text())
    assert model.encoder.config.frozen == (name == "frozen") == (model.get_replay_features() is not None)
    assert (model.max_error, model.pixel_format.value_range) == (0.8, (0, 4095))
    assert model.expected.to_json() == expected["expected"] and model.history == [{"action": "example"}]
    predictions = rcmodel.predict(model, model.replay.memory.pixels[:12])
    assert [prediction.as_json() for prediction in predictions] == [
        pytest.approx(row, abs=2e-3) for row in expected["predictions"]
    ]


def test_stored_int8_margins_and_landmark_norms_load(tmp_path):
    """Never write `int8` again. It is `frozen` with these two optional entries."""
    models = {}
    for name in ("int8", "frozen"):
        path = Path(__file__).parent / "format-2" / f"{name}.safetensors.xz"
        (tmp_path / name).write_bytes(lzma.decompress(path.read_bytes()))
        models[name] = rcmodel.load(tmp_path / name)
    assert models["int8"].encoder.int8_margins._asdict() == {"logit": 0.125, "membership": 0.0625, "familiarity": 0.25}
    assert models["frozen"].encoder.int8_margins is None
    torch.testing.assert_close(models["int8"].state_dict(), models["frozen"].state_dict())


def test_newer_layout_version_is_refused(digit_model, tmp_path):
    tensors, config = get_model_state(rcmodel.load(digit_model))
    write_tensors(tmp_path / "m", "model", tensors, config | {"layout_version": 3})
    with pytest.raises(rcmodel.InputError, match="upgrade rckernels"):
        rcmodel.load(tmp_path / "m")


@pytest.mark.parametrize("error", [OSError(27, "File too large"), KeyboardInterrupt()])
def test_failed_save_keeps_previous_model_and_replay_file(digit_model, tmp_path, monkeypatch, error):
    model = rcmodel.load(digit_model)
    rcmodel.save(model, tmp_path / "m")
    previous_files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    model.replay = Replay(model.replay.diagnostic, model.replay.memory)

    def raise_error(*arguments):
        raise error

    monkeypatch.setattr("rcmodel.model.serialization.write_tensors", raise_error)  # after the replay file is written
    with pytest.raises(type(error)):
        rcmodel.save(model, tmp_path / "m")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == previous_files

"""Stored runtimes. Never rewrite the files in format-N/: they represent users' files. Their images are synthetic."""

import json
from pathlib import Path

import pytest
from torch import nn

import rcmodel
from rcmodel.io.state_file import write_nested_state
from rcmodel.runtime import Runtime
from rcmodel.runtime.serialization import read_state

DIRECTORY = Path(__file__).parent
EXPECTED = json.loads((DIRECTORY / "format-1" / "expected.json").read_text())


def create_backbone():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 12, 3), nn.BatchNorm2d(12), nn.ReLU()
    return nn.Sequential(*layers)


def predict_replay(runtime):
    model = rcmodel.load(DIRECTORY / "format-1" / "model.safetensors", backbone=create_backbone())
    return [prediction.nearest for prediction in rcmodel.predict(runtime.model, model.replay.diagnostic.pixels)]


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_runtime_resumes_its_update(name, is_saved_again, tmp_path):
    expected, runtime = EXPECTED[name], Runtime.load(DIRECTORY / "format-1" / f"{name}.safetensors", create_backbone())
    if is_saved_again:
        runtime.save(tmp_path / "state")
        runtime = Runtime.load(tmp_path / "state", create_backbone())
    assert [[event.kind, event.rung, event.message] for event in runtime.events] == expected["events"]
    assert (runtime.classes, runtime.proposal) == (expected["classes"], expected["proposal"])
    assert predict_replay(runtime) == expected["nearest"]
    assert {query.id for query in runtime.queries(100)} >= set(expected["queries"])
    assert runtime.settings.policy == ("paper" if name == "paper_policy" else "default")
    if runtime.proposal:
        runtime.approve()
    else:
        runtime.update()
        action = runtime._controller.scheduler.select_action()
        assert action.task.step_count == expected["tune_steps"]
        assert action.student.head.projection.bias.tolist() == pytest.approx(expected["student_bias"], abs=1e-3)
    assert predict_replay(runtime) == expected["final_nearest"]


def test_format_1_fine_tuning_without_teacher_resumes(tmp_path):
    state = read_state(DIRECTORY / "format-1" / "fine_tuning.safetensors")
    state["action"]["teacher"] = None
    write_nested_state(tmp_path / "state", "runtime", state)
    assert {event.rung for event in Runtime.load(tmp_path / "state", create_backbone()).settle()} == {3}


def test_format_2_runtime_resumes_training_and_keeps_history():
    """The file is format-1/fine_tuning after renaming 'level' to 'flat', with fine-tuning in progress again."""
    expected = EXPECTED["fine_tuning"]
    runtime = Runtime.load(DIRECTORY / "format-2" / "renamed_and_fine_tuning.safetensors", create_backbone())
    assert predict_replay(runtime) == ["flat" if name == "level" else name for name in expected["nearest"]]
    runtime.update()
    assert runtime._controller.scheduler.task.step_count == 6
    runtime.undo()
    assert (runtime.classes, predict_replay(runtime)) == (expected["classes"], expected["nearest"])

from types import SimpleNamespace

import pytest
import torch

from rcmodel.training import checkpoint
from rcmodel.training.checkpoint import Checkpoint


@pytest.fixture
def step(monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_SAVE_INTERVAL", 0)
    return SimpleNamespace(objective=torch.nn.Linear(2, 2), get_moments=dict, load_moments=dict)


def test_run_with_other_settings_keeps_the_first_checkpoint_and_both_resume(tmp_path, step):
    path = tmp_path / "model.checkpoint"
    Checkpoint(path, "aa").save_if_due(step, 7)
    second_run = Checkpoint(path, "bb")
    assert second_run.restore(step) == 0
    second_run.save_if_due(step, 3)
    assert [Checkpoint(path, fingerprint).restore(step) for fingerprint in ("aa", "bb")] == [7, 3]
    second_run.path.unlink()
    assert list(tmp_path.iterdir()) == [path]


def test_unreadable_file_is_not_overwritten(tmp_path, step):
    path = tmp_path / "model.checkpoint"
    path.write_text("another program's file")
    Checkpoint(path, "aa").save_if_due(step, 1)
    assert path.read_text() == "another program's file" and Checkpoint(path, "aa").restore(step) == 1

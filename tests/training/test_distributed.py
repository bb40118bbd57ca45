"""Two real processes on loopback. Run as a script, this file is what each of them does."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import distributed

import rcmodel
from rcmodel.distributed import process_group
from rcmodel.training import LossSettings, PrototypeObjective, Step

TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"


def compute_loss_and_gradients(path, rank=0, world=1):
    """Of one step on this process's part of a batch, with batch norm frozen."""
    model = rcmodel.load(path)
    pixels, labels = (column[:101][rank::world] for column in model.replay.diagnostic)
    objective = PrototypeObjective(model, LossSettings(), distributed.group.WORLD if world > 1 else None)
    step = Step(objective, 1e-3, dtype=torch.float32, parallel=True)
    gradients = []
    step.optimizer.register_step_pre_hook(lambda *_: gradients.extend(p.grad.clone() for p in model.parameters()))
    return step(pixels / 255, labels), gradients


def test_loss_and_gradients_match_single_process(python, digit_model, tmp_path):
    python(*TORCHRUN, __file__, digit_model, tmp_path, timeout=200)
    expected = compute_loss_and_gradients(digit_model)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
def test_killed_run_resumes(write_digits, digits, tmp_path, pytestconfig):
    data, model = write_digits(tmp_path / "data", range(600)), tmp_path / "m"
    flags = "--backbone", "tiny", "--no-flips", "--epochs", "25", "--device", "cpu"
    command = [sys.executable, *TORCHRUN, "-m", "rcmodel", "train", data, "-o", model, *flags]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stderr=subprocess.DEVNULL) as first:
        while not (tmp_path / "m.checkpoint").exists() and first.poll() is None:
            time.sleep(0.01)
        for worker in Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split():
            os.kill(int(worker), signal.SIGKILL)
    assert not model.exists()
    second = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=300)
    assert second.returncode == 0 and second.stderr.count("Resuming after step") == 1, second.stderr
    assert rcmodel.evaluate(rcmodel.load(model), (digits[0][600:900], digits[1][600:900])).accuracy > 0.9


if __name__ == "__main__":
    with process_group("cpu") as process:
        torch.save(
            compute_loss_and_gradients(sys.argv[1], process.rank, process.world), f"{sys.argv[2]}/{process.rank}.pt"
        )

import importlib
import json
import sys
import time

import pytest

import rcmodel


@pytest.fixture
def run_study(pytestconfig, monkeypatch, capsys, write_digits, tmp_path):
    from rcmodel.progress import log

    monkeypatch.syspath_prepend(pytestconfig.rootpath / "bench" / "studies")
    monkeypatch.setattr(log, "setLevel", lambda _: None)
    data = write_digits(tmp_path / "data" / "train", range(300)).parent
    write_digits(data / "test", range(300, 400))
    (data / "hierarchy.yaml").write_text("low: [zero, one, two, three, four]\nhigh: [five, six, seven, eight, nine]")

    def run(*flags, script="paper"):
        arguments = data, tmp_path / "work", *flags
        if script == "paper":
            arguments += "--backbone", "tiny", "--scale", "toy", "--features", 64
        else:
            arguments = tmp_path / "model.safetensors", *arguments
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        importlib.import_module(script).main()
        return capsys.readouterr()

    return run


def test_failed_job_stops_no_other_and_is_retried(run_study, monkeypatch, tmp_path):
    paper, flags = importlib.import_module("paper"), ("--device", "cpu", "--rows", "faults-0.6", "again")
    run_trial = paper.run_trial
    monkeypatch.setattr(
        paper, "run_trial", lambda row, *arguments: run_trial(row, *arguments) if row.disturbances else 1 / 0
    )
    out = run_study(*flags).out
    assert "3 of 5 trials are done, and 2 jobs failed" in out
    (row,) = (line for line in out.splitlines() if line.startswith("| faults-0.6 | classes | 64 | 0.674 / 0.652 |"))
    assert row.count("(1)") == 3

    monkeypatch.setattr(paper, "run_trial", run_trial)
    monkeypatch.setattr(importlib.import_module("paper_jobs"), "RUN_START_TIME", time.time())
    out, err = run_study(*flags)
    assert "5 of 5 trials are done, and 0 jobs failed" in out and row in out and err.count(" took ") == 2
    assert (tmp_path / "work" / "figure4.png").exists()


def test_stream_too_short_for_detection_leaves_the_model_unchanged(run_study, tmp_path):
    rcmodel.train(tmp_path / "data" / "train", tmp_path / "model.safetensors", backbone="tiny", epochs=4, flips=False)
    flags = "--device", "cpu", "--first", 0, "--levels", 40, "--seeds", 1, "--repeats", 1, "--attacked", 50
    lines = run_study(*flags, "--iterations", 1, "--labels", 4, "--unlabeled", 4, script="attacked_stream").out
    rows = {row["measurement"]: row for row in map(json.loads, lines.splitlines())}
    assert rows["undefended"]["accuracy"] < rows["undefended"]["accuracy without attack"] - 0.2
    assert not rows["stream"]["detected"] and rows["clean"]["after"] == rows["clean"]["before"]
    assert rows["repeats 1"]["accuracy"] == pytest.approx(rows["undefended"]["accuracy"], abs=0.03)


@pytest.mark.gpu
def test_every_row_runs_on_a_gpu(run_study):
    assert "and 0 jobs failed" in run_study("--device", "cuda").out

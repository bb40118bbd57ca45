import copy
import hashlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import rcmodel
from rcmodel import InputError
from rcmodel.assessment import Sizes, stress
from rcmodel.assessment.report.formatting import create_verdict
from rcmodel.assessment.runner import output_files, stress_runner, trial_plan
from rcmodel.assessment.runner.job_cache import JobCache
from rcmodel.assessment.scenarios.registry import get_default_scenarios
from rcmodel.assessment.sizes import get_short_sizes
from rcmodel.io.tensor_file import compute_checksum


@pytest.fixture
def run_scenarios(unseen_digits, small_sizes, skip_except):
    def run(model, scenarios, output=None, data=unseen_digits, sizes=small_sizes, **options):
        return stress(model, data, output, scenarios=scenarios, sizes=sizes, skip=skip_except("scenarios"), **options)

    return run


@pytest.fixture
def run_command(cli, digit_model, digit_directory, use_small_sizes, skip_except, tmp_path):
    def run(*options, parts=("scenarios",)):
        skip = ",".join(skip_except(*parts))
        return cli("stress", digit_model, digit_directory, "-o", tmp_path / "out", "--skip", skip, *options)

    return run


def test_headline_figures_use_every_test_image(run_command, digit_model, digit_directory, tmp_path):
    outcome = run_command(parts=())
    results = json.loads((tmp_path / "out" / "results.json").read_text())
    expected = rcmodel.evaluate(rcmodel.load(digit_model), digit_directory)
    assert (results["image_count"], results["accuracy"]) == (174, expected.accuracy)
    assert results["baseline"]["silent_error"]["value"] == expected.accepted_wrong
    assert results["accuracy_interval"][0] < results["accuracy"] - 0.01 < results["accuracy_interval"][1]
    assert outcome.status == 0 and outcome.out.startswith(f"Accuracy is {expected.accuracy:.1%} on 174 test images")


def test_provenance_identifies_the_model_the_files_and_the_command(run_command, digit_model, digit_directory, tmp_path):
    results = json.loads(run_command("--json", parts=()).out)
    assert results == json.loads((tmp_path / "out" / "results.json").read_text())
    digests = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in digit_directory.glob("*/*.png")}
    assert {image["path"]: image["sha256"] for image in results["baseline"]["images"]} == digests
    lines = sorted(f"{digest} {Path(path).parent.name}\n" for path, digest in digests.items())
    setup, page = results["setup"], (tmp_path / "out" / "report.html").read_text("utf-8")
    assert setup["data_sha256"] == hashlib.sha256("".join(lines).encode()).hexdigest()
    assert setup["model_sha256"] == hashlib.sha256(digit_model.read_bytes()).hexdigest()
    assert shlex.split(setup["command"]) == sys.argv
    assert all(text in page for text in (setup["command"], setup["model_sha256"], setup["date"], *digests.values()))


def test_near_duplicates_widen_the_interval(linear_model, unseen_digits, skip_except):
    pixels, names = unseen_digits[0][:100], unseen_digits[1][:100]
    exposures = torch.cat([(pixels * gain).byte() for gain in (1, 0.9, 0.8, 0.7)]), names * 4
    single, repeated = (stress(linear_model, data, skip=skip_except()) for data in ((pixels, names), exposures))
    assert repeated.image_count == 400 and repeated.baseline.accuracy.group_count <= 100
    assert np.ptp(repeated.accuracy_interval) > 0.9 * np.ptp(single.accuracy_interval)


@pytest.mark.parametrize(
    ("option", "threshold", "expected"),
    [
        ("--min-accuracy", 0.8, "pass"),
        ("--min-accuracy", 0.97, "inconclusive"),
        ("--max-silent-error", 0.2, "pass"),
        ("--max-silent-error", 0.01, "inconclusive"),
    ],
)
def test_exit_status_is_3_unless_a_limit_is_shown_to_hold(option, threshold, expected, run_command, tmp_path):
    outcome = run_command(option, threshold, "--json", parts=())
    assert [limit["status"] for limit in json.loads(outcome.out)["limits"]] == [expected]
    assert outcome.status == (0 if expected == "pass" else 3)
    suite = ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("errors")) == ("2", "0") and int(suite.get("failures")) == bool(
        outcome.status
    )
    assert [failure.get("type") for failure in suite.iter("failure")] == [expected] * bool(outcome.status)


def test_command_gates_on_resilience(run_command, digit_model, tmp_path):
    model_bytes = digit_model.read_bytes()
    passed = run_command("--min-resilience", 0.99, "--scenario", "faults-0.6")
    assert passed.status == 0 and "the same, unguarded" in passed.out and "control period of 3" in passed.err
    failed = run_command("--min-resilience", 0.99, "--scenario", "exchange", "--recovery", "none")
    assert failed.status == 3 and "R at least 0.99 in exchange: fail" in failed.err
    assert digit_model.read_bytes() == model_bytes and not (tmp_path / "out" / "unfinished").exists()
    assert "such as 0.9" in run_command("--min-resilience", 95).err


def test_inaccurate_model_is_not_praised_for_resilience(linear_model, run_scenarios):
    model = copy.deepcopy(linear_model)
    model[1].bias.data[3:] = -100
    results = run_scenarios(
        model, ["faults-0.5"], recovery="guard", min_resilience=0.9, min_accuracy=0.9, max_silent_error=0.05
    )
    verdict = create_verdict(results)
    assert [limit.status for limit in results.limits] == ["fail", "fail", "pass"] and verdict.status == "fail"
    assert results.accuracy < 0.35 and verdict.sentences[0].startswith(f"Accuracy is {results.accuracy:.1%} on 497")
    assert f"{1 - results.accuracy:.1%} of them get a wrong class" in verdict.sentences[0]


def test_verdict_reports_a_drop_even_if_every_scenario_passes(linear_model, run_scenarios):
    def erase_three_images(images):
        return torch.cat([0 * images[:3], images[3:]])

    results = run_scenarios(linear_model, [erase_three_images])
    depth = results.scenarios[0].levels[0].depth.value
    assert results.scenarios[0].status == "pass" and depth > 0
    assert f"The largest drop was {100 * depth:.1f} (" in create_verdict(results).sentences[-1]


def test_short_run_is_inconclusive_only_for_a_model_that_can_learn(linear_model, run_scenarios, small_sizes):
    def get_statuses(recovery, control):
        sizes = replace(small_sizes, control=control, calm=1)
        options = {"recovery": recovery, "learning_rate": 1e-9, "min_resilience": 0.95, "sizes": sizes}
        results = run_scenarios(linear_model, [torch.zeros_like], **options)
        return {results.scenarios[0].status, results.limits[0].status}

    assert get_statuses("fine-tune", 3) == {"inconclusive"}
    assert get_statuses("none", 3) == get_statuses("fine-tune", 200) == {"fail"}


def test_bit_faults_are_shown_with_and_without_the_guard(prototype_system, run_scenarios):
    guarded, unguarded = (
        run_scenarios(prototype_system.model, ["faults-0.6"], recovery=recovery, seeds=5).scenarios[0]
        for recovery in ("guard", "none")
    )
    assert (guarded.guarded, guarded.unguarded) == (unguarded.guarded, unguarded.unguarded)
    assert guarded.resilience == guarded.guarded.resilience.value == 1 and guarded.status == "pass"
    assert unguarded.resilience == guarded.unguarded.resilience.value < 0.9 and unguarded.status == "fail"


def test_failure_files_give_the_reports_forecast(full_report, cli):
    directory, results = full_report
    counts, times = (pd.read_csv(directory / f"failure_{kind}.csv") for kind in ("counts", "times"))
    assert counts["FC"].tolist() == pd.cut(times["FT"], [0, *counts["T"]]).value_counts(sort=False).tolist()
    # A plain module accepts every answer.
    accuracy = results.failure_record.accuracy
    assert (counts["FC"] / counts["T"][0]).tolist() == pytest.approx([1 - value for value in accuracy])
    assert counts["Epsilon"][:3].tolist() == [0, 0, 0] and counts["FC"][3:].mean() > counts["FC"][:3].mean()
    assert counts["PreviousAccuracy"][1:].tolist() == pytest.approx(accuracy[:-1])
    attacked = pd.read_csv(path := directory / "failure_counts_attacked.csv")
    assert attacked.to_numpy().tolist() == (counts[["T", "FC"]][3:] - [counts["T"][2], 0]).to_numpy().tolist()
    assert json.loads(cli("reliability", path, "--json").out)["best"]["forecast"] == results.forecasts.forecast
    assert cli("reliability", directory / "failure_counts.csv", "--model", "goel-okumoto").status == 0
    regressions = json.loads(cli("resilience", directory / "performance.csv", "--stepwise", "--json").out)["fits"]
    assert [row["aic"] for row in regressions] == pytest.approx([row["aic"] for row in results.forecasts.regressions])
    assert cli("reliability", directory / "failure_times.csv", "--model", "goel-okumoto").status == 0


@pytest.mark.parametrize(
    "name", ["failure_counts.csv", "failure_times.csv", "performance.csv", "results.json", "report.html", "junit.xml"]
)
@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_users_files_are_never_overwritten(name, has_earlier_run, full_report, linear_model, unseen_digits, tmp_path):
    if has_earlier_run:
        shutil.copytree(full_report[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("T,FC\n1,5\n")
    with pytest.raises(InputError, match=f"{name} was not written by rcmodel stress"):
        stress(linear_model, unseen_digits, tmp_path)
    assert (tmp_path / name).read_text() == "T,FC\n1,5\n"


@pytest.mark.parametrize("is_released", [False, True])
def test_rerun_replaces_only_the_earlier_runs_files(is_released, full_report, linear_model, run_scenarios, tmp_path):
    source = Path(__file__).parent / "results-1" if is_released else full_report[0]
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    output_files.check_output_directory(tmp_path, writes_tables=True)
    with (tmp_path / "performance.csv").open("a") as file:
        file.write("900,0.5,0,0,0,0\n")
    run_scenarios(linear_model, ["haze"], tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["junit.xml", "performance.csv", "report.html", "results.json"]


def test_numpy_sizes_are_written(linear_model, run_scenarios, small_sizes, tmp_path):
    sizes = replace(small_sizes, batch=np.int64(20), control=np.int32(2), epsilon=np.float32(0.125))
    run_scenarios(linear_model, ["exchange"], tmp_path, sizes=sizes)
    assert '"control": 2' in (tmp_path / "results.json").read_text()


def test_interrupted_run_writes_a_partial_report_and_resumes(run_command, tmp_path, monkeypatch):
    options = "--scenario", "exchange", "--scenario", "haze", "--recovery", "none", "--seeds", 2, "--json"
    options += "--min-resilience", 0.01
    expected, calls, run_trial = run_command(*options).out, [], trial_plan.run_trial

    def terminate_at_fourth_trial(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            signal.raise_signal(signal.SIGTERM)
        return run_trial(*arguments)

    monkeypatch.setattr(trial_plan, "run_trial", terminate_at_fourth_trial)
    assert run_command(*options).status not in (0, 3)
    partial = json.loads((tmp_path / "out" / "results.json").read_text())
    assert partial["unfinished_jobs"] == ["haze.1"] and partial["scenarios"] == json.loads(expected)["scenarios"][:1]
    assert [limit["status"] for limit in partial["limits"]] == ["pass", "inconclusive"]
    assert "PARTIAL REPORT" in (tmp_path / "out" / "report.html").read_text("utf-8")
    assert ElementTree.parse(tmp_path / "out" / "junit.xml").find("testsuite").get("errors") == "1"
    assert run_command(*options).out == expected and len(calls) == 5


def test_jobs_of_another_model_or_function_are_not_resumed(linear_model, run_scenarios, tmp_path, monkeypatch):
    other = copy.deepcopy(linear_model)
    other[1].bias.data[0] = 100
    monkeypatch.setattr(stress_runner, "write_results", lambda *_: None)
    monkeypatch.setattr(JobCache, "remove_entries", lambda *_: None)
    first, second = (run_scenarios(model, ["haze"], tmp_path) for model in (linear_model, other))
    assert second.scenarios[0].levels[0].baseline_accuracy.value < 0.2 < first.accuracy and second.accuracy < 0.2
    first, second = (run_scenarios(linear_model, [f], tmp_path) for f in (lambda x: x, lambda x: 0 * x))
    assert second.resilience < 0.2 < first.resilience


WORKER_SCRIPT = """
import json, os, sys
from rcmodel.assessment import Sizes
from rcmodel.assessment.runner import stress_runner, trial_plan
from rcmodel.cli import main

stress_runner.get_short_sizes = lambda *_: Sizes(**json.loads(os.environ["SIZES"]))
run_trial = trial_plan.run_trial
trial_plan.run_trial = lambda *arguments: print("a trial", file=sys.stderr) or run_trial(*arguments)
main()
"""


def test_two_processes_divide_the_trials(
    cli, digit_model, digit_directory, small_sizes, use_small_sizes, skip_except, tmp_path, pytestconfig
):
    command = ["stress", digit_model, digit_directory, "--scenario", "exchange", "--recovery", "none", "--seeds", 4]
    command += ["--skip", ",".join(skip_except("scenarios")), "--json", "--device", "cpu", "-o"]
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    # The variables that torchrun sets.
    environment = {"TORCHELASTIC_RUN_ID": "test", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    environment |= {"SIZES": json.dumps(asdict(small_sizes)), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER_SCRIPT, *map(str, command), tmp_path / f"rank{rank}"],
            env=os.environ | environment | {"RANK": str(rank)},
            cwd=pytestconfig.rootpath,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        (out, err), (other_out, other_err) = (process.communicate(timeout=300) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], err + other_err
    assert err.count("a trial") == other_err.count("a trial") == 2
    assert not other_out and not list((tmp_path / "rank1").iterdir())
    assert json.loads(out)["scenarios"] == json.loads(cli(*command, tmp_path / "alone").out)["scenarios"]


def test_grey_module_with_integer_labels_is_not_modified(run_scenarios):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 3, 4), nn.Flatten())
    data, weights = (torch.rand(90, 1, 6, 6), torch.arange(90) % 3), compute_checksum(module.state_dict())
    results = run_scenarios(module, ["new-classes", "noise"], data=data, recovery="fine-tune")
    assert results.setup.classes == ["0", "1", "2"] and [scenario.name for scenario in results.scenarios] == ["noise"]
    assert "does not end in a linear layer" in results.notes[0]
    assert compute_checksum(module.state_dict()) == weights and module.training


def test_unknown_class_appears_only_as_a_new_class(linear_model, unseen_digits, run_scenarios):
    model, unknown = copy.deepcopy(linear_model), linear_model.classes[9]
    model[1].weight.data, model[1].bias.data, model[1].out_features = model[1].weight[:9], model[1].bias[:9], 9
    model.classes = linear_model.classes[:9]
    results = run_scenarios(model, ["new-classes", "noise"])
    new_classes, noise = results.scenarios
    assert f"never seen '{unknown}'" in new_classes.note and new_classes.trials[0].recall_after[unknown] == 0
    assert unknown not in noise.trials[0].recall_after
    assert results.image_count == sum(name != unknown for name in unseen_digits[1])


def test_replay_images_are_never_scored(prototype_system, digits, run_scenarios):
    results = run_scenarios(prototype_system.model, ["haze"], data=digits, recovery="none")
    replay_count = sum(
        len(part.labels) for part in (prototype_system.replay.memory, prototype_system.replay.diagnostic)
    )
    assert "overlaps the model's own images" in results.warnings[0] and results.image_count == 1797 - replay_count


def test_default_sizes_follow_the_cost(prototype_system):
    widths = ((3, 16, 16), (16, 32, 8), (32, 64, 8), (64, 128, 4))
    expected = sum(18 * inputs * outputs * side**2 for inputs, outputs, side in widths)
    assert prototype_system.count_flops((8, 8)) == pytest.approx(expected, rel=0.02)
    controls = [get_short_sizes(flops).control for flops in (2e10, 8e9, 6.7e8, 6e6)]
    assert controls == sorted(set(controls))
    assert set(get_default_scenarios(False, 2e10)) < set(get_default_scenarios(False, 8e9))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenarios": ["fog"]}, "no scenario 'fog'; choose from faults-0.1"),
        ({"corruptions": ["fog"]}, "no corruption 'fog'; choose from exposure"),
        ({"skip": ["fog"]}, "skip must name parts among corruptions"),
        ({"skip": ["scenarios"], "min_resilience": 0.9}, "cannot be skipped"),
        ({"recovery": "runtime"}, "only a model from rcmodel.train"),
        ({"recovery": "magic"}, "one of runtime, guard, fine-tune, none"),
        ({"classes": ["a", "b"]}, "gives 10 scores per image, but there are 2 classes"),
        ({"classes": list("abcdefghij")}, "give images of the model's classes"),
        ({"size": (9, 9)}, "fails on float RGB images of 9 x 9"),
        ({"mean": (124, 116, 104)}, r"on the scale of images in \[0, 1\]"),
        ({"min_accuracy": 95}, "min_accuracy must be a fraction from 0 to 1, such as 0.9, got 95"),
        ({"margin": 2}, "margin must be a fraction"),
        ({"seeds": 0}, "seeds"),
        ({"epsilon": 3}, "from 1/255"),
        ({"model": 3}, "must be a torch.nn.Module"),
        ({"data": (torch.zeros(2, 8, 8), ["one", "two"])}, "too few images"),
    ],
)
def test_invalid_input_is_named(options, message, linear_model, unseen_digits):
    with pytest.raises(InputError, match=message):
        stress(**{"model": linear_model, "data": unseen_digits, "sizes": Sizes(), **options})

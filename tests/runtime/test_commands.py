"""The commands `adapt`, `ask` and `info`, and the example."""

import csv
import json
import os
import runpy
import shutil
import sys

import pytest
from PIL import Image

import rcmodel
from rcmodel.cli import OPENMP_SPIN_LIMITS
from rcmodel.runtime import Runtime, write_queries


def write_images(directory, images, names, max_count=30):
    for row, (image, name) in enumerate(zip(images, names, strict=True)):
        if names[:row].count(name) < max_count:
            (directory / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(directory / name / f"{row}.png")
    return directory


@pytest.fixture
def run_adapt(cli, model_path, tmp_path):
    def run(data, *options, model=model_path):
        outcome = cli("adapt", model, data, "-o", tmp_path / "new.safetensors", "--json", "--device", "cpu", *options)
        assert outcome.status == 0, outcome.err
        return rcmodel.load(tmp_path / "new.safetensors"), json.loads(outcome.out)["events"]

    return run


@pytest.mark.parametrize(
    ("rule", "supplied"),
    [
        ({}, {"one", "two", "five"}),
        ({"one": "two", "two": "one"}, {"one", "two"}),
        ({"one": "two"}, {"one"}),
        ({"five": "cinq"}, {"five"}),
        ({"zero": "six", "six": "four", "four": "zero", "one": "thin", "seven": "thin"}, None),
    ],
    ids=["unchanged", "exchanged", "merged", "renamed", "mixed"],
)
def test_adapt_follows_rule_from_thirty_images_per_class(
    run_adapt, model, model_path, data, known_classes, tmp_path, rule, supplied
):
    before = model_path.read_bytes()
    targets = [rule.get(name, name) for name in known_classes]
    options = [f"--merge={old}={new}" for old, new in rule.items() if targets.count(new) > 1]
    new, events = run_adapt(
        write_images(tmp_path / "data", *data.get_stream(rule, supplied or known_classes)), *options
    )
    assert {event["kind"] for event in events} == ({"drift", "updated"} if rule else set())
    assert (
        data.measure_accuracy(Runtime(new), rule, known_classes)
        >= data.measure_accuracy(Runtime(model), only=known_classes) - 0.015
    )
    assert new.replay is not None and model_path.read_bytes() == before


@pytest.mark.parametrize("group_source", ["file", "folders", "known directories"])
def test_adapt_adds_new_class_to_requested_group(run_adapt, data, known_classes, tmp_path, group_source):
    write_images(tmp_path / "data" / ("" if group_source == "file" else "high"), *data.get_stream(only={"nine"}))
    (tmp_path / "groups.yaml").write_text("high: [nine]")
    options = {"file": ["--hierarchy", tmp_path / "groups.yaml"], "folders": ["--hierarchy", "folders"]}.get(
        group_source, []
    )
    new, _ = run_adapt(tmp_path / "data", "--no-fine-tune", *options)
    assert new.hierarchy.branches[-1] == ("high", "nine")
    assert data.measure_accuracy(Runtime(new), only={"nine"}) >= 0.8


def test_adapt_detects_shift_in_unlabeled_images(run_adapt, data, known_classes, tmp_path):
    images, names = data.get_stream(only=known_classes)
    labeled = write_images(tmp_path / "data", images, names, max_count=2)
    _, events = run_adapt(labeled, "--unlabeled", write_images(tmp_path / "dark", images // 3, names))
    assert events[0]["kind"] == "shift" and events[-1]["rung"] == 3


def test_adapt_reports_unused_labels_and_missing_replay(run_adapt, model_path, data, tmp_path):
    write_images(tmp_path / "data", *data.get_stream(only={"nine"}), max_count=2)
    new, events = run_adapt(tmp_path / "data", model=shutil.copy(model_path, tmp_path / "alone.safetensors"))
    assert "No class was made for 'nine'" in events[0]["message"] and "no replay file" in events[1]["message"]
    assert new.replay is None


@pytest.mark.parametrize("output", ["model.safetensors", "model.replay.safetensors"])
def test_adapt_refuses_to_overwrite_input_model(cli, model_path, tmp_path, output):
    outcome = cli("adapt", model_path, tmp_path, "-o", model_path.with_name(output))
    assert outcome.status == 1 and "also an input" in outcome.err


def test_query_table_round_trips_through_spreadsheet(cli, run_adapt, model_path, data, tmp_path):
    pool, table = write_images(tmp_path / "=pool é", *data.get_stream()), tmp_path / "ask.csv"
    assert cli("ask", model_path, pool, "-o", table, "--count", 40).status == 0
    assert "fill in the column" in cli("adapt", model_path, table, "-o", tmp_path / "new").err
    header, *rows = csv.reader(table.read_text("utf-8-sig").splitlines())
    assert len(rows) == 40 and all(row[0].startswith("./=pool é/") for row in rows)
    for row in rows[:35]:
        row[1] = row[0].split("/")[2].title()
        row[2] = "curly" if row[1] == "Nine" else ""
    table.write_text("\r\n".join(";".join(row) for row in [header, *rows]), "cp1252")
    assert "may hold labels" in cli("ask", model_path, pool, "-o", table).err
    new, _ = run_adapt(table, "--no-fine-tune")
    assert new.hierarchy.branches[9:] == (("curly", "Nine"),)


def test_query_table_escapes_formulas(model, data, tmp_path):
    model.hierarchy = type(model.hierarchy)(
        tuple((*branch[:-1], f"={branch[-1]}") for branch in model.hierarchy.branches)
    )
    write_queries(model, write_images(tmp_path / "pool", *data.get_stream(), max_count=1), tmp_path / "ask.csv")
    rows = list(csv.DictReader((tmp_path / "ask.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 10 and all(row["nearest"].startswith("'=") for row in rows)


def test_example_reports_each_change(pytestconfig, capsys):
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "serving_loop.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert all(text in out for text in ("A new class '9'", "'1' is now '7'", "flipped bits"))


def test_adapt_requires_confirmation_for_merger(cli, run_adapt, model, model_path, data, tmp_path):
    directory = write_images(tmp_path / "data", *data.get_stream({"one": "two"}, {"one"}))
    new, (event,) = run_adapt(directory)
    assert new.classes == model.classes and "--merge one=two" in event["message"]
    outcome = cli("adapt", model_path, "--merge", "One=TWO", "-o", tmp_path / "merged")
    assert outcome.status == 0 and set(rcmodel.load(tmp_path / "merged").classes) == set(model.classes) - {"one"}


def test_dry_run_prints_recall_table_and_writes_nothing(cli, model_path, data, known_classes, tmp_path):
    rule = {"one": "two", "two": "one"}
    directory = write_images(tmp_path / "data", *data.get_stream(rule, set(rule)))
    validation = write_images(tmp_path / "validation", *data.get_test(rule, known_classes), max_count=10)
    outcome = cli("adapt", model_path, directory, "-o", tmp_path / "new", "--dry-run", "--validation", validation)
    assert outcome.status == 0 and {path.name for path in tmp_path.iterdir()} == {"data", "validation"}
    rows = {line.split()[0]: line.split()[1:] for line in outcome.out.splitlines()[-9:]}
    predictions = rcmodel.predict(rcmodel.load(model_path), validation / "one")
    recall = sum(prediction.nearest == "two" for prediction in predictions) / 10
    answered = sum(prediction.label == "two" for prediction in predictions) / 10
    assert rows.keys() == known_classes and rows["one"][:3] == ["10", "0.0%", f"{answered:.1%}"]
    assert rows["one"][-1] == f"{recall:.1%}"


def test_adapt_refuses_update_that_is_worse_on_validation(cli, model_path, data, known_classes, tmp_path):
    directory = write_images(tmp_path / "data", *data.get_stream({"one": "two", "two": "one"}, {"one", "two"}))
    validation = write_images(tmp_path / "validation", *data.get_test(only=known_classes), max_count=10)
    outcome = cli("adapt", model_path, directory, "-o", tmp_path / "new", "--validation", validation)
    assert outcome.status == 1 and "refused" in outcome.err and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "DATA is required"),
        (["--merge", "one=two"], "--output is required"),
        (["--dry-run", "--merge", "one"], "OLD=INTO"),
        (["--dry-run", "--merge", "ten=one"], "no class 'ten'"),
        (["--dry-run", "--merge", "one=two", "--merge", "one=six"], "two targets"),
        (["--dry-run", "--merge", "one=two", "--merge", "two=six"], "both source and target"),
    ],
)
def test_adapt_names_invalid_option(cli, model_path, options, message):
    outcome = cli("adapt", model_path, *options)
    assert outcome.status == 1 and message in outcome.err


def test_info_shows_parent_and_history(cli, model, model_path, tmp_path):
    original = json.loads(cli("info", model_path, "--json").out)
    assert (original["classes"], original["parent"], original["history"]) == (model.classes, None, [])
    assert original["expected"]["accuracy"]["value"] == model.expected.accuracy.value
    cli("adapt", model_path, "--merge", "one=uno", "--merge", "two=dos", "-o", tmp_path / "new")
    adapted = json.loads(cli("info", tmp_path / "new", "--json").out)
    assert adapted["parent"] == original["id"] != adapted["id"] and adapted["expected"] is None
    assert [record["removed_classes"] for record in adapted["history"]] == [["one"], ["two"]]
    assert f"Update 2, of {original['id']}; changed dos; removed two" in cli("info", tmp_path / "new").out


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems require UTF-8 names")
def test_ask_round_trips_file_name_that_is_not_utf8(cli, run_adapt, model_path, data, tmp_path):
    pool, table = write_images(tmp_path / "pool", *data.get_stream(only={"nine"}), max_count=20), tmp_path / "ask.csv"
    for index, path in enumerate(sorted(pool.glob("*/*"))):
        path.rename(pool / os.fsdecode(b"caf\xe9 %d.png" % index))
    assert cli("ask", model_path, pool, "-o", table).status == 0
    table.write_text(table.read_text("utf-8-sig").replace(".png,,", ".png,nine,"), "utf-8")
    assert "nine" in run_adapt(table, "--no-fine-tune")[0].classes


def test_command_line_alone_configures_logging_and_openmp(python):
    script = """
import contextlib, logging, os, sys
import rcmodel.progress
log = logging.getLogger("rcmodel")
assert (log.handlers, log.level, log.propagate) == ([], logging.NOTSET, True)
from rcmodel.cli import main
sys.argv = ["rcmodel", "--help"]
with contextlib.suppress(SystemExit):
    main()
assert "torch" not in sys.modules
print(os.environ["GOMP_SPINCOUNT"], os.environ["KMP_BLOCKTIME"])
"""
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("OMP_", "GOMP_"))}
    output = python("-c", script, env=environment | {"KMP_BLOCKTIME": "7"})
    assert output.split()[-2:] == [OPENMP_SPIN_LIMITS["GOMP_SPINCOUNT"], "7"]

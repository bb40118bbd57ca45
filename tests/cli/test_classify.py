import json

import pytest

TINY = "--backbone", "tiny", "--no-flips", "--epochs", 1, "--device", "cpu"


@pytest.fixture
def directory(write_digits, tmp_path):
    return write_digits(tmp_path / "data", range(1300, 1360))


def test_train_reports_replay_file_and_no_replay_omits_it(cli, directory, tmp_path):
    outcome = cli("train", directory, "-o", tmp_path / "a.safetensors", *TINY)
    assert (outcome.status, outcome.out) == (0, "") and "a.replay.safetensors" in outcome.err
    assert "Expected on new images" in outcome.err and "Recall:" in outcome.err
    assert cli("train", directory, "-o", tmp_path / "b.safetensors", "--no-replay", *TINY).status == 0
    assert sorted(path.name[:3] for path in tmp_path.glob("*.safetensors")) == ["a.r", "a.s", "b.s"]


def test_unreadable_image_is_reported_and_skipped(cli, digit_model, directory, tmp_path):
    (directory / "one" / "broken.png").write_bytes(b"\x89PNG")
    predicted = cli("predict", digit_model, directory, "--json")
    lines = [json.loads(line) for line in predicted.out.splitlines()]
    assert [line["path"] for line in lines if set(line) == {"path", "error"}] == [str(directory / "one" / "broken.png")]
    assert (
        sum(set(line) == {"path", "label", "level", "nearest", "confidence", "reason", "probability"} for line in lines)
        == 60
    )
    evaluated = cli("evaluate", digit_model, directory, "--json")
    assert json.loads(evaluated.out)["images"] == 60 and json.loads(evaluated.out)["accuracy"] > 0.9
    trained = cli("train", directory, "-o", tmp_path / "m", *TINY)
    assert (tmp_path / "m").exists()
    assert all(outcome.status == 1 and "broken.png" in outcome.err for outcome in (predicted, evaluated, trained))


def test_rejection_option_changes_rate_without_training(cli, digit_model, directory):
    runs = [cli("evaluate", digit_model, directory, "--json", "--rejection", rate) for rate in (0, 0.6)]
    none, many = (json.loads(run.out)["rejected"] for run in runs)
    assert none == 0 and many > 0.4


def test_evaluate_shows_each_level_under_attack(cli, digit_model, directory):
    outcome = cli("evaluate", digit_model, directory, "--attack", "PGD", "--epsilon", "60/255", "--json")
    levels = json.loads(outcome.out)["levels"]
    assert [row["right"] + row["rejected"] + row["silently_wrong"] for row in levels] == pytest.approx([1] * 3)
    assert levels[0]["right"] < 0.5
    assert "silently wrong" in cli("evaluate", digit_model, directory, "--attack", "cma-es", "--queries", 20).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere -o m", "nowhere does not exist"),
        ("train data/one -o m", "no subdirectory"),
        ("train data -o data", "is a directory"),
        ("train data -o m --backbone resnet81", "did you mean"),
        ("train data -o m --epochs 0", "epochs must be"),
        ("train data -o m --adversarial 3", "write 3/255"),
        ("train data -o m --hierarchy none.yaml", "no hierarchy file"),
        ("predict data data", "is a directory"),
        ("predict MODEL data --rejection 5", "such as 0.05"),
        ("evaluate MODEL .", "no class 'data'"),
        ("evaluate MODEL data --steps 5", "needs --attack pgd"),
    ],
)
def test_invalid_arguments_give_error_message(cli, digit_model, directory, monkeypatch, arguments, message):
    monkeypatch.chdir(directory.parent)
    outcome = cli(*(digit_model if word == "MODEL" else word for word in arguments.split()))
    assert outcome.status == 1 and message in outcome.err and outcome.out == ""


def test_unencodable_path_is_escaped(python, digit_model, directory, monkeypatch):
    next(directory.glob("one/*")).rename(directory / "ë.png")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "\\xeb.png\tone" in python("-m", "rcmodel", "predict", digit_model, directory / "ë.png", "--rejection", 0)


def test_cli_import_loads_no_numeric_library(python):
    code = "import sys, rckernels, rcmodel.cli; print({'torch', 'numpy', 'numba', 'pandas'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"


def test_export_splits_are_used_for_training_validation_and_testing(cli, write_digits, tmp_path):
    for split, rows in {"train": range(100), "valid": range(100, 140), "test": range(140, 170)}.items():
        write_digits(tmp_path / "export" / split, rows)
    trained = cli("train", tmp_path / "export", "-o", tmp_path / "m", *TINY)
    assert "100 training and 40 held-out" in trained.err and "from 40 validation images" in trained.err
    assert json.loads(cli("evaluate", tmp_path / "m", tmp_path / "export", "--json").out)["images"] == 30

import subprocess
import sys
from dataclasses import dataclass

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command line in this process, which spares each test the import of torch."""
    from rcmodel.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rcmodel", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        code = stop.value.code
        return Outcome(1, out, err + code) if isinstance(code, str) else Outcome(code or 0, out, err)

    return run


@pytest.fixture(scope="session")
def python(pytestconfig):
    """Run a fresh interpreter in the checkout and return its standard output."""

    def run(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.fixture(scope="session")
def digits():
    """scikit-learn's 1,797 digits: uint8 images [count, 1, 8, 8], and the name of each."""
    import torch
    from sklearn.datasets import load_digits

    dataset = load_digits()
    return (torch.tensor(dataset.images)[:, None] * 255 / 16).byte(), [DIGITS[label] for label in dataset.target]


@pytest.fixture(scope="session")
def digit_groups():
    """Branches of unequal depth."""
    return {"low": {"round": ["zero", "three"], "sharp": ["one", "two", "four"]}, "high": DIGITS[5:]}


@pytest.fixture(scope="session")
def digit_model(digits, digit_groups, tmp_path_factory):
    """The path of a model trained on the first 1,300 digits."""
    import rcmodel

    path = tmp_path_factory.mktemp("model") / "digits.safetensors"
    data = digits[0][:1300], digits[1][:1300]
    rcmodel.train(data, path, hierarchy=digit_groups, backbone="tiny", flips=False, epochs=6, device="cpu")
    return path


@pytest.fixture(scope="session")
def write_digits(digits):
    """Write a slice of the digits as class directories."""
    from PIL import Image

    def write(directory, rows):
        for row in rows:
            (directory / digits[1][row]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(digits[0][row, 0].numpy()).save(directory / digits[1][row] / f"{row}.png")
        return directory

    return write

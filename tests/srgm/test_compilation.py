"""Numba's cache, on a copy of the package with one small extra kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rckernels

KERNEL = """

@compile_entry_point
def shift_by_one(x):
    return shift((x, 0.0, 0.0, 0.0, 0.0, 0.0), 1.0)[0]
"""


@pytest.fixture
def package(tmp_path):
    source = Path(rckernels.__file__).parent
    path = shutil.copytree(source / "srgm", tmp_path / "rckernels/srgm", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(source / "__init__.py", path.parent)
    with (path / "hazards.py").open("a") as file:
        file.write(KERNEL)
    return path


def run_kernel(package, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", "from rckernels.srgm.hazards import shift_by_one; print(shift_by_one(5.0))"]
    return float(subprocess.check_output(command, cwd=package.parent.parent, env=environment))


def test_change_in_a_callee_file_invalidates_the_cache(package):
    assert run_kernel(package) == 6
    assert list(package.glob("__pycache__/*shift_by_one*.nbi"))
    path = package / "jets.py"
    path.write_text(path.read_text().replace("a[0] + constant", "a[0] - 2 * constant"))
    assert run_kernel(package) == 3


def test_kernels_run_without_a_writable_cache_directory(package):
    (blocker := package / "__pycache__").touch()  # a file blocks a directory even for root, unlike permissions
    assert run_kernel(package, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == 6

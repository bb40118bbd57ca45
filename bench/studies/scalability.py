"""Time and memory of each command on synthetic data: the usual size, ten times that, 1,000 classes, photographs.

    python bench/studies/scalability.py work

All but the 200 photographs use a very small backbone, so that it does not hide whatever else grows with the data.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

TINY = "--backbone", "tiny"
FROZEN = "--recipe", "frozen", "--backbone", "test_vit", "--no-pretrained", "--size", 128
# The class count, the image count per class, the image side, and the flags of `train`.
CASES = {
    "2,000 images": (10, 200, 32, (*TINY, "--epochs", 3)),
    "20,000 images": (10, 2000, 32, (*TINY, "--epochs", 3)),
    "1,000 classes": (1000, 20, 32, (*TINY, "--epochs", 3)),
    "200 photographs": (5, 40, 224, ("--backbone", "resnet18", "--no-pretrained", "--size", 224, "--epochs", 1)),
    "2,000 photographs, frozen": (5, 400, 128, FROZEN),
    "20,000 photographs, frozen": (5, 4000, 128, FROZEN),
}


def write_class(directory, pattern, count, side, seed):
    """A class is a coarse random pattern, and its images add noise to it."""
    directory.mkdir(parents=True)
    mean, noise = np.random.default_rng(pattern).uniform(40, 215, (3, 3, 3)), np.random.default_rng([pattern, seed])
    for index in range(count):
        coarse = (mean + noise.normal(0, 20, mean.shape)).clip(0, 255).astype(np.uint8)
        Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC).save(directory / f"{index}.jpg")


def write_case(root, class_count, count, side):
    for pattern in range(class_count):
        write_class(root / "train" / f"c{pattern}", pattern, count, side, 0)
        write_class(root / "exchanged" / f"c{pattern ^ (pattern < 2)}", pattern, min(count, 30), side, 1)
    write_class(root / "new" / "new", class_count, 30, side, 1)


def measure_command(root, *arguments):
    command = [sys.executable, "-m", "rcmodel", *map(str, arguments)]
    with (root / "log").open("a") as log:
        process = subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    return "failed" if status else f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--commands", nargs="+", default=[""], help="run only the commands whose names have one of these prefixes"
    )
    options = parser.parse_args()
    for case in options.cases:
        *shape, flags = CASES[case]
        root = options.work / case
        if not (root / "new").exists():
            write_case(root, *shape)
        (root / "ask.csv").unlink(missing_ok=True)
        commands = {
            "train": ("train", "train", "-o", "model", "--no-flips", *flags),
            "predict one image": ("predict", "model", "train/c0/0.jpg"),
            "predict": ("predict", "model", "train"),
            "evaluate": ("evaluate", "model", "train"),
            "ask": ("ask", "model", "train", "-o", "ask.csv"),
            "adapt to an exchange": ("adapt", "model", "exchanged", "-o", "adapted"),
            "adapt to a new class": ("adapt", "model", "new", "-o", "adapted"),
            "export": ("export", "model", "-o", "model.onnx"),
        }
        for name, arguments in commands.items():
            if name.startswith(tuple(options.commands)):
                print(f"{case} | {name} | {measure_command(root, *arguments)}", flush=True)


if __name__ == "__main__":
    main()

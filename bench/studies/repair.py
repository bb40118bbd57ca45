"""Exact-repair trials of WeightGuard at full size: python bench/studies/repair.py results.json

Each trial damages a model with random weights, calls `repair()` once, and compares every byte with a copy. A trial is
`exact` if all bytes are restored, `reported` if each tensor that still differs is named in the report and is as the
fault left it, and otherwise `wrong`. Run it again with the same file to resume.
"""

import argparse
import json
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch

from rckernels.bits import BitSpace, random_bits
from rcmodel.faults.guard import WeightGuard
from rcmodel.io.files import atomic_path

MODELS = {"ResNet-50": "resnet50", "ViT-S/16": "vit_small_patch16_224"}
SAVE_INTERVAL = 50


def sample_tensor_faults(rate, offsets, rng):
    sizes = np.diff(offsets)
    tensor_indices = rng.choice(len(sizes), round(rate * len(sizes)), replace=False)
    return offsets[tensor_indices] + rng.integers(sizes[tensor_indices])


def sample_bit_errors(rate, offsets, rng):
    return random_bits(offsets[-1], rng.binomial(offsets[-1], rate), rng.integers(2**63)).numpy()


def sample_burst(offsets, rng):
    """Random values over 64 bytes. Tensors are equally likely, so that small ones are tested too."""
    tensor = rng.integers(len(offsets) - 1)
    size = (offsets[tensor + 1] - offsets[tensor]) // 8
    length = min(size, 64)
    return offsets[tensor] + 8 * rng.integers(size - length + 1) + np.flatnonzero(rng.integers(2, size=8 * length))


# Each fault, with its fraction of --trials. The high rates test for wrong repairs.
FAULTS = {
    **{f"fault rate {rate}": (partial(sample_tensor_faults, rate), 1) for rate in (0.1, 0.3, 0.5, 0.6, 1.0)},
    "burst of 64 bytes": (sample_burst, 1),
    "bit error rate 1e-6": (partial(sample_bit_errors, 1e-6), 1),
    "bit error rate 1e-5": (partial(sample_bit_errors, 1e-5), 0.1),
    "bit error rate 1e-4": (partial(sample_bit_errors, 1e-4), 0.02),
    "bit error rate 1e-3": (partial(sample_bit_errors, 1e-3), 0.02),
}


class GuardedModel:
    def __init__(self, architecture):
        torch.manual_seed(0)
        model = timm.create_model(architecture).eval()
        self.tensors = model.state_dict()
        self.words = [tensor.view(-1).view(torch.int64).numpy() for tensor in self.tensors.values()]
        self.original = [words.copy() for words in self.words]
        self.guard, self.space = WeightGuard(model), BitSpace(self.tensors.values())

    def find_changed_tensors(self):
        return [index for index, words in enumerate(self.words) if not np.array_equal(words, self.original[index])]

    def run_trial(self, bits):
        self.space.flip_(bits)
        report = self.guard.repair()
        changed_indices = self.find_changed_tensors()
        if not changed_indices:
            return "exact" if report.intact and sum(report.repaired.values()) == len(bits) else "wrong"
        names = list(self.tensors)
        is_reported = {names[index] for index in changed_indices} == {*report.damaged, *report.repairable}
        self.space.flip_(bits[np.isin(np.searchsorted(self.space.offsets, bits, side="right") - 1, changed_indices)])
        corrupted_indices = self.find_changed_tensors()
        for index in corrupted_indices:
            self.words[index][:] = self.original[index]
        return "reported" if is_reported and not corrupted_indices else "wrong"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--trials", type=int, default=1000)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    print("| model | fault | trials | exact | reported | wrong |\n| --- | --- | --- | --- | --- | --- |")
    for model, architecture in MODELS.items():
        guarded_model = GuardedModel(architecture)
        for fault, (sample_bits, trial_fraction) in FAULTS.items():
            key, trials = f"{model}, {fault}", max(round(trial_fraction * arguments.trials), 1)
            counts = results[key] = Counter(results.get(key, {}))
            for trial in range(counts.total(), trials):
                rng = np.random.default_rng([zlib.crc32(key.encode()), trial])
                counts[guarded_model.run_trial(sample_bits(guarded_model.space.offsets, rng))] += 1
                if (trial + 1) % SAVE_INTERVAL == 0 or trial + 1 == trials:
                    with atomic_path(arguments.results) as path:
                        path.write_text(json.dumps(results, indent=1))
            row = model, fault, counts.total(), counts["exact"], counts["reported"], counts["wrong"]
            print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()

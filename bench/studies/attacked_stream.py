"""The accuracy that the runtime recovers on a stream in which every image is attacked against the current answers.

    python bench/studies/attacked_stream.py MODEL cifar10 work --first 3500 --attack pgd --levels 3 --repeats 4
    python bench/studies/attacked_stream.py MODEL cifar10 work --attack cma-es --levels 1 3 --iterations 0

DATA holds train/CLASS/ and test/CLASS/. The stream takes the training files after the `--first` of each class, and each
seed attacks other test images. `--iterations 0` has no stream: it measures randomized inference alone. Each finished
measurement is stored in WORK, and the same command resumes. paper.py has the softmax baseline under the same attacks.

The attacker knows of the randomization. An item of `--repeats` is the number of queries that it averages, and `4x4`
also multiplies CMA-ES's budget by 4. Accuracy is that of the nearest class, as a mean over new draws.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from paper_jobs import Job, run_jobs
from paper_models import compute_digest

import rcmodel
from rcmodel.acceleration import keep_freed_memory
from rcmodel.attacks import ATTACKS
from rcmodel.data import list_images, to_float
from rcmodel.inference.model_inputs import read_all_images
from rcmodel.io.files import atomic_path
from rcmodel.model.description import compute_model_id
from rcmodel.runtime import Runtime, RuntimeSettings
from rcmodel.runtime.randomization import RandomizedClassifier

DRAW_COUNT = 16  # of a randomized model, for each attacked image


class Study:
    def __init__(self, options):
        self.options, self.model = options, rcmodel.load(options.model, device=options.device)
        self.read_images = cache(self._read_images)

    def plan_jobs(self, level, seed):
        """Return the job of each column of the results."""
        options, model_id = self.options, compute_model_id(self.model)
        key = model_id, options.data.name, options.attack, options.queries, options.steps, options.attacked, level, seed
        stream = options.first, options.labels, options.unlabeled, options.batch_size, options.repeats[0]
        stream_key = (*key, options.iterations, stream if options.iterations else None)
        state_path = options.work / f"runtime.{compute_digest(stream_key)}.safetensors"

        def create_job(name, key, measure, dependencies=()):
            path = options.work / f"{name}.{compute_digest(key)}.json"
            return Job(path, partial(write_result, path, seed, measure), dependencies)

        def get_target():
            if not options.iterations:
                return RandomizedClassifier(self.model)
            return Runtime.load(state_path, device=options.device).create_attack_target()

        measure = partial(self.measure_attack, level=level, seed=seed)
        jobs = {"undefended": create_job("undefended", key, lambda: measure(self.model))}
        if options.iterations:
            jobs["stream"] = create_job("stream", stream_key, partial(self.run_stream, level, seed, state_path))
        dependencies = (jobs["stream"],) if options.iterations else ()
        jobs["clean"] = create_job(
            "clean", (stream_key, options.clean), lambda: self.measure_clean(get_target()), dependencies
        )
        for item in options.repeats:
            run = partial(lambda item: measure(get_target(), item), item)
            jobs[f"repeats {item}"] = create_job("defended", (stream_key, item), run, dependencies)
        return jobs

    def attack_images(self, target, images, labels, level, repeats_item):
        options, (repeats, _, factor) = self.options, repeats_item.partition("x")
        is_pgd = options.attack == "pgd"
        budget = {"steps": options.steps} if is_pgd else {"queries": options.queries * int(factor or 1)}
        budget |= {"repeats": int(repeats)} if isinstance(target, RandomizedClassifier) else {}
        seed = int(torch.randint(1 << 53, ()))
        return ATTACKS[options.attack](target, images, labels, level / 255, seed=seed, quantize=True, **budget).images

    def measure_attack(self, target, repeats_item="1", *, level, seed):
        count, (images, labels) = self.options.attacked, self.read_images("test", 0, self.options.clean)
        rows = torch.arange(seed * count, (seed + 1) * count) % len(labels)
        images, labels = images[rows], labels[rows]
        attacked = score_images(target, self.attack_images(target, images, labels, level, repeats_item), labels)
        return attacked | {"accuracy without attack": score_images(target, images, labels)["accuracy"]}

    def measure_clean(self, target):
        data = self.read_images("test", 0, self.options.clean)
        return {
            "before": score_images(self.model, *data)["accuracy"],
            "after": score_images(target, *data, 1)["accuracy"],
        }

    def run_stream(self, level, seed, state_path):
        options, counts, detection = self.options, Counter(), None
        runtime = Runtime(self.model, RuntimeSettings(seed=seed, batch_size=options.batch_size))
        batch_size = options.labels + options.unlabeled
        images, labels = self.read_images("train", options.first, options.iterations * batch_size)
        for iteration, rows in enumerate(torch.randperm(len(labels)).split(batch_size), 1):
            target, names = runtime.create_attack_target(), [self.model.classes[label] for label in labels[rows]]
            batch = self.attack_images(target, images[rows], labels[rows], level, options.repeats[0])
            for row, name in zip(runtime.predict(batch), names, strict=True):
                counts["accuracy"] += row.nearest == name
                counts["wrong and accepted"] += (is_wrong := row.level == 0 and row.label != name)
                counts["silently wrong"] += is_wrong and not row.under_attack
            runtime.teach(batch[: options.labels], names[: options.labels])
            for event in runtime.update():
                print(f"seed {seed}, iteration {iteration}: {event.message}", file=sys.stderr, flush=True)
            detection = detection or (iteration * options.labels if runtime.is_under_attack else None)
        runtime.save(state_path)
        fractions = {name: count / len(labels) for name, count in counts.items()}
        outcome = {"detected": bool(detection), "hardened": runtime.model.adversarial != self.model.adversarial}
        return fractions | outcome | ({"labels to detect": detection} if detection else {})

    def _read_images(self, split, first, count):
        """Return at most `count` float images and their labels, with the classes in turn."""
        files = [list(list_images(self.options.data / split / name))[first:] for name in self.model.classes]
        paths = [path for row in zip(*files, strict=False) for path in row][:count]
        pixels, device = read_all_images(paths, self.model).pixels, self.model.device
        return to_float(pixels.to(device)), torch.arange(len(paths), device=device) % len(files)


@torch.no_grad()
def score_images(target, images, labels, draw_count=DRAW_COUNT):
    draw_count = draw_count if isinstance(target, RandomizedClassifier) else 1
    outputs = [target.forward_with_acceptance(batch) for _ in range(draw_count) for batch in images.split(128)]
    logits, acceptance = (torch.cat(column) for column in zip(*outputs, strict=True))
    is_correct = logits.argmax(1) == labels.repeat(draw_count)
    is_accepted = acceptance.gather(1, logits.argmax(1, keepdim=True))[:, 0] >= 0
    masks = {"accuracy": is_correct, "wrong and accepted": is_accepted & ~is_correct}
    return {name: float(mask.double().mean()) for name, mask in masks.items()}


def write_result(path, seed, measure):
    torch.manual_seed(seed)
    result = measure()
    with atomic_path(path) as partial_path:
        partial_path.write_text(json.dumps(result))


def print_means(level, jobs_by_seed):
    """Print a JSON line for each column, with its means over the seeds that have finished all columns."""
    finished = [jobs for jobs in jobs_by_seed if all(job.path.exists() for job in jobs.values())]
    values = defaultdict(lambda: defaultdict(list))
    for name, job in (item for jobs in finished for item in jobs.items()):
        for key, value in json.loads(job.path.read_bytes()).items():
            values[name][key].append(value)
    means = {name: {key: fmean(column) for key, column in row.items()} for name, row in values.items()}
    for name, row in means.items():
        attacked, clean = (means["undefended"][key] for key in ("accuracy", "accuracy without attack"))
        if name.startswith("repeats") and clean > attacked:
            row["recovered"] = (row["accuracy"] - attacked) / (clean - attacked)
        rounded = {key: round(value, 4) for key, value in row.items()}
        print(json.dumps({"level": level, "seeds": len(finished), "measurement": name} | rounded))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=Path)
    add("data", type=Path)
    add("work", type=Path)
    add("--first", type=int, default=3500, help="the number of files of each class that the model was trained on")
    add("--attack", choices=["pgd", "cma-es"], default="pgd")
    add("--levels", type=int, nargs="+", default=[3], help="ε, in steps of 1/255")
    add("--queries", type=int, default=500, help="of CMA-ES")
    add("--steps", type=int, default=10, help="of PGD")
    add("--repeats", nargs="+", default=["1", "4", "4x4"], help="the first also attacks the stream")
    add("--seeds", type=int, default=3)
    add("--iterations", type=int, default=200)
    add("--labels", type=int, default=26, help="in an iteration: 20%% of the paper's 128 images")
    add("--unlabeled", type=int, default=26, help="in an iteration. They only help to detect the attack")
    add("--batch-size", type=int, default=128, help="of hardening")
    add("--attacked", type=int, default=500, help="test images under attack, for each seed")
    add("--clean", type=int, default=10_000, help="test images for the clean accuracy")
    add("--seconds", type=float, default=float("inf"), help="start no job after this long")
    add("--device")
    options = parser.parse_args()
    keep_freed_memory()
    study = Study(options)
    plans = {level: [study.plan_jobs(level, seed) for seed in range(options.seeds)] for level in options.levels}
    seeds = zip(*plans.values(), strict=True)  # so that an interrupted run has fewer seeds, and not fewer levels
    run_jobs([job for row in seeds for jobs in row for job in jobs.values()], options.seconds)
    for level, jobs_by_seed in plans.items():
        print_means(level, jobs_by_seed)


if __name__ == "__main__":
    main()

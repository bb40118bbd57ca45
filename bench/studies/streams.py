"""What a default runtime does on labeled streams. Prints a JSON line for each case and seed.

    python bench/studies/streams.py MODEL cifar10 --first 1200 --new horse --work work

DATA holds train/CLASS/ and test/CLASS/, and MODEL lacks the class `--new`. The stream takes the training files after
the `--first` of each class, and the test images only score. With `--work`, the same command resumes.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import fmean

import torch

import rcmodel
from rcmodel.acceleration import keep_freed_memory
from rcmodel.data import list_images, load_batches
from rcmodel.io.files import atomic_path
from rcmodel.runtime import Runtime, RuntimeSettings

HAZE_START = 4  # the round
SCENE_COUNT, FRAME_COUNT, LABELED_FRAME_COUNT = 60, 45, 8


def add_haze(pixels):
    return (0.35 * pixels + 150).byte()


class Trial:
    """One runtime. Each `run_` method is a case."""

    def __init__(self, model, images, options, seed):
        self.runtime = Runtime(model, RuntimeSettings(batch_size=options.batch_size, seed=seed))
        self.images, self.options, self.seed, self.classes = images, options, seed, model.classes

    def run_exchange(self, first, second):
        rule, label_count = {first: second, second: first}, None
        for number, (pixels, names) in enumerate(self.iterate_batches(self.classes), 1):
            if "updated" in self.process_batch(pixels, [rule.get(name, name) for name in names]):
                label_count = number * self.options.batch_size
                break
        return {"labels": label_count, "accuracy": fmean(self.measure_recalls(self.classes, rule))}

    def run_video(self):
        generator = torch.Generator().manual_seed(self.seed)
        for image, name in self.shuffle_samples(self.classes)[:SCENE_COUNT]:
            frames = torch.stack([image.roll(index % 3 - 1, 2) for index in range(FRAME_COUNT)])
            frames = (frames + 3 * torch.randn(frames.shape, generator=generator)).clamp(0, 255).byte()
            self.process_batch(frames, [name] * LABELED_FRAME_COUNT)
        return {"events": len(self.runtime.events)}

    def run_new_class(self, has_haze):
        classes = [*self.classes, self.options.new]
        for number, (pixels, names) in enumerate(self.iterate_batches(classes)):
            self.process_batch(add_haze(pixels) if has_haze and number >= HAZE_START else pixels, names)
        *others, recall = self.measure_recalls(classes, {}, has_haze)
        result = {"accuracy": fmean([*others, recall]), "new class": recall, "other classes": fmean(others)}
        return result | ({"accuracy without haze": fmean(self.measure_recalls(classes, {}))} if has_haze else {})

    def shuffle_samples(self, classes):
        samples = [(image, name) for name in classes for image in self.images["train", name]]
        random.Random(self.seed).shuffle(samples)
        return samples

    def iterate_batches(self, classes):
        samples, size = self.shuffle_samples(classes), self.options.batch_size
        for start in range(0, min(len(samples), self.options.rounds * size), size):
            images, names = zip(*samples[start : start + size], strict=True)
            yield torch.stack(images), names

    def process_batch(self, pixels, names):
        """Predict all images, label the first ones, run a round, and return the kinds of its events."""
        self.runtime.judge(pixels)
        self.runtime.teach(pixels[: len(names)], names)
        return [event.kind for event in self.runtime.update()]

    def measure_recalls(self, classes, rule, has_haze=False):
        recalls = []
        for name in classes:
            pixels = self.images["test", name]
            nearest = self.runtime.score(add_haze(pixels) if has_haze else pixels).nearest[:, 0].tolist()
            recalls.append(fmean(self.runtime.classes[index] == rule.get(name, name) for index in nearest))
        return recalls


CASES = {
    "exchange-vehicles": lambda trial: trial.run_exchange("automobile", "truck"),
    "exchange-pets": lambda trial: trial.run_exchange("cat", "dog"),
    "video": Trial.run_video,
    "new-class": lambda trial: trial.run_new_class(has_haze=False),
    "new-class-and-haze": lambda trial: trial.run_new_class(has_haze=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", type=Path)
    add("data", type=Path)
    add("--first", type=int, default=3500, help="the number of files of each class that the model was trained on")
    add("--new", default="horse")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--seeds", type=int, default=3)
    add("--rounds", type=int, default=28)
    add("--batch-size", type=int, default=64, help="labeled images in a round, and in a training step")
    add("--stream-images", type=int, default=1000, help="of each class")
    add("--test-images", type=int, default=300, help="of each class")
    add("--work", type=Path, help="a directory for the finished trials of this model")
    add("--device")
    options = parser.parse_args()
    keep_freed_memory()
    model, images = rcmodel.load(options.model, device=options.device), {}
    for split, first, count in (("train", options.first, options.stream_images), ("test", 0, options.test_images)):
        for name in (*model.classes, options.new):
            paths = list(list_images(options.data / split / name))[first : first + count]
            images[split, name] = torch.cat([b.pixels for b in load_batches(paths, model.encoder.config.source_size)])
    sizes = options.first, options.rounds, options.batch_size, options.stream_images, options.test_images
    for seed in range(options.seeds):
        for case in options.cases:
            path = options.work and options.work / f"{case}.{'-'.join(map(str, sizes))}.{seed}.json"
            if path and path.exists():
                print(path.read_text(), flush=True)
                continue
            result = CASES[case](Trial(model, images, options, seed))
            rounded = {key: value and round(value, 4) for key, value in result.items()}
            print(line := json.dumps({"case": case, "seed": seed} | rounded), flush=True)
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_path(path) as partial_path:
                    partial_path.write_text(line)


if __name__ == "__main__":
    main()

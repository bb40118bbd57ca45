"""Recovery of the photograph model: new classes from a few images, finding them, shifts without labels, and attacks.

    python bench/studies/recovery.py trashnet --work runs/trashnet --parts classes queries shift tent network attack
    python bench/studies/recovery.py tiles --work runs/tiles --good-class free

DATA holds train/ and test/. One model is trained without each class, and one with all. A seed draws the new images and
the streams. Each result is a JSON file in --work, and is not computed again; the tokens there take 1 to 3 MB an image.
An image counts as answered only if it is given its class. `attack` needs torchattacks.
"""

import argparse
import json
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from accuracy import measure_robust_accuracy
from recovery_cache import cache_tokens, use_sizes
from recovery_peers import HEADS, fine_tune_baseline, run_tent

import rcmodel
from rcmodel.acceleration import keep_freed_memory
from rcmodel.assessment.adapters.softmax_baseline import train_softmax_baseline
from rcmodel.assessment.scenarios.disturbances import BLUR, HAZE, NOISE
from rcmodel.attacks import parse_epsilon
from rcmodel.data import load_batches, open_samples, sample_round_robin, to_float
from rcmodel.inference import Predictor
from rcmodel.inference.model_inputs import read_all_images
from rcmodel.io.files import atomic_path
from rcmodel.runtime import Runtime
from rcmodel.runtime.active_learning import select_queries
from rcmodel.runtime.samples import create_unlabeled_samples
from rcmodel.training.feature_synthesis import reconstruct_directions

SHIFTS = {
    "none": lambda images: images,
    "exposure": lambda images: images / 4,
    "blur": BLUR.transform,
    "noise": NOISE.transform,
    "haze": HAZE.transform,
}
MAX_COST = 0.02  # at which the peers are compared
NEW_FRACTION, QUERY_COUNT, REQUIRED_COUNT = 0.05, 20, 10
STREAM_BATCH_SIZE = 32


def draw(items, count, seed):
    return [items[index] for index in np.random.default_rng(seed).permutation(len(items))[:count]]


def compute_mean_recall(is_correct, labels):
    return float(np.mean([is_correct[labels == name].mean() for name in set(labels)]))


def summarize_addition(was_correct, is_correct, labels, name):
    """Return the recall of the class `name`, and the loss in mean recall of the others."""
    is_old = labels != name
    before, after = (compute_mean_recall(mask[is_old], labels[is_old]) for mask in (was_correct, is_correct))
    return float(is_correct[~is_old].mean()), before - after


class Study:
    def __init__(self, options):
        self.options = options
        self.training, self.test = (open_samples(options.data / split).pairs for split in ("train", "test"))
        self.labels = np.array([label for _, label in self.test])
        self.new_classes = options.classes or sorted(set(self.labels.tolist()) - {options.good_class})

    @lru_cache(1)  # noqa: B019 (there is one study)
    def get_model(self, left_out=None):
        path = self.options.work / (f"without-{left_out}.safetensors" if left_out else "all.safetensors")
        if not path.exists():
            pairs = [pair for pair in self.training if pair[1] != left_out]
            with use_sizes(self.get_model().encoder.config) if left_out else nullcontext():
                settings = {"device": self.options.device, "flips": False, "colour": False}  # skips an unused test
                rcmodel.train(pairs, path, weights=self.options.weights, **settings)
        return rcmodel.load(path, device=self.options.device)

    @lru_cache(1)  # noqa: B019
    def get_test_pixels(self, size):
        return self.read_pixels([path for path, _ in self.test], size)

    @lru_cache(1)  # noqa: B019
    def get_test_features(self, model):
        return Predictor(model).compute_features([self.get_test_pixels(model.encoder.config.source_size)])

    def read_pixels(self, paths, size):
        return torch.cat([batch.pixels for batch in load_batches(paths, size)])

    def draw_images(self, name, count, seed):
        return draw([path for path, label in self.training if label == name], count, seed)

    @torch.no_grad()
    def judge(self, model, features, labels):
        """Return the masks of the images whose nearest class is right, that are answered rightly, and wrongly."""
        judgement = model.judge(features)
        is_nearest = np.array(model.classes)[judgement.nearest[:, 0].cpu()] == labels
        is_answered = (judgement.level == 0).cpu().numpy()
        return is_nearest, is_answered & is_nearest, is_answered & ~is_nearest

    def measure_full_model(self, name):
        _, is_answered, is_wrong = self.judge(model := self.get_model(), self.get_test_features(model), self.labels)
        return {
            "answered": is_answered[self.labels == name].mean(),
            "mean answered": compute_mean_recall(is_answered, self.labels),
            "others silently wrong": is_wrong[self.labels != name].mean(),
        }

    def measure_class(self, name, count, seed):
        model, paths, labels = self.get_model(name), self.draw_images(name, count, seed), self.labels
        runtime, features = Runtime(model), self.get_test_features(model)
        runtime.teach(paths, [name] * len(paths))
        events = runtime.settle(complete=True)
        before, after = (self.judge(each, features, labels) for each in (model, runtime.model))
        result = {"added": name in runtime.classes, "mean answered": compute_mean_recall(after[1], labels)}
        result["answered"], result["cost"] = summarize_addition(before[1], after[1], labels, name)
        result["nearest"], result["nearest cost"] = summarize_addition(before[0], after[0], labels, name)
        result["others silently wrong, before"] = before[2][labels != name].mean()
        result["others silently wrong"] = after[2][labels != name].mean()
        for row in (row for event in events for row in event.details.get("recalls", ()) if row["class"] == name):
            result["printed"] = row["after"]
            result["within printed interval"] = row["interval"][0] <= result["answered"] <= row["interval"][1]
        return result

    @torch.no_grad()
    def measure_heads(self, name, count, seed):
        """The peers reject nothing. Their setting, and their offset for `MAX_COST`, are the best on the test images."""
        model, labels, result = self.get_model(name), self.labels, {}
        new = Predictor(model).compute_features([read_all_images(self.draw_images(name, count, seed), model).pixels])
        # The familiarity bank holds more of the training images than the replay file does.
        old = reconstruct_directions(model.familiarity) * model.get_replay_features()[0].norm(dim=1).mean().item()
        targets = torch.cat(
            [model.head.classify(old).argmax(1), torch.full((len(new),), len(model.classes)).to(model.device)]
        )
        classes = np.array([*model.classes, name])[targets.unique().cpu()]
        for peer, score in HEADS.items():
            natural, tuned = [], []
            for scores in score(
                torch.cat([old, new]), targets.unique(return_inverse=True)[1], self.get_test_features(model)
            ):
                best, nearest = (column.cpu().numpy() for column in scores[:, :-1].max(1))
                margins, was_correct = scores[:, -1].cpu().numpy() - best, classes[nearest] == labels
                offsets = [0, *np.sort(margins[was_correct])[-60:]]
                masks = (np.where(margins > offset, labels == name, was_correct) for offset in offsets)
                points = [summarize_addition(was_correct, mask, labels, name) for mask in masks]
                natural.append(points[0])
                tuned += [recall for recall, cost in points if cost <= MAX_COST]
            result[f"{peer}: nearest"], result[f"{peer}: cost"] = max(
                natural, key=lambda point: point[0] - 5 * point[1]
            )
            result[f"{peer}: nearest at {MAX_COST:.0%}"] = max(tuned)
        return result

    @lru_cache(1)  # noqa: B019
    def get_network(self, name):
        options, pairs = self.options, [pair for pair in self.training if pair[1] != name]
        settings = {"device": options.device, "size": options.network_size, "epochs": options.network_epochs}
        return train_softmax_baseline(pairs, weights=options.network_weights, **settings).eval()

    def measure_network(self, name, count, seed):
        """A softmax ResNet-18, fine-tuned on the new images and 100 of each other class."""
        torch.manual_seed(seed)
        baseline, pairs = self.get_network(name), draw([pair for pair in self.training if pair[1] != name], None, seed)
        pairs = [pairs[row] for row in sample_round_robin([pair[1] for pair in pairs], 100 * len(baseline.classes))]
        pairs += [(path, name) for path in self.draw_images(name, count, seed)]
        classes, size = [*baseline.classes, name], baseline.encoder.config.source_size
        pixels, labels = (
            self.read_pixels([p for p, _ in pairs], size),
            torch.tensor([classes.index(c) for _, c in pairs]),
        )
        network = fine_tune_baseline(baseline, pixels, labels, self.options.network_steps, 1e-4)
        with torch.no_grad():
            batches = to_float(self.get_test_pixels(size).to(network.head.weight.device)).split(32)
            nearest = [torch.cat([each(batch).argmax(1) for batch in batches]).cpu() for each in (baseline, network)]
        masks = (np.array(classes)[indices] == self.labels for indices in nearest)
        return dict(zip(("nearest", "cost"), summarize_addition(*masks, self.labels, name), strict=True))

    @torch.no_grad()
    def measure_queries(self, name, seed):
        """The stream is the test images of the known classes, and `NEW_FRACTION` of images of the class `name`."""
        model, is_known = self.get_model(name), torch.from_numpy(self.labels != name)
        paths = self.draw_images(name, round(int(is_known.sum()) * NEW_FRACTION / (1 - NEW_FRACTION)), seed)
        new = read_all_images(paths, model).pixels
        pixels = torch.cat([self.get_test_pixels(model.encoder.config.source_size)[is_known], new])
        features = torch.cat([self.get_test_features(model)[is_known], Predictor(model).compute_features([new])])
        labels = np.array([*self.labels[is_known], *[name] * len(new)])
        samples = create_unlabeled_samples(range(len(labels)), pixels, model.classes, model.judge(features))
        samples = draw(samples, None, seed)
        queries, ranking = (select_queries(model, samples, count) for count in (QUERY_COUNT, len(samples)))
        members = [labels[list(ids)] for ids in {query.similar_ids for query in queries} if len(ids) > 1]
        return {
            "new among the first 20": np.mean([labels[query.id] == name for query in queries]),
            "labels for 10 new images": np.flatnonzero([labels[q.id] == name for q in ranking])[REQUIRED_COUNT - 1] + 1,
            "labels for 10, at random": REQUIRED_COUNT * (len(labels) + 1) / (len(new) + 1),
            "images in clusters": sum(map(len, members)),
            "clusters": len(members),
            "of their cluster's majority": sum(max(Counter(each).values()) for each in members),
        }

    @lru_cache(1)  # noqa: B019
    def get_shifted_pixels(self, shift):
        torch.manual_seed(0)
        chunks = self.get_test_pixels(self.get_model().encoder.config.source_size).split(16)
        return torch.cat([(255 * SHIFTS[shift](to_float(chunk))).round().byte() for chunk in chunks])

    def measure_shift(self, shift, is_one_class, seed):
        """Stream the shifted test images without labels, then score the updated model on them and on unshifted ones.

        A class has too few test images for a stream, so one of a single class is filled up with mirror images.
        """
        model, pixels, labels = self.get_model(), self.get_shifted_pixels(shift), self.labels
        if is_one_class:
            name = Counter(labels).most_common()[seed % 3][0]
            pixels = torch.cat([pixels[labels == name], pixels[labels == name].flip(2, 3)])
            labels = np.full(len(pixels), name)
        runtime, rows, result = Runtime(model), torch.tensor(draw(range(len(pixels)), 500, seed)), {}
        for batch in rows.split(STREAM_BATCH_SIZE):
            runtime.judge(pixels[batch])
            runtime.settle()
        features = Predictor(model).compute_features([pixels])
        for key, each in (("before", model), ("after", runtime.model)):
            outcomes = zip(("accuracy", "answered", "silently wrong"), self.judge(each, features, labels), strict=True)
            result |= {f"{outcome}, {key}": mask.mean() for outcome, mask in outcomes}
            result[f"unshifted answered, {key}"] = self.judge(each, self.get_test_features(model), self.labels)[
                1
            ].mean()
        return result | {"updated": runtime.version > 0}

    def measure_tent(self, shift, learning_rate, seed):
        """Tent adapts online, so it is scored on the second half of its stream."""
        model, rows = self.get_model(), draw(range(len(self.labels)), self.options.tent_images, seed)
        pixels, half = self.get_shifted_pixels(shift)[rows], len(rows) // 2
        nearest = np.array(model.classes)[run_tent(model, pixels, learning_rate)]
        before = self.judge(model, Predictor(model).compute_features([pixels[half:]]), self.labels[rows[half:]])[0]
        return {"accuracy, before": before.mean(), "accuracy, after": (nearest == self.labels[rows])[half:].mean()}

    def measure_attack(self, kind, seed):
        options = self.options
        path = options.work / f"attack-{kind}-{seed}.safetensors"
        if not path.exists():
            settings = (
                {"adversarial": options.adversarial, "epochs": options.attack_epochs} if kind == "hardened" else {}
            )
            settings |= {"size": options.attack_size, "device": options.device, "seed": seed, "recipe": "frozen"}
            rcmodel.train(draw(self.training, options.attack_training, seed), path, weights=options.weights, **settings)
        model = rcmodel.load(path, device=options.device)
        accuracy = self.judge(model, self.get_test_features(model), self.labels)[0].mean()
        return {"accuracy on all test images": accuracy} | measure_robust_accuracy(model.requires_grad_(False), options)

    def list_jobs(self, part):
        """Yield each job's row in the summary, its method and its arguments. Jobs of one model are consecutive."""
        seeds, counts = self.options.seeds, self.options.counts
        for name in self.new_classes:
            methods = {"classes": self.measure_class, "heads": self.measure_heads, "network": self.measure_network}
            if part in methods:
                yield from ((f"{n} images", methods[part], (name, n, seed)) for n in counts for seed in seeds)
            elif part == "queries":
                yield from (("5% of the stream", self.measure_queries, (name, seed)) for seed in seeds)
            elif part == "all":
                yield "trained on everything", self.measure_full_model, (name,)
        for shift in self.options.shifts:
            for seed in seeds:
                if part == "shift":
                    yield shift, self.measure_shift, (shift, False, seed)
                    if shift in self.options.one_class_shifts:
                        yield f"{shift}, one class", self.measure_shift, (shift, True, seed)
                elif part == "tent":
                    yield from ((f"{shift}, {r}", self.measure_tent, (shift, r, seed)) for r in self.options.tent_rates)
        if part == "attack":
            for kind in self.options.attack_models:
                yield from ((kind, self.measure_attack, (kind, seed)) for seed in seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = "all", "classes", "queries", "heads", "shift", "tent", "network", "attack"
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:4])
    parser.add_argument("--good-class", help="a class that is never left out")
    parser.add_argument("--classes", nargs="+", help="leave out only these")
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 30])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=list(SHIFTS))
    parser.add_argument("--one-class-shifts", nargs="*", choices=SHIFTS, default=["none", "noise"])
    parser.add_argument("--tent-images", type=int, default=500)
    parser.add_argument("--tent-rates", type=float, nargs="+", default=[1e-4, 1e-3])
    parser.add_argument("--network-size", type=int)
    parser.add_argument("--network-epochs", type=int)
    parser.add_argument("--network-steps", type=int, default=100, help="of fine-tuning")
    parser.add_argument("--network-weights", help="a file with the weights of resnet18.tv_in1k")
    parser.add_argument("--adversarial", type=parse_epsilon, default=3 / 255)
    parser.add_argument("--attack-models", nargs="+", choices=["hardened", "plain"], default=["hardened", "plain"])
    parser.add_argument("--attack-size", type=int, help="of the attacked models' input")
    parser.add_argument("--attack-epochs", type=int, help="of hardening")
    parser.add_argument("--attack-training", type=int, help="the number of training images")
    parser.add_argument("--attacked", type=int, default=256, help="the number of test images to attack")
    parser.add_argument("--targets", type=int, default=9, help="of APGD-T")
    parser.add_argument("--queries", type=int, default=5000, help="of the square attack")
    parser.add_argument("--weights", help="a file with the weights of our backbone")
    parser.add_argument("--device")
    options = parser.parse_args()
    keep_freed_memory()
    (options.work / "tokens").mkdir(parents=True, exist_ok=True)
    study = Study(options)
    for part in options.parts:
        summary = defaultdict(lambda: defaultdict(list))
        with nullcontext() if part in ("tent", "attack") else cache_tokens(options.work / "tokens"):
            for row, measure, arguments in study.list_jobs(part):
                result_path = options.work / f"{'-'.join(map(str, [part, *arguments]))}.json"
                if not result_path.exists():
                    result = {key: float(value) for key, value in measure(*arguments).items()}
                    with atomic_path(result_path) as partial_path:
                        partial_path.write_text(json.dumps(result))
                for key, value in json.loads(result_path.read_text()).items():
                    summary[row][key].append(value)
        for row, columns in summary.items():
            print(
                f"{part}, {row}:",
                "; ".join(f"{key} {np.mean(values):.3f}" for key, values in columns.items()),
                flush=True,
            )


if __name__ == "__main__":
    main()

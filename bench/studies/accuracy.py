"""Accuracy, rejection and unknown-image detection, beside the softmax baseline; with --adversarial, AutoAttack too.

    python bench/studies/accuracy.py cifar10 --unknown cifar100/test --work runs/cifar10

DATA holds train/, test/ and hierarchy.yaml. Each result is a JSON file in --work, and is not computed again.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import torch
from torch.nn.functional import normalize

import rcmodel
from rcmodel.acceleration import choose_fast_dtype, create_fast_copy, keep_freed_memory
from rcmodel.assessment.adapters.softmax_baseline import train_softmax_baseline
from rcmodel.assessment.metrics import auroc
from rcmodel.data import list_images, load_batches, open_samples, to_float
from rcmodel.io.files import atomic_path


def load_pixels(paths, model):
    return torch.cat([batch.pixels for batch in load_batches(paths, model.encoder.config.source_size)])


def load_labeled(directory, model, count=None):
    pairs = open_samples(directory).pairs
    paths, names = zip(*pairs[:: len(pairs) // (count or len(pairs))], strict=True)
    return load_pixels(paths, model), torch.tensor(model.hierarchy.indices(names))


@torch.no_grad()
def score_baseline(baseline, options):
    def compute_features(pixels):
        return torch.cat(
            [baseline.encoder(to_float(part.to(baseline.head.weight.device))) for part in pixels.split(250)]
        )

    pixels, labels = load_labeled(options.data / "test", baseline)
    known = compute_features(pixels)
    result = {"accuracy": (baseline.head(known).argmax(1).cpu() == labels).double().mean().item()}
    if options.unknown:
        unknown = compute_features(load_pixels(list_images(options.unknown), baseline))
        bank = normalize(compute_features(load_labeled(options.data / "train", baseline)[0]))

        def create_neighbour_score(k):
            return lambda f: torch.cat([(normalize(part) @ bank.T).topk(k).values[:, -1] for part in f.split(1000)])

        scores = {
            "max-softmax": lambda f: baseline.head(f).double().log_softmax(1).amax(1),
            "energy": lambda f: baseline.head(f).logsumexp(1),
            **{f"neighbour {k}": create_neighbour_score(k) for k in (1, 10, 50)},
        }
        result["auroc"] = {name: auroc(score(known), score(unknown)) for name, score in scores.items()}
    return result


def score_ours(model, options):
    evaluation = rcmodel.evaluate(model, options.data / "test", options.unknown)
    keys = "accuracy", "criterion", "rejected", "accepted_wrong", "auroc", "unknown_rejected"
    return {key: getattr(evaluation, key) for key in keys} | {"levels": [vars(level) for level in evaluation.levels]}


@torch.no_grad()
def measure_robust_accuracy(model, options):
    """Top-1 accuracy after each attack in turn, each on the images that are still correct, as in AutoAttack.

    The attacks search on a fast copy. An image is broken if that copy or the model misclassifies it.
    """
    import torchattacks

    device, epsilon = next(model.parameters()).device, options.adversarial
    pixels, labels = load_labeled(options.data / "test", model, options.attacked)
    images, labels = to_float(pixels.to(device)).contiguous(), labels.to(device)
    fast, common = create_fast_copy(model, images, choose_fast_dtype(device)), {"eps": epsilon, "seed": 0}
    attacks = {
        "clean": lambda x, y: x,
        "APGD-CE": torchattacks.APGD(fast, steps=100, **common),
        "APGD-T": torchattacks.APGDT(fast, steps=100, n_classes=min(options.targets + 1, len(model.classes)), **common),
        "Square": torchattacks.Square(fast, n_queries=options.queries, **common),
        "our PGD-50": lambda x, y: (
            rcmodel.attacks.pgd(model, x, y, epsilon, steps=50, aim_accepted=False, seed=0).images
        ),
    }
    count, result = len(labels), {}
    for name, attack in attacks.items():
        with torch.enable_grad():
            attacked = torch.cat([attack(x, y) for x, y in zip(images.split(125), labels.split(125), strict=True)])
        is_correct = (model(attacked).argmax(1) == labels) & (fast(attacked).argmax(1) == labels)
        images, labels = images[is_correct], labels[is_correct]
        result[name] = len(labels) / count
        print(name, result[name], flush=True)
    return result | {"images": count}


def run_head(head, options):
    settings = {name: getattr(options, name) for name in ("epochs", "size", "seed", "device", "weights", "adversarial")}
    settings["hierarchy"] = options.data / "hierarchy.yaml"
    path, start = options.work / f"ours-{options.seed}.safetensors", time.perf_counter()
    result = {}
    if head == "ours" and (options.model or path.exists()):
        model = rcmodel.load(options.model or path, device=options.device)
    else:
        data = options.data / "train"
        model = rcmodel.train(data, path, **settings) if head == "ours" else train_softmax_baseline(data, **settings)
        result = {
            "seconds": time.perf_counter() - start,
            "peak_kib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        }
    result |= (score_ours if head == "ours" else score_baseline)(model, options)
    if options.adversarial:
        print(head, json.dumps(result), flush=True)
        result["robust"] = measure_robust_accuracy(model.requires_grad_(False), options)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--unknown", type=Path)
    parser.add_argument("--heads", nargs="+", choices=["ours", "softmax"], default=["ours", "softmax"])
    parser.add_argument("--model", type=Path, help="score this as ours, and train none")
    parser.add_argument("--adversarial", type=rcmodel.attacks.parse_epsilon)
    parser.add_argument("--attacked", type=int, default=500, help="test images to attack")
    parser.add_argument("--targets", type=int, default=9, help="wrong classes that targeted APGD tries")
    parser.add_argument("--queries", type=int, default=5000, help="of the Square attack")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--size", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    parser.add_argument("--weights")
    options = parser.parse_args()
    keep_freed_memory()
    for head in options.heads:
        result_path = options.work / f"{head}-{options.seed}.json"
        if not result_path.exists():
            result = run_head(head, options)
            with atomic_path(result_path) as partial_path:
                partial_path.write_text(json.dumps(result))
        print(options.data.name, head, f"seed {options.seed}", result_path.read_text(), flush=True)


if __name__ == "__main__":
    main()

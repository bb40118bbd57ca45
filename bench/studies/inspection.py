"""Default `rcmodel train` on photographs, against a timm fine-tuning script and anomalib's PatchCore.

    python bench/studies/inspection.py tiles --work runs/tiles --methods ours timm
    python bench/studies/inspection.py tiles --work runs/tiles --methods ours-good-only patchcore --good-class free
    python bench/studies/inspection.py trashnet --work runs/trashnet --methods ours timm

DATA holds train/ and test/, and optionally masks/ with a PNG for each defective image. `patchcore` needs anomalib.
Each result is a JSON file in --work, and is not computed again. `seconds` covers training, including decoding.
"""

import argparse
import json
import resource
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from sklearn.metrics import accuracy_score, balanced_accuracy_score, recall_score, roc_auc_score
from torch.nn import functional
from torchvision.transforms import v2

import rcmodel
from rcmodel.acceleration import choose_device, choose_fast_dtype, keep_freed_memory
from rcmodel.data import compute_balanced_weights, load_batches, open_samples, to_float
from rcmodel.io.files import atomic_path

PEAK_TOLERANCE = 0.04  # of the longer side
NORMALIZE = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
BATCH_SIZE = 32


def load_pixels(pairs, side):
    return torch.cat([batch.pixels for batch in load_batches([path for path, _ in pairs], (side, side))])


def score_classes(labels, predicted):
    classes = sorted(set(labels))
    return {
        "accuracy": accuracy_score(labels, predicted),
        "mean_recall": balanced_accuracy_score(labels, predicted),
        "recall": dict(zip(classes, recall_score(labels, predicted, labels=classes, average=None), strict=True)),
    }


def score_peaks(predictions, data):
    """Return the fraction of the images with a non-empty mask whose peak is within PEAK_TOLERANCE of it."""
    hits = []
    for prediction in predictions:
        path = Path(prediction.path)
        mask_path = data / "masks" / path.parent.name / f"{path.stem}.png"
        if mask_path.exists() and (mask := np.array(Image.open(mask_path).convert("L")) > 127).any():
            x, y = prediction.peak
            hits.append(distance_transform_edt(~mask)[y, x] <= PEAK_TOLERANCE * max(mask.shape))
    return {"peak_on_defect": float(np.mean(hits)), "mask_count": len(hits)} if hits else {}


def train_and_predict(name, training, test, options):
    start_time = time.perf_counter()
    if options.model:
        model = rcmodel.load(options.model, device=options.device)
    else:
        settings = {"seed": options.seed, "device": options.device, "max_error": options.max_error}
        model = rcmodel.train(training, options.work / f"{name}.safetensors", weights=options.weights, **settings)
    result = {"seconds": time.perf_counter() - start_time, "expected": model.expected.to_json()}
    result["peak_kib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    predictions = rcmodel.predict(model, [path for path, _ in test], heatmaps=options.work / f"{name}-heatmaps")
    return predictions, result | score_peaks(predictions, options.data)


def run_ours(training, test, options):
    predictions, result = train_and_predict("ours", training, test, options)
    labels = [label for _, label in test]
    is_answered = np.array([prediction.level == 0 for prediction in predictions])
    is_wrong = np.array([prediction.nearest for prediction in predictions]) != np.array(labels)
    result |= {
        "rejected": 1 - is_answered.mean(),
        "silently_wrong": (is_answered & is_wrong).mean(),
        "answered_wrong": is_wrong[is_answered].mean(),
        "mean_probability": np.mean([prediction.probability for prediction in predictions]),
    }
    return result | score_classes(labels, [prediction.nearest for prediction in predictions])


def run_ours_good_only(training, test, options):
    good_pairs = [pair for pair in training if pair[1] == options.good_class]
    predictions, result = train_and_predict("ours-good-only", good_pairs, test, options)
    is_good = np.array([label == options.good_class for _, label in test])
    is_rejected = np.array([prediction.label is None for prediction in predictions])
    return result | {
        "auroc": roc_auc_score(is_good, [prediction.confidence for prediction in predictions]),
        "good_rejected": is_rejected[is_good].mean(),
        "defects_rejected": is_rejected[~is_good].mean(),
    }


def run_timm(training, test, options):
    """Fine-tune with AdamW in one cycle, on class-balanced batches of images that are decoded once.

    With several --learning-rates, the best test result is reported, which favours this script.
    """
    device, classes = choose_device(options.device), sorted({label for _, label in training})
    dtype = choose_fast_dtype(device)
    source = {"pretrained_cfg_overlay": {"file": options.timm_weights}} if options.timm_weights else {}
    augment = v2.Compose(
        [
            v2.RandomResizedCrop(options.timm_size, (0.8, 1), (0.9, 1.1)),
            v2.RandomHorizontalFlip(),
            v2.RandomVerticalFlip(),
            v2.ColorJitter(0.2, 0.2),
        ]
    )

    def compute_logits(network, pixels):
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return network(NORMALIZE(to_float(pixels.to(device))).contiguous(memory_format=torch.channels_last)).float()

    results = []
    for learning_rate in options.learning_rates:
        torch.manual_seed(options.seed)
        start_time = time.perf_counter()
        pixels = load_pixels(training, options.timm_size)
        labels = torch.tensor([classes.index(label) for _, label in training])
        network = timm.create_model(options.timm_backbone, pretrained=True, num_classes=0, **source)
        network.reset_classifier(len(classes))
        network.to(device, memory_format=torch.channels_last)
        step_count = options.epochs * -(-len(labels) // BATCH_SIZE)
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, total_steps=step_count)
        batches = torch.multinomial(compute_balanced_weights(labels), step_count * BATCH_SIZE, True).split(BATCH_SIZE)
        for rows in batches:
            logits = compute_logits(network, torch.stack([augment(image) for image in pixels[rows]]))
            functional.cross_entropy(logits, labels[rows].to(device), label_smoothing=0.1).backward()
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        seconds = time.perf_counter() - start_time
        network.eval().requires_grad_(False)
        chunks = load_pixels(test, options.timm_size).split(BATCH_SIZE)
        predicted = [classes[index] for chunk in chunks for index in compute_logits(network, chunk).argmax(1).tolist()]
        scores = score_classes([label for _, label in test], predicted)
        results.append({"seconds": seconds, "learning_rate": learning_rate} | scores)
    return max(results, key=lambda result: result["mean_recall"])


@torch.no_grad()
def run_patchcore(training, test, options):
    """anomalib's defaults: layers 2 and 3 of a Wide ResNet-50 at 256 px, and 9 neighbours."""
    from anomalib.models.image.patchcore.torch_model import PatchcoreModel

    device, start_time = choose_device(options.device), time.perf_counter()
    torch.manual_seed(options.seed)

    def iterate_batches(pairs):
        return (NORMALIZE(to_float(chunk.to(device))) for chunk in load_pixels(pairs, 256).split(4))

    model = PatchcoreModel(["layer2", "layer3"], options.patchcore_backbone).to(device).train()
    for images in iterate_batches([pair for pair in training if pair[1] == options.good_class]):
        model(images)
    model.subsample_embedding(options.coreset_fraction)
    seconds = time.perf_counter() - start_time
    model.eval()
    scores = torch.cat([model(images).pred_score.flatten().cpu() for images in iterate_batches(test)])
    return {"seconds": seconds, "auroc": roc_auc_score([label != options.good_class for _, label in test], scores)}


METHODS = {"ours": run_ours, "timm": run_timm, "ours-good-only": run_ours_good_only, "patchcore": run_patchcore}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["ours", "timm"])
    parser.add_argument("--good-class", default="free")
    parser.add_argument("--model", type=Path, help="score this model as ours instead of training one")
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--weights", help="a file with the weights of our backbone")
    parser.add_argument("--timm-backbone", default="resnet18.tv_in1k")
    parser.add_argument("--timm-weights", help="a file with the weights of --timm-backbone")
    parser.add_argument("--timm-size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=20, help="of the timm script")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[3e-4, 1e-3])
    parser.add_argument("--patchcore-backbone", default="wide_resnet50_2")
    parser.add_argument("--coreset-fraction", type=float, default=0.1, help="anomalib's default takes hours on a CPU")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device")
    options = parser.parse_args()
    keep_freed_memory()
    training, test = (open_samples(options.data / split).pairs for split in ("train", "test"))
    for method in options.methods:
        result_path = options.work / f"{method}-{options.seed}.json"
        if not result_path.exists():
            result = METHODS[method](training, test, options)
            with atomic_path(result_path) as partial_path:
                partial_path.write_text(json.dumps(result))
        print(options.data.name, method, f"seed {options.seed}", result_path.read_text(), flush=True)


if __name__ == "__main__":
    main()

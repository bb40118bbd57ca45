"""The fine-tuning script that `rcmodel train` has to beat: timm, a DataLoader, AdamW and one cycle.

    python bench/studies/baseline_training.py cifar10 --epochs 2 --tuned
    python bench/studies/baseline_training.py cifar10 --epochs 2 --steps 20    # only to time it

It prints the processor time of the whole schedule, extrapolated if it stops early, and else the test accuracy too.
"""

import argparse
import json
import time
from itertools import chain, islice, repeat
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from rcmodel.acceleration import keep_freed_memory
from rcmodel.model import DEFAULT_BACKBONE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--size", type=int, default=96)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    parser.add_argument("--tuned", action="store_true", help="bf16 and channels-last")
    parser.add_argument("--steps", type=int, help="stop after this many steps")
    options = parser.parse_args()
    keep_freed_memory()
    torch.manual_seed(0)
    layout = torch.channels_last if options.tuned else torch.contiguous_format
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    preprocessing = [transforms.Resize(options.size), transforms.ToTensor(), normalise]
    augmented = [
        transforms.RandomCrop(32, 2, padding_mode="reflect"),
        transforms.RandomHorizontalFlip(),
        *preprocessing,
    ]
    train = datasets.ImageFolder(options.data / "train", transforms.Compose(augmented))
    loader = DataLoader(train, 128, shuffle=True, drop_last=True)
    network = timm.create_model(DEFAULT_BACKBONE, pretrained=True, num_classes=len(train.classes)).to(
        memory_format=layout
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    steps = options.epochs * len(loader)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, options.learning_rate, total_steps=steps, pct_start=0.1)

    def compute_logits(images):
        with torch.autocast("cpu", torch.bfloat16, enabled=options.tuned):
            return network(images.to(memory_format=layout)).float()

    start_time = time.process_time()
    for images, labels in islice(chain.from_iterable(repeat(loader, options.epochs)), options.steps):
        torch.nn.functional.cross_entropy(compute_logits(images), labels).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
    result = {"seconds": (time.process_time() - start_time) * steps / (options.steps or steps)}
    if not options.steps:
        network.eval().requires_grad_(False)
        test = datasets.ImageFolder(options.data / "test", transforms.Compose(preprocessing))
        result["accuracy"] = sum(int((compute_logits(x).argmax(1) == y).sum()) for x, y in DataLoader(test, 128)) / len(
            test
        )
    print(json.dumps(result))


if __name__ == "__main__":
    main()

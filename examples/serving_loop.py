"""A serving loop that detects a new class, exchanged labels and flipped bits without being told of them."""

import tempfile
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import rckernels
import rcmodel
from rcmodel.runtime import Runtime, RuntimeSettings

BATCH_SIZE = 50

digits = load_digits()
order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
images, targets = torch.tensor(digits.images).float()[order, None] / 16, torch.tensor(digits.target)[order]

training_rows = (targets[:900] != 9).nonzero()[:, 0]
model = rcmodel.train((images[training_rows], targets[training_rows]), backbone="tiny", flips=False, epochs=6)
runtime = Runtime(model, RuntimeSettings(batch_size=32))

for batch_index, start in enumerate(range(900, len(images) - BATCH_SIZE, BATCH_SIZE)):
    rule = {1: 7, 7: 1} if batch_index >= 7 else {}
    if batch_index == 14:
        rckernels.flip_random_bits_(runtime.serving.head.projection.weight.data, 5, seed=0)

    ids = range(start, start + BATCH_SIZE)
    predictions = runtime.predict(images[ids], ids)

    # The labels arrive afterwards, by id. In a real service, `with runtime.background():` runs the updates.
    labels = [str(rule.get(digit, digit)) for digit in targets[ids].tolist()]
    runtime.label(ids, labels)
    correct_count = sum(prediction.nearest == label for prediction, label in zip(predictions, labels, strict=True))
    print(f"batch {batch_index:2}: {correct_count / BATCH_SIZE:4.0%} correct")
    for event in runtime.update():
        print(f"  {event.kind}: {event.message}")

with tempfile.TemporaryDirectory() as directory:
    runtime.save(Path(directory) / "state.safetensors")
    print("Resumed with the classes", *Runtime.load(Path(directory) / "state.safetensors").classes)

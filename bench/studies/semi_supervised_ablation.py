"""What each unlabeled term of eq 32 adds after a shift in the images. Prints a JSON line for each variant.

    python bench/studies/semi_supervised_ablation.py MODEL cifar10/train --first 3500

Every variant fine-tunes for the same number of steps on the replay file, `--labeled` shifted images a class, and the
same unlabeled ones. "images only" passes those through the batch norm and adds no loss for them. `--first` is the
number of files of each class that the model was trained on; the last `--test-images` measure it.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch
from torchvision.transforms.functional import gaussian_blur

import rcmodel
from rcmodel.acceleration import keep_freed_memory
from rcmodel.data import list_images, load_batches, to_float, to_pixels
from rcmodel.inference import Predictor
from rcmodel.runtime import Runtime, RuntimeSettings
from rcmodel.runtime.tasks import TrainingTask
from rcmodel.training.semi_supervised import UnlabeledWeights

SHIFTS = {
    "blur": lambda images: gaussian_blur(images, 5, 1.0),
    "noise": lambda images: images + 0.12 * torch.randn(images.shape, generator=torch.Generator().manual_seed(0)),
}
NONE, PAPER = UnlabeledWeights(0, 0, 0, 0), UnlabeledWeights()
QUARTER = {"unlabeled_share": 0.25}
VARIANTS = {
    "no unlabeled images": {"unlabeled_share": 0},
    "images only": {"unlabeled": NONE, **QUARTER},
    **{term: {"unlabeled": replace(NONE, **{term: weight}), **QUARTER} for term, weight in vars(PAPER).items()},
    "paper": {"unlabeled": PAPER, **QUARTER},
    "default": {},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--first", type=int, default=3500)
    parser.add_argument("--labeled", type=int, default=0)
    parser.add_argument("--unlabeled", type=int, default=100, help="of each class")
    parser.add_argument("--test-images", type=int, default=100, help="of each class")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--shifts", nargs="*", choices=SHIFTS, default=["blur"])
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--device")
    options = parser.parse_args()
    keep_freed_memory()
    model = rcmodel.load(options.model, device=options.device)
    classes = model.classes

    def read_images(start, stop):
        files = [file for name in classes for file in list(list_images(options.data / name))[start:stop]]
        return torch.cat([batch.pixels for batch in load_batches(files, model.encoder.config.source_size)])

    @torch.no_grad()
    def accuracy(found, images):
        nearest = found.judge(Predictor(found).compute_features([images])).nearest[:, 0].cpu()
        return round(
            (nearest == torch.arange(len(classes)).repeat_interleave(options.test_images)).double().mean().item(), 4
        )

    clean, middle = read_images(-options.test_images, None), options.first + options.labeled
    for shift in options.shifts:

        def shifted(pixels, shift=shift):
            return to_pixels(SHIFTS[shift](to_float(pixels)).clamp(0, 1))

        def report(variant, found, seed=None, shift=shift):
            scores = {"shifted": accuracy(found, shifted(clean)), "clean": accuracy(found, clean)}
            print(json.dumps({"shift": shift, "variant": variant, "seed": seed, **scores}), flush=True)

        pool = shifted(read_images(middle, middle + options.unlabeled))
        report("not adapted", model)
        for variant in options.variants:
            for seed in range(options.seeds):
                runtime = Runtime(model, RuntimeSettings(seed=seed, unlabeled_images=len(pool), **VARIANTS[variant]))
                if options.labeled:
                    names = [name for name in classes for _ in range(options.labeled)]
                    runtime.teach(shifted(read_images(options.first, middle)), names)
                runtime.judge(pool)
                action = runtime._controller.policy.create_training_action(TrainingTask("shift", 0))
                action.train(action.context.split_samples()[0], options.steps)
                report(variant, action.create_candidate().model, seed)


if __name__ == "__main__":
    main()

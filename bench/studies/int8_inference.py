"""The int8 path of a photograph model: its agreement with float32, and a campaign of single bit flips.

python bench/studies/int8_inference.py MODEL TEST_DIRECTORY [--trials 10000] [--images N]
"""

import argparse
import logging
import random
from collections import Counter
from pathlib import Path

import torch

import rckernels
import rcmodel
from rckernels.int8 import AccumulatorFault, CheckedLayer, ChecksumError, Int8Linear
from rcmodel.data import list_images, load_batches
from rcmodel.inference import Predictor
from rcmodel.inference.precision import find_close_decisions
from rcmodel.model.int8_encoder import get_int8_encoder

TRIALS_PER_IMAGE = 1000
FULL_TRIAL_INTERVAL = 100  # one in so many trials also runs the whole model, with its repair


def print_agreement(model, pixels, labels):
    exact, default = (Predictor(model, precision=name).judge(pixels) for name in ("fp32", None))
    unrepeated = model.judge(Predictor(model).compute_features([pixels]))
    close_count = find_close_decisions(model, unrepeated, model.encoder.int8_margins).sum()
    print(f"{len(pixels)} images, of which {close_count} are repeated; {model.encoder.int8_margins}")
    for name, judgement in {"float32": exact, "predict": default, "no repeats": unrepeated}.items():
        is_same = judgement.nearest[:, 0] == exact.nearest[:, 0]
        is_same_answer = (judgement.level == exact.level) & (is_same | (exact.level != 0))
        fractions = (flags.double().mean() for flags in (judgement.nearest[:, 0] == labels, is_same, is_same_answer))
        print("{:<11} accuracy {:.2%}, same nearest class {:.2%}, same answer {:.2%}".format(name, *fractions))


def record_calls(encoder, image):
    """Return the arguments and the output of each integer layer."""
    calls = {}
    layers = [layer for layer in encoder.modules() if isinstance(layer, CheckedLayer)]
    hooks = [layer.register_forward_hook(lambda layer, *call: calls.update({layer: call})) for layer in layers]
    encoder(image / 255)
    for hook in hooks:
        hook.remove()
    return calls


def draw_fault(calls, site, generator):
    """Return a layer and a function that toggles one fault in it, uniform over the bits of `site`."""
    if site == "weight":
        buffers = [(layer, buffer) for layer in calls for buffer in layer.buffers()]
        layer, buffer = generator.choices(buffers, [buffer.nbytes for _, buffer in buffers])[0]
        bits = torch.tensor([generator.randrange(8 * buffer.nbytes)])
        return layer, lambda: rckernels.flip_bits_(buffer, bits)
    shapes = {}
    for layer, (_, output) in calls.items():
        token_count, width = output.shape[1:]
        head_count = 1 if isinstance(layer, Int8Linear) else layer.head_count
        score_count = 0 if isinstance(layer, Int8Linear) else token_count
        shapes[layer] = head_count * token_count, score_count + width // head_count
    layer = generator.choices(list(shapes), [rows * columns for rows, columns in shapes.values()])[0]
    fault = AccumulatorFault(*map(generator.randrange, (*shapes[layer], 32)))
    return layer, lambda: setattr(layer, "pending_fault", fault)


def run_campaign(model, pixels, site, trial_count, generator):
    """A layer whose output is unchanged cannot change the answer, so most trials run the faulty layer alone."""
    outcomes = Counter()
    for trial in range(trial_count):
        if trial % TRIALS_PER_IMAGE == 0:
            image = generator.choice(pixels)[None]
            expected = Predictor(model).compute_features([image])
        if trial % FULL_TRIAL_INTERVAL == 0:
            calls = record_calls(get_int8_encoder(model.encoder, refresh=True), image)
        layer, toggle_fault = draw_fault(calls, site, generator)
        arguments, output = calls[layer]
        toggle_fault()
        try:
            outcomes["masked" if torch.equal(layer(*arguments), output) else "UNDETECTED"] += 1
        except ChecksumError:
            outcomes["detected"] += 1
        toggle_fault()
        layer.pending_fault = None
        if (trial + 1) % FULL_TRIAL_INTERVAL == 0:
            toggle_fault()
            is_exact = torch.equal(Predictor(model).compute_features([image]), expected)
            outcomes["full runs, exact" if is_exact else "WRONG"] += 1
    print(f"{trial_count} {site} flips: {dict(outcomes)}")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directory")
    parser.add_argument("--trials", type=int, default=10_000, help="of each of the two sites")
    parser.add_argument("--images", type=int, help="a random sample; by default all")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # one for each repair
    model, generator = rcmodel.load(arguments.model, replay=False), random.Random(0)
    paths = list(list_images(arguments.directory))
    paths = generator.sample(paths, arguments.images or len(paths))
    batches = load_batches(paths, model.encoder.config.source_size, pixel_format=model.pixel_format)
    pixels = torch.cat([batch.pixels for batch in batches])
    print_agreement(model, pixels, torch.tensor([model.classes.index(Path(path).parent.name) for path in paths]))
    for site in ("weight", "accumulator") if arguments.trials else ():
        run_campaign(model, pixels, site, arguments.trials, generator)


if __name__ == "__main__":
    main()

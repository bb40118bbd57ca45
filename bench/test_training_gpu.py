"""One training step with augmentation on a GPU, from uint8 images in host memory, against a plain timm loop."""

import pytest
import timm
import torch
from torch.nn import functional

from rcmodel.data import Hierarchy
from rcmodel.model import Classifier, Encoder, EncoderConfig
from rcmodel.training.augment import Augmentation
from rcmodel.training.loop import BatchTrainer, run_deterministically
from rcmodel.training.losses import LossSettings, PrototypeObjective
from rcmodel.training.step import Step

pytestmark = pytest.mark.gpu

# The backbone, the batch size, the stored side and the backbone's input side.
CASES = [("resnet18", 128, 32, 96), ("resnet18", 32, 224, 224), ("resnet50", 128, 32, 96)]
CLASS_COUNT, STEP_COUNT = 10, 10
MEAN, STD = (0.5,) * 3, (0.25,) * 3


def create_our_step(name, source_side, input_side):
    config = EncoderConfig(name, (source_side,) * 2, (input_side,) * 2, MEAN, STD)
    hierarchy = Hierarchy.from_classes([str(index) for index in range(CLASS_COUNT)], None)
    model = Classifier(Encoder(config, timm.create_model(name, num_classes=0)), hierarchy, 128).cuda()
    trainer = BatchTrainer(Step(PrototypeObjective(model, LossSettings()).train(), 1e-3), Augmentation(), True)
    generator = torch.Generator().manual_seed(0)
    return lambda pixels, labels: trainer(pixels, labels, 1.0, generator)


def create_plain_step(name, source_side, input_side):
    """bfloat16, channels-last, fused AdamW, cuDNN's autotuner, and one flip and shift for the whole batch."""
    model = timm.create_model(name, num_classes=CLASS_COUNT).to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = True, False

    def run_step(pixels, labels):
        images = (pixels.to("cuda", non_blocking=True) / 255 - MEAN[0]) / STD[0]
        images = (images.flip(3) if torch.rand(()) < 0.5 else images).roll(torch.randint(-2, 3, (2,)).tolist(), (2, 3))
        images = images.contiguous(memory_format=torch.channels_last)
        if input_side != source_side:
            images = functional.interpolate(images, input_side, mode="bilinear")
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(images), labels.to("cuda", non_blocking=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return run_step


@pytest.mark.parametrize("implementation", ["ours", "plain timm loop"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_training_step(compare_timing, case, implementation):
    name, batch_size, source_side, input_side = case
    pixels = torch.randint(256, (batch_size, source_side, source_side, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    labels, is_ours = torch.arange(batch_size) % CLASS_COUNT, implementation == "ours"
    if not is_ours:  # as a DataLoader's workers would
        pixels, labels = pixels.pin_memory(), labels.pin_memory()
    with run_deterministically(torch.device("cuda", 0)):
        run_step = (create_our_step if is_ours else create_plain_step)(name, source_side, input_side)

        def run_steps():
            return [run_step(pixels, labels) for _ in range(STEP_COUNT)][-1].item()

        work = f"{STEP_COUNT} training steps, {name}, {batch_size} x {input_side} px"
        assert compare_timing(work, implementation, run_steps, target=None if is_ours else 2, rounds=7) < 10

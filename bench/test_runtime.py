"""The overhead of monitoring, relative to plain prediction with the same fast copy."""

from statistics import median
from timeit import timeit

import pytest
import torch

from rcmodel.acceleration import choose_fast_dtype, create_fast_copy, keep_freed_memory
from rcmodel.data import Hierarchy, to_float
from rcmodel.inference.predictions import build_predictions
from rcmodel.model import Classifier, Encoder, EncoderConfig, open_backbone
from rcmodel.model.ood_scoring import BANK_SIZE
from rcmodel.runtime import Runtime, RuntimeSettings
from rcmodel.training import calibrate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLAIN = "plain prediction"
IMPLEMENTATIONS = ["ours", "ours, with one round per batch", "ours, scanning 1 MB per call", PLAIN]


def create_images(count):
    return torch.randint(256, (count, 3, 32, 32), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


@pytest.fixture(scope="module", params=DEVICES)
def model(request):
    """The shape of the default model for CIFAR-10. Its weights do not affect the time."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    keep_freed_memory()
    backbone = open_backbone("resnet18", pretrained=False)
    encoder = Encoder(EncoderConfig(backbone.name, (32, 32), (96, 96), backbone.mean, backbone.std), backbone.module)
    model = Classifier(encoder, Hierarchy.from_classes(list("abcdefghij")), 128).eval().to(request.param)
    with torch.no_grad():
        pooled = model.encoder(to_float(create_images(128).to(model.device)))
    calibrate(model, pooled.repeat(BANK_SIZE // 128, 1), torch.arange(BANK_SIZE) % 10, pooled, 0.05)
    return model


def create_predict_function(model, batch, implementation):
    """Each implementation ends by reading its answers, which waits for a GPU."""
    if implementation == PLAIN:
        encoder = create_fast_copy(model.encoder, to_float(batch), choose_fast_dtype(model.device))
        return torch.no_grad()(lambda: list(build_predictions(model, model.judge(encoder(to_float(batch))))))
    runtime = Runtime(model, RuntimeSettings(scan_bytes=1 << 20 if "scanning" in implementation else None))

    def predict():
        predictions = runtime.predict(batch)
        if "round" in implementation:
            runtime.update()
        return predictions

    return predict


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("count", [128, 1])
def test_monitoring_overhead(compare_timing, model, count, implementation):
    batch, work = (
        create_images(count).to(model.device),
        f"predict {count} images, ResNet-18 at 96 px, {model.device.type}",
    )
    predict, plain = (create_predict_function(model, batch, name) for name in (implementation, PLAIN))
    rounds, note = 9 if count == 128 and model.device.type == "cpu" else 60, ""
    if implementation != PLAIN:  # the machine's speed drifts by more than the overhead, so the two are interleaved
        ratios = [timeit(predict, number=1) / timeit(plain, number=1) for _ in range(rounds + 6)]
        note = f"interleaved, {median(ratios) - 1:+.1%} on plain prediction" + " (target: +10%)" * (count == 128)
    assert len(compare_timing(work, implementation, predict, rounds=rounds, note=note)) == count

"""A demonstration that needs no data and no network: a simulated camera photographs washers on a conveyor."""

import asyncio
import io
import itertools
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from rcmodel.io.files import PathLike
from rcmodel.progress import log
from rcmodel.server.launcher import Server
from rcmodel.server.prediction_service import OverloadError, PredictionService, Upload
from rcmodel.server.settings import ServerSettings
from rcmodel.training import TrainSettings, train

IMAGE_SIDE, MODEL_SIDE = 192, 32
KNOWN_CLASSES, NEW_CLASS = ("good", "cracked", "chipped"), "rusty"
CLASS_PROBABILITIES = 0.58, 0.14, 0.14, 0.14  # of the known classes and the new one
TRAINING_IMAGE_COUNT = 120  # per class
EPOCH_COUNT = 16
FRAME_INTERVAL = 0.5  # seconds
NEW_CLASS_START = 30  # the index of the first frame that may show the new class


def draw_washer(kind: str, rng: np.random.Generator) -> Image.Image:
    """Draw a steel washer on a belt. `kind` is one of KNOWN_CLASSES, or NEW_CLASS."""
    center, radius = IMAGE_SIDE * rng.uniform(0.46, 0.54, 2), IMAGE_SIDE * rng.uniform(0.37, 0.42)
    y, x = np.mgrid[:IMAGE_SIDE, :IMAGE_SIDE] - center[::-1, None, None]
    distance, angle = np.hypot(x, y) / radius, np.arctan2(y, x)
    sheen = 22 * np.cos(2 * angle + rng.uniform(0, 6.3)) + 5 * np.sin(70 * distance) - 45 * (distance > 0.95)
    steel = (rng.uniform(165, 195) + sheen)[..., None] * np.array([0.97, 1, 1.04])
    direction = rng.uniform(0, 2 * np.pi)

    def locate_point(fraction: float, offset: float = 0) -> tuple[float, float]:
        return tuple(center + fraction * radius * np.array([np.cos(direction + offset), np.sin(direction + offset)]))

    defect = Image.new("L", (IMAGE_SIDE, IMAGE_SIDE))
    draw = ImageDraw.Draw(defect)
    if kind == "cracked":
        points = [locate_point(fraction, rng.normal(0, 0.06)) for fraction in np.linspace(0.35, 1.05, 6)]
        draw.line(points, 255, int(rng.integers(5, 9)), "curve")
    elif kind == "chipped":
        draw.regular_polygon((*locate_point(1.03), radius * rng.uniform(0.3, 0.42)), 7, rng.uniform(0, 50), 255)
    elif kind == NEW_CLASS:
        for offset in np.linspace(0, 2 * np.pi, 150):
            draw.circle(locate_point(rng.uniform(0.45, 1), offset), rng.uniform(4, 8), 200)
    coverage = np.asarray(defect.filter(ImageFilter.GaussianBlur(2.5 if kind == NEW_CLASS else 0.7)))[..., None] / 255
    opacity = (radius * np.minimum(1 - distance, distance - 0.42)).clip(0, 1)[..., None]
    if kind == NEW_CLASS:
        steel += coverage * (np.array([160, 78, 30]) - steel)
    else:
        opacity = opacity * (1 - coverage)
    belt = np.array([30, 44, 52]) + 3 * np.sin(y / 2)[..., None]
    pixels = belt + opacity * (steel - belt) + rng.normal(0, 3, (IMAGE_SIDE, IMAGE_SIDE, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def capture_frame(kind: str, rng: np.random.Generator) -> bytes:
    draw_washer(kind, rng).save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()


def train_demo_model(path: Path, device: str | None = None) -> None:
    rng, labels = np.random.default_rng(0), list(KNOWN_CLASSES) * TRAINING_IMAGE_COUNT
    images = [Image.open(io.BytesIO(capture_frame(label, rng))) for label in labels]
    settings = TrainSettings(EPOCH_COUNT, MODEL_SIDE, flips=True, colour=False, device=device, recipe="fine-tune")
    train((images, labels), path, backbone="tiny", settings=settings)


async def run_camera(service: PredictionService) -> None:
    rng = np.random.default_rng()
    for index in itertools.count():
        kind = str(
            rng.choice([*KNOWN_CLASSES, NEW_CLASS if index >= NEW_CLASS_START else "good"], p=CLASS_PROBABILITIES)
        )
        with suppress(OverloadError):
            await service.predict([Upload(f"frame-{index:05}.jpg", await asyncio.to_thread(capture_frame, kind, rng))])
        await asyncio.sleep(FRAME_INTERVAL)


def serve_demo(state: PathLike | None = None, settings: ServerSettings | None = None) -> None:
    """Train a small model and serve it with the simulated camera. Without `state`, nothing is kept."""
    settings = settings or ServerSettings()
    with ExitStack() as stack:
        directory = Path(state or stack.enter_context(tempfile.TemporaryDirectory(prefix="rcmodel-demo-")))
        if not (model_path := directory / "demo.safetensors").exists():
            log.info("Training a small model on generated washers: %s.", ", ".join(KNOWN_CLASSES))
            train_demo_model(model_path, settings.device)
        settings = replace(settings, runtime=replace(settings.runtime, watch_only=True, fine_tune=False))
        server = Server(model_path, directory, settings, image_source=run_camera)
        log.info(
            "Rusty washers, which the model has never seen, arrive after %.0f s. Name them under Review, and approve "
            "the result under Updates. Ctrl+C stops the server.",
            NEW_CLASS_START * FRAME_INTERVAL,
        )
        server.run()

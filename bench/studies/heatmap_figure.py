"""The picture of heat maps in the README: synthetic tiles, through `train` and `predict` with default settings.

python bench/studies/heatmap_figure.py --work runs/heatmap-figure --output docs/heatmaps.jpg
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy.ndimage import gaussian_filter

import rcmodel

SIDE, MARGIN, CAPTION_HEIGHT = 224, 8, 40
TRAINING_COUNTS = {"good": 50, "blowhole": 15, "crack": 15}
TEST_KINDS = "good", "blowhole", "crack", "stain"  # the model is not taught stains


def create_tile(kind, rng):
    """Return a brushed grey surface under uneven light, with a defect of `kind` at a random position."""
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    light = rng.uniform(110, 160) + rng.normal(0, 12) * x + rng.normal(0, 12) * y - 18 * (x**2 + y**2)
    grain = 45 * gaussian_filter(rng.normal(size=x.shape), (7, 0.6)) + rng.normal(0, 4, x.shape)
    mask = Image.new("L", (SIDE, SIDE))
    draw, center = ImageDraw.Draw(mask), rng.uniform(0.2 * SIDE, 0.8 * SIDE, 2)
    if kind == "blowhole":
        draw.circle(center.tolist(), rng.uniform(2.5, 4.5), fill=170)
    elif kind == "crack":
        angles = rng.uniform(0, np.pi) + rng.normal(0, 0.5, 12)
        steps = 4 * np.stack([np.cos(angles), np.sin(angles)], 1)
        draw.line((center + steps.cumsum(0) - steps.sum(0) / 2).flatten().tolist(), fill=190)
    elif kind == "stain":
        for offset in rng.normal(0, 6, (5, 2)):
            draw.circle((center + offset).tolist(), rng.uniform(5, 10), fill=70)
    darkening = 1 - np.array(mask.filter(ImageFilter.GaussianBlur(0.6))) / 255
    return Image.fromarray(((light + grain) * darkening).clip(0, 255).astype(np.uint8))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    pairs = [(create_tile(kind, rng), kind) for kind, count in TRAINING_COUNTS.items() for _ in range(count)]
    model = rcmodel.train(pairs, options.work / "tiles.safetensors")
    tiles = [create_tile(kind, rng) for kind in TEST_KINDS]
    predictions = rcmodel.predict(model, tiles, heatmaps=options.work)

    stride = SIDE + MARGIN
    figure = Image.new("RGB", (len(tiles) * stride + MARGIN, 2 * stride + CAPTION_HEIGHT), "white")
    for column, (tile, prediction) in enumerate(zip(tiles, predictions, strict=True)):
        left = MARGIN + column * stride
        figure.paste(tile, (left, MARGIN))
        figure.paste(Image.open(prediction.heatmap), (left, MARGIN + stride))
        caption = prediction.label or f"unknown: {prediction.reason}"
        position = left + SIDE / 2, 2 * stride + CAPTION_HEIGHT / 2
        ImageDraw.Draw(figure).text(position, caption, "black", ImageFont.load_default(18), anchor="mm")
        print(TEST_KINDS[column], prediction.as_json())
    figure.save(options.output, quality=88)


if __name__ == "__main__":
    main()

"""Predictions for files, directories and images in memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import tee

from rcmodel.data import Images, list_images, load_batches
from rcmodel.inference.heatmaps import HeatmapWriter
from rcmodel.inference.precision import Precision
from rcmodel.inference.predictions import Prediction, build_predictions
from rcmodel.inference.predictor import Predictor
from rcmodel.io.files import PathLike
from rcmodel.model import Classifier


def iterate_predictions(
    model: Classifier, images: Images, heatmaps: PathLike | None = None, precision: Precision | None = None
) -> Iterator[Prediction]:
    """Yield the results of `predict` one by one, in constant memory."""
    predictor = Predictor(model, precision=precision)
    writer = None if heatmaps is None else HeatmapWriter(heatmaps, images, model.pixel_format)
    to_load, originals = tee(list_images(images))
    size = model.encoder.config.source_size
    for batch in load_batches(to_load, size, predictor.batch_size, pixel_format=model.pixel_format):
        paths = [path for path, error in zip(batch.paths, batch.errors, strict=True) if error is None]
        if paths:
            judgement, maps = predictor.explain(batch.pixels) if writer else (predictor.judge(batch.pixels), None)
            results = enumerate(build_predictions(model, judgement, paths))
        for path, error, original in zip(batch.paths, batch.errors, originals, strict=False):
            if error is not None:
                yield Prediction(path, error=error)
                continue
            row, prediction = next(results)
            if writer and maps is not None:
                heatmap_path, peak = writer.write_overlay(original, maps[row])
                prediction = replace(prediction, heatmap=str(heatmap_path), peak=peak)
            yield prediction


def predict(
    model: Classifier, images: Images, heatmaps: PathLike | None = None, precision: Precision | None = None
) -> list[Prediction]:
    """Return a `Prediction` for each file, PIL image, array or tensor, in order. Directories are searched.

    With `heatmaps`, an overlay for each image is written to that directory. `precision` is "int8", "bf16" or "fp32";
    by default it is the fastest that keeps the answers.
    """
    return list(iterate_predictions(model, images, heatmaps, precision))

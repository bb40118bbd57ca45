"""The one path from images to answers."""

from rcmodel.inference.batch_prediction import iterate_predictions, predict
from rcmodel.inference.predictions import Prediction, build_predictions
from rcmodel.inference.predictor import Predictor

__all__ = ["Prediction", "Predictor", "build_predictions", "iterate_predictions", "predict"]

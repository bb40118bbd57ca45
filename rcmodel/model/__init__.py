"""The classifier: a backbone, sigmoid features, and prototypes with radii at each level of a hierarchy."""

from rcmodel.model.backbones import DEFAULT_BACKBONE, Backbone, open_backbone
from rcmodel.model.classifier import Classifier, Judgement
from rcmodel.model.encoder import Encoder, EncoderConfig
from rcmodel.model.head import Head, Prototypes
from rcmodel.model.serialization import get_model_state, load, restore_model, save

__all__ = [
    "DEFAULT_BACKBONE",
    "Backbone",
    "Classifier",
    "Encoder",
    "EncoderConfig",
    "Head",
    "Judgement",
    "Prototypes",
    "get_model_state",
    "load",
    "open_backbone",
    "restore_model",
    "save",
]

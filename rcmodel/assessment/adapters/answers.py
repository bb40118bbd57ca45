"""A model's answers for images."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rcmodel.acceleration import choose_inference_batch_size, create_fast_copy
from rcmodel.acceleration.winograd import enable_winograd_
from rcmodel.assessment.adapters.output_cache import OutputCache
from rcmodel.data import to_float
from rcmodel.inference import Predictor
from rcmodel.model import Classifier, Judgement
from rcmodel.model.classifier import UNKNOWN


class Answers(NamedTuple):
    nearest: Tensor  # [B, levels] of the model's own hierarchy; UNKNOWN where its output is not finite
    accepted: Tensor  # [B], whether it gave a class as its answer

    @classmethod
    def concatenate(cls, parts: Iterable["Answers"]) -> "Answers":
        """Join `parts` on the CPU."""
        return cls(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))


Predict = Callable[[Tensor], Answers]  # from uint8 images on the model's device


class ReferenceModel:
    """The undisturbed `model`, which never changes, run through a faster copy of it."""

    def __init__(self, model: nn.Module) -> None:
        self.cache = OutputCache(model)
        self._model = model
        self._predictor = Predictor(model) if isinstance(model, Classifier) else None
        self._fast_model: nn.Module | None = None

    @torch.no_grad()
    def predict(self, pixels: Tensor, repeats_close_decisions: bool = True) -> Answers:
        """Answer for one batch, without the cache. A runtime does not repeat close decisions in float32."""
        if self._predictor is not None and not repeats_close_decisions:
            return convert_judgement(self._predictor.model.judge(self._predictor.compute_features([pixels])))
        if self._predictor is not None:
            return convert_judgement(self._predictor.judge(pixels))
        return predict_directly(self.get_fast_model(to_float(pixels[:2])), pixels)

    def get_fast_model(self, example: Tensor) -> nn.Module:
        """It is in float32: the evidence must be about the user's model, and no narrower version of it."""
        if self._fast_model is None:
            self._fast_model = create_fast_copy(self._model, example)
            enable_winograd_(self._fast_model)
        return self._fast_model

    def get_answers(self, pixels: Tensor) -> Answers:
        """Return the answers on the CPU, for any number of images, and keep them for later calls."""
        rows = self.cache.get_outputs(pixels, lambda part: torch.column_stack(predict_in_batches(self.predict, part)))
        return Answers(rows[:, :-1], rows[:, -1].bool())


@torch.no_grad()
def predict_directly(model: nn.Module, pixels: Tensor) -> Answers:
    """Return the answers of the current weights of `model`. An output that is not finite counts as a refusal."""
    if isinstance(model, Classifier):
        return convert_judgement(model.judge(model.encoder(to_float(pixels))))
    logits = model(to_float(pixels))
    is_finite = logits.isfinite().all(1)
    return Answers(logits.argmax(1).where(is_finite, UNKNOWN)[:, None], is_finite)


def predict_in_batches(predict: Predict, pixels: Tensor) -> Answers:
    """Return the answers on the CPU, for any number of images."""
    batch_size = choose_inference_batch_size(*pixels.shape[2:])
    batches = pixels.split(8 * batch_size if pixels.is_cuda else min(batch_size, 128))
    return Answers.concatenate(map(predict, batches))


def convert_judgement(judgement: Judgement) -> Answers:
    is_finite = judgement.logits.isfinite().all(1, keepdim=True)
    return Answers(judgement.nearest.where(is_finite, UNKNOWN), judgement.level == 0)

"""The one path from batches of images to the model's decisions."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from rckernels.int8 import ChecksumError
from rcmodel.acceleration import choose_fast_dtype, choose_inference_batch_size, create_fast_copy
from rcmodel.acceleration.cuda_graph import GraphedFunction
from rcmodel.data import to_float
from rcmodel.eval_mode import evaluating
from rcmodel.inference.evidence_maps import compute_activation_maps, compute_patch_maps
from rcmodel.inference.precision import Precision, find_close_decisions, get_dtype
from rcmodel.model.classifier import Classifier, Judgement
from rcmodel.model.encoder import DecisionMargins
from rcmodel.model.int8_encoder import get_int8_encoder, uses_int8
from rcmodel.model.patch_encoder import PatchEncoder
from rcmodel.progress import log

Encode = Callable[[Tensor], Tensor]  # from float images in [0, 1] to pooled features

FAST_COPY_MIN_PIXELS = 800_000  # through the backbone, after which a float copy saves more than it costs
GPU_BATCH_FACTOR = 4
MAX_REPAIR_COUNT = 2  # for one batch


class Predictor:
    """Runs a model over one job's batches, on a fast copy of its encoder, and repeats close decisions in float32.

    The copy does not follow later changes to the weights, so create a Predictor for each job. `encode` replaces the
    copy; no decision is then repeated, and a ChecksumError is left to its owner.
    """

    def __init__(self, model: Classifier, encode: Encode | None = None, precision: Precision | None = None) -> None:
        self.model = model
        batch_factor = 1 if model.device.type == "cpu" else GPU_BATCH_FACTOR
        self.batch_size = choose_inference_batch_size(*model.encoder.input_size) * batch_factor
        self._encode, self._owns_copy = encode, encode is None
        self._dtype = get_dtype(precision)
        self._margins: DecisionMargins | None = None
        self._graph: GraphedFunction | None = None
        self._pixel_count = 0

    @torch.no_grad()
    def compute_features(self, batches: Iterable[Tensor]) -> Tensor:
        """Return the pooled features of `batches`, which hold uint8 pixels or floats in [0, 1]."""
        chunks = (self._prepare(chunk) for batch in batches for chunk in batch.split(self.batch_size))
        return torch.cat([self._run_verified(self._call_encoder, chunk) for chunk in chunks])

    @torch.no_grad()
    def judge(self, images: Tensor) -> Judgement:
        """Decide on `images`, which are uint8 pixels or floats in [0, 1]."""
        return self._judge_features(self.compute_features([images]), images)

    @torch.no_grad()
    def explain(self, images: Tensor) -> tuple[Judgement, Tensor]:
        """Return the result of `judge` for at most `batch_size` images, and an evidence map [B, h, w] of each."""
        images, encoder = self._prepare(images), self.model.encoder
        if not isinstance(encoder, PatchEncoder):
            return self.judge(images), compute_activation_maps(self.model, images)

        def pool_tokens(encode: Encode, images: Tensor) -> tuple[Tensor, ...]:
            selected = encode if isinstance(encode, PatchEncoder) else encoder
            with evaluating(encoder):
                tokens = selected.extract_tokens(images)
            return tokens, *selected.pooling(tokens)

        tokens, descriptors, anomaly = self._run_verified(pool_tokens, images)
        judgement = self._judge_features(encoder.embedding(descriptors), images)
        return judgement, compute_patch_maps(self.model, encoder, judgement, descriptors, tokens, anomaly)

    def _prepare(self, images: Tensor) -> Tensor:
        images = images.to(self.model.device)
        return images if images.is_floating_point() else to_float(images)

    def _call_encoder(self, encode: Encode, images: Tensor) -> Tensor:
        return encode(images) if self._graph is None else self._graph(images.shape, images).clone()

    def _run_verified[T](self, run: Callable[[Encode, Tensor], T], images: Tensor) -> T:
        encode = self._select_encoder(images)
        for _ in range(MAX_REPAIR_COUNT if self._owns_copy else 0):
            try:
                return run(encode, images)
            except ChecksumError as error:
                log.warning("Detected a hardware fault: %s. Restoring the int8 weights and repeating the batch.", error)
                encode = self._encode = get_int8_encoder(self.model.encoder, refresh=True)
        return run(encode, images)

    def _select_encoder(self, images: Tensor) -> Encode:
        if self._encode is not None:
            return self._encode
        encoder = self.model.encoder
        if self._dtype == torch.int8 or (self._dtype is None and uses_int8(encoder)):
            self._encode, self._margins = get_int8_encoder(encoder), encoder.int8_margins or DecisionMargins()
            return self._encode
        dtype = self._dtype or choose_fast_dtype(images.device)
        self._pixel_count += len(images) * math.prod(encoder.input_size)
        is_worthwhile = self._pixel_count > FAST_COPY_MIN_PIXELS or self._dtype == torch.bfloat16
        # A transformer has no batch norm to fold.
        if not is_worthwhile or (dtype == torch.float32 and encoder.config.frozen):
            return self._encode_with_model
        self._encode = create_fast_copy(encoder, images, dtype)
        self._margins = None if dtype == torch.float32 else DecisionMargins()
        self._graph = GraphedFunction(self._encode, None, images.device) if images.is_cuda else None
        return self._encode

    def _encode_with_model(self, images: Tensor) -> Tensor:
        with evaluating(self.model.encoder):
            return self.model.encoder(images)

    def _judge_features(self, pooled: Tensor, images: Tensor) -> Judgement:
        judgement = self.model.judge(pooled)
        if self._margins is None or not (is_close := find_close_decisions(self.model, judgement, self._margins)).any():
            return judgement
        close_images = images[is_close.to(images.device)].split(self.batch_size)
        pooled[is_close] = torch.cat([self._encode_with_model(self._prepare(chunk)) for chunk in close_images])
        return self.model.judge(pooled)

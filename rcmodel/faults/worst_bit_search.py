"""A greedy, gradient-guided search for the most damaging bit flips."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from rckernels.bits import flip_bits_
from rcmodel.errors import InputError, check_count
from rcmodel.eval_mode import evaluating
from rcmodel.faults.bit_layout import select_positions
from rcmodel.faults.outcomes import validate_clean_output
from rcmodel.faults.sites import Sites
from rcmodel.logits import check_binary_output, extract_logits

_DIFFERENTIABLE_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_RATED_ELEMENT_COUNT = 32  # per tensor and ranking; every bit of these elements is rated


@dataclass(frozen=True, eq=False)
class WorstBits:
    """The `count` bits of floating-point parameters that misclassify most of `images`, with finite logits.

    Each round rates flips by gradient x change of value, evaluates the best `candidates`, and keeps the one with
    the most errors and then the highest cross-entropy. `labels` defaults to the model's fault-free predictions.
    """

    images: Tensor = field(repr=False)
    labels: Tensor | None = field(default=None, repr=False)
    count: int = 1
    candidates: int = 16

    def __post_init__(self) -> None:
        check_count("count", self.count, 0)
        check_count("candidates", self.candidates)
        if not isinstance(self.images, Tensor) or not self.images.ndim or not len(self.images):
            raise InputError("WorstBits needs a tensor that holds a batch of at least one image")
        labels = self.labels
        if labels is not None and (
            not isinstance(labels, Tensor) or labels.shape != (len(self.images),) or labels.is_floating_point()
        ):
            raise InputError(f"labels must be an integer tensor of shape ({len(self.images)},), or None")

    def draw(self, sites: Sites, seed: int) -> Tensor:
        model, space = sites.model, sites.space
        tensor_indices = [
            index
            for index, tensor in enumerate(space.tensors)
            if isinstance(tensor, nn.Parameter) and tensor.dtype in _DIFFERENTIABLE_DTYPES
        ]
        if model is None or not tensor_indices:
            raise InputError("WorstBits searches floating-point parameters of 16 bits or more, and none is selected")
        weights = [space.tensors[tensor_index] for tensor_index in tensor_indices]
        selected_bits: list[int] = []
        with evaluating(model), torch.inference_mode(False), torch.no_grad(), ExitStack() as flip_stack:
            images = self.images.to(weights[0].device, copy=True)
            output = model(images.clone())
            check_binary_output(output, lambda: model(images.clone()), len(images))
            labels = self._resolve_labels(validate_clean_output(output, len(images)))
            for _ in range(self.count):
                gradients = _compute_gradients(model, weights, images, labels)
                ratings = [
                    candidate
                    for tensor_index, gradient in zip(tensor_indices, gradients, strict=True)
                    if gradient is not None
                    for candidate in _rate_flips(sites, tensor_index, gradient)
                    if candidate[1] not in selected_bits
                ]
                evaluations = []
                for bit in _select_candidates(ratings, self.candidates):
                    with _flip_temporarily(sites, bit):
                        logits = extract_logits(model(images.clone()), len(images))
                    if logits.isfinite().all():
                        error_count = (logits.argmax(1) != labels).sum().item()
                        evaluations.append(
                            (error_count, cross_entropy(logits.cpu().double(), labels.cpu()).item(), bit)
                        )
                    if len(evaluations) == self.candidates:
                        break
                if not evaluations:
                    raise InputError(
                        f"count is {self.count}, but only {len(selected_bits)} flips keep the logits finite"
                    )
                selected_bits.append(max(evaluations)[2])
                flip_stack.enter_context(_flip_temporarily(sites, selected_bits[-1]))
        return torch.tensor(selected_bits, dtype=torch.int64)

    def _resolve_labels(self, logits: Tensor) -> Tensor:
        if self.labels is None:
            return logits.argmax(1)
        if self.labels.min() < 0 or self.labels.max() >= logits.shape[1]:
            raise InputError(f"the model has {logits.shape[1]} classes; pass labels from 0 to {logits.shape[1] - 1}")
        return self.labels.to(logits.device, torch.int64, copy=True)


@contextmanager
def _flip_temporarily(sites: Sites, bit: int) -> Iterator[None]:
    sites.space.flip_([bit])
    try:
        yield
    finally:
        sites.space.flip_([bit])


def _compute_gradients(
    model: nn.Module, weights: list[Tensor], images: Tensor, labels: Tensor
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the margin loss, also for frozen weights, without changing `.grad`."""
    frozen = [weight for weight in weights if not weight.requires_grad]
    try:
        for weight in frozen:
            weight.requires_grad_()
        with torch.enable_grad():
            logits = extract_logits(model(images.clone()), len(images)).float()
            if not logits.requires_grad:
                raise InputError("the logits have no gradient in the selected tensors; select others, or use BitFlips")
            # Cross-entropy's gradient vanishes on a confident model; that of the margin does not.
            wrong_class_logits = logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
            loss = (wrong_class_logits - logits.gather(1, labels[:, None])[:, 0]).mean()
            return torch.autograd.grad(loss, weights, allow_unused=True)
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def _rate_flips(sites: Sites, tensor_index: int, gradient: Tensor) -> list[tuple[float, int, int]]:
    """Return (first-order gain, bit, position) for the two best flips at each bit position of one tensor."""
    weight, width = sites.space.tensors[tensor_index], int(sites.widths[tensor_index])
    bit_positions = torch.tensor(select_positions(weight.dtype, sites.bit_selection), dtype=torch.int64)
    slopes, values = gradient.to_dense().flatten().nan_to_num(0, 0, 0), weight.flatten()
    # An exponent flip can far exceed the value, so only its slope matters; other flips scale with the value.
    top_indices = [key.abs().topk(min(_RATED_ELEMENT_COUNT, len(key))).indices for key in (slopes, slopes * values)]
    elements = torch.cat(top_indices).unique()
    slopes, values, elements = slopes[elements].cpu(), values[elements].cpu(), elements.cpu()
    flipped_values = values.repeat(len(bit_positions), 1)
    flip_bits_(
        flipped_values, torch.arange(flipped_values.numel()).view_as(flipped_values) * width + bit_positions[:, None]
    )
    gains = (slopes.double() * (flipped_values.double() - values.double())).where(
        flipped_values.double().isfinite(), -torch.inf
    )
    gains, best_indices = gains.topk(min(2, len(elements)))
    bits = int(sites.space.offsets[tensor_index]) + elements[best_indices] * width + bit_positions[:, None]
    ratings = zip(
        *(part.flatten().tolist() for part in (gains, bits, bit_positions[:, None].expand_as(bits))), strict=True
    )
    return [candidate for candidate in ratings if candidate[0] > -torch.inf]


def _select_candidates(ratings: list[tuple[float, int, int]], count: int) -> list[int]:
    """Return the best `count` flips, then the best at each position, in case the former overflow the logits."""
    ratings = sorted(ratings, reverse=True)
    best_by_position: dict[int, int] = {}
    for _, bit, position in ratings:
        best_by_position.setdefault(position, bit)
    return list(dict.fromkeys([*(bit for _, bit, _ in ratings[:count]), *best_by_position.values()]))

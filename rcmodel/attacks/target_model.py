"""The model under attack: the caller's module, and an optimised copy for the search."""

import torch
from torch import Tensor, nn

from rcmodel.acceleration import create_fast_copy
from rcmodel.attacks.scoring import UNTARGETED, CanReject, ScoredBatch, ScoreOptions, score_outputs
from rcmodel.errors import InputError
from rcmodel.logits import check_binary_output, extract_logits

# A copy costs tens of forward passes, and a small model's time is Python overhead, which a copy does not reduce.
MIN_PASS_COUNT = 256
MIN_PARAMETER_COUNT = 50_000


class TargetModel:
    """`module` determines every outcome. `search_module` guides the search, and may be `module` itself."""

    def __init__(self, module: nn.Module, aim_accepted: bool, max_label: int, repeats: int | None = None) -> None:
        self.module = module
        self.search_module = module
        self.uses_acceptance = aim_accepted and isinstance(module, CanReject)
        self.max_label = max_label
        self.repeats = repeats  # None for a deterministic model
        self._is_output_checked = False

    def create_fast_copy(self, example: Tensor, pass_count: int, dtype: torch.dtype) -> None:
        """Search on a copy in `dtype`, if the model can be copied and `pass_count` passes amortise the cost."""
        if (
            pass_count < MIN_PASS_COUNT
            or sum(weight.numel() for weight in self.module.parameters()) < MIN_PARAMETER_COUNT
        ):
            return
        try:
            self.search_module = create_fast_copy(self.module, example, dtype)
            if self.uses_acceptance:  # create_fast_copy has verified only `forward`
                self.query(example, example.new_zeros(len(example), dtype=torch.int64), exact=False)
        except Exception:  # the model's own code raised; a real error recurs on `module`
            self.search_module = self.module

    def query(
        self, images: Tensor, labels: Tensor, exact: bool, score_options: ScoreOptions = UNTARGETED
    ) -> ScoredBatch:
        """An `exact` query is one call of `module`. Any other averages `repeats` calls of `search_module`."""
        logits, acceptance = self._call_module(self.module if exact else self.search_module, images)
        for call_count in range(2, 1 + (1 if exact else self.repeats or 1)):
            next_logits, next_acceptance = self._call_module(self.search_module, images)
            logits = logits.lerp(next_logits, 1 / call_count)
            if acceptance is not None and next_acceptance is not None:
                acceptance = acceptance.lerp(next_acceptance, 1 / call_count)
        return score_outputs(logits, acceptance, labels, score_options)

    def _call_module(self, module: nn.Module, images: Tensor) -> tuple[Tensor, Tensor | None]:
        # The images are cloned, because a model may normalise its input in place.
        if self.uses_acceptance and isinstance(module, CanReject):
            output, acceptance = module.forward_with_acceptance(images.clone())
        else:
            output, acceptance = module(images.clone()), None
        if not self._is_output_checked:
            check_binary_output(output, lambda: module(images.clone()), len(images))
            self._is_output_checked = True
        logits = extract_logits(output, len(images))
        self._check_outputs(logits, acceptance)
        return logits, acceptance

    def _check_outputs(self, logits: Tensor, acceptance: Tensor | None) -> None:
        if self.max_label >= logits.shape[1]:
            raise InputError(
                f"got the label {self.max_label}, but the model has {logits.shape[1]} classes; "
                f"pass labels from 0 to {logits.shape[1] - 1}"
            )
        if acceptance is not None and acceptance.shape != logits.shape:
            raise InputError(
                f"forward_with_acceptance returned acceptance of shape {list(acceptance.shape)}; "
                f"return one value for each logit, {list(logits.shape)}"
            )

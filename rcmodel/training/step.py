"""The one training step. First training, adaptation and hardening differ only in their objective and batches."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor, distributed, nn

from rcmodel.acceleration import fast_math
from rcmodel.attacks.gradient import perturb
from rcmodel.training.losses import Objective

HEAD_LEARNING_RATE_SCALE = 4.0  # the head's learning rate over the backbone's


@dataclass(frozen=True)
class Adversary:
    """The inner maximum of min-max training. One step is the fast form, and more are PGD."""

    epsilon: float
    steps: int = 1
    rows: int | None = None  # attack only so many of a batch's first images


class Step:
    """AdamW on an objective, in the fastest precision that the device has unless `dtype` says otherwise.

    `learning_rate_scales` gives every parameter a factor of the learning rate.
    """

    def __init__(
        self,
        objective: Objective,
        learning_rate: float,
        weight_decay: float = 0.05,
        dtype: torch.dtype | None = None,
        parallel: bool = False,
        learning_rate_scales: Mapping[Tensor, float] | None = None,
    ) -> None:
        self.objective = objective
        trainable = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        head = [parameter for parameter in trainable if parameter in objective.head_parameters]
        body = [parameter for parameter in trainable if parameter not in objective.head_parameters]
        kinds = [
            ([p for p in body if p.ndim > 1], learning_rate, weight_decay),
            ([p for p in body if p.ndim <= 1], learning_rate, 0),
            (head, HEAD_LEARNING_RATE_SCALE * learning_rate, 0),
        ]
        groups = [  # in this order whatever the learning_rate_scales, since stored moments go by position
            {"params": list(run), "peak": scale * rate, "weight_decay": decay}
            for parameters, rate, decay in kinds
            for scale, run in groupby(
                parameters, lambda parameter: learning_rate_scales[parameter] if learning_rate_scales else 1
            )
        ]
        self.device = trainable[0].device
        self.dtype = dtype
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
        self._forward: nn.Module = objective
        if parallel and distributed.is_initialized():
            # A level with one node adds no term, so its parameters go unused.
            self._forward = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)

    def __call__(
        self,
        images: Tensor,
        labels: Tensor,
        learning_rate_scale: float | Tensor = 1.0,
        adversary: Adversary | None = None,
        generator: torch.Generator | None = None,
        **objective_arguments: object,
    ) -> Tensor:
        """Update once, at `learning_rate_scale` times the learning rate, and return the loss.

        The caller sets train or eval mode. Further keywords go to the objective.
        """
        with torch.enable_grad(), fast_math(self.device, self.dtype):
            if adversary is not None:
                attacked = perturb(
                    lambda points: self.objective.attack_loss(points, labels[: adversary.rows]),
                    images[: adversary.rows],
                    adversary.epsilon,
                    adversary.steps,
                    generator or torch.Generator(),
                )
                images = attacked if adversary.rows is None else torch.cat([attacked, images[adversary.rows :]])
            loss = self._forward(images, labels, **objective_arguments)
        loss.backward()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate_scale * group["peak"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.objective.constrain_()
        return loss.detach()

    def get_moments(self) -> dict[str, Tensor]:
        """Return the optimiser's state, to be stored."""
        states = self.optimizer.state_dict()["state"]
        return {f"{index}.{key}": tensor for index, state in states.items() for key, tensor in state.items()}

    def load_moments(self, moments: dict[str, Tensor]) -> None:
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in moments.items():
            index, _, key = name.partition(".")
            states[int(index)][key] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": dict(states)})
        for parameter, state in self.optimizer.state.items():
            # The fused optimiser walks memory in order, so the moments need their parameter's layout.
            state |= {key: torch.empty_like(parameter).copy_(t) for key, t in state.items() if key != "step"}


def compute_one_cycle_scale(step: int, steps: int, warm_up: float = 0.1) -> float:
    """Return the learning rate's scale: linear up over the first `warm_up` fraction of the steps, then down to 0."""
    fraction = (step + 0.5) / steps
    return min(fraction / warm_up, (1 - fraction) / (1 - warm_up))

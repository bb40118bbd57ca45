"""Temporary eval mode for a caller's module."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Set `model` to eval mode, and on exit restore the `training` flag of each submodule."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        if any(training for _, training in modes):
            model.eval()
        yield
    finally:
        if modes[0][1]:  # a module's own `train` may do more than set the flag
            model.train()
        for module, training in modes:
            module.training = training

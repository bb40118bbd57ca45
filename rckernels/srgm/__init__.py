"""Likelihoods of software reliability growth models, with their gradients and maxima, in Numba."""

from rckernels.srgm.likelihood import Likelihood, Maximum, Status
from rckernels.srgm.models import MODELS, Model

__all__ = ["MODELS", "Likelihood", "Maximum", "Model", "Status"]

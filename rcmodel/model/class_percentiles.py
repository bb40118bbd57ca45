"""Percentiles of a value within its class. Conditioning on the class makes them invariant to the class mix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtr

PRIOR_COUNT = 5  # a class with this many values has a variance that is half its own and half pooled


class ClassPercentiles:
    """Maps values to [0, 1], uniformly if they are distributed like the reference `values` of their class."""

    def __init__(self, classes: Sequence[str], values: ArrayLike) -> None:
        self._indices = {name: index for index, name in enumerate(dict.fromkeys(classes))}
        indices, numbers = self._get_indices(classes), np.asarray(values, np.float64)
        self._sorted_scores = np.empty(0)
        if not len(numbers):
            return
        size = len(self._indices) + 1  # the last index represents any other class
        counts = np.bincount(indices, minlength=size)
        self._mean = (np.bincount(indices, numbers, size) + numbers.mean()) / (counts + 1)
        squares = (numbers - self._mean[indices]) ** 2
        variance = (np.bincount(indices, squares, size) + PRIOR_COUNT * squares.mean()) / (counts + PRIOR_COUNT)
        self._deviation = np.sqrt(variance) + 1e-6
        self._sorted_scores = np.sort((numbers - self._mean[indices]) / self._deviation[indices])

    def __call__(self, classes: Sequence[str], values: ArrayLike) -> NDArray[np.float64]:
        """With an empty reference, `values` are taken as standard scores."""
        numbers = np.nan_to_num(np.asarray(values, np.float64), nan=-1e9)
        if not len(self._sorted_scores):
            return ndtr(numbers)
        indices = self._get_indices(classes)
        scores = (numbers - self._mean[indices]) / self._deviation[indices]
        lower, upper = (np.searchsorted(self._sorted_scores, scores + side * 1e-3) for side in (-1, 1))
        return (lower + upper + 1) / (2 * len(self._sorted_scores) + 2)

    def _get_indices(self, classes: Sequence[str]) -> NDArray[np.int64]:
        return np.array([self._indices.get(name, len(self._indices)) for name in classes], np.int64)

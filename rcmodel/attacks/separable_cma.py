"""Separable CMA-ES (Ros and Hansen, 2008), for many independent searches at once."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LearningRates:
    """The learning rates, with the symbols of Hansen's CMA-ES tutorial."""

    mu_eff: float
    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float

    @classmethod
    def from_dimension(cls, n: int, mu_eff: float) -> "LearningRates":
        c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        d_sigma = 1 + c_sigma + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1)
        c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        diagonal_factor = (n + 2) / 3  # a diagonal has n entries to learn, not n²
        c_1 = diagonal_factor * 2 / ((n + 1.3) ** 2 + mu_eff)
        c_mu = min(1 - c_1, diagonal_factor * 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
        return cls(mu_eff, c_sigma, d_sigma, c_c, c_1, c_mu)


class SeparableCMA:
    """One maximisation per row, each starting from the standard normal distribution. `population_size` must be even."""

    def __init__(self, search_count: int, dimension: int, population_size: int, generator: torch.Generator) -> None:
        self.population_size = population_size
        self.generator = generator
        weights = math.log((population_size + 1) / 2) - torch.arange(1.0, population_size // 2 + 1).log()
        self.weights = (weights / weights.sum()).to(generator.device)
        self.rates = LearningRates.from_dimension(dimension, 1 / float(self.weights.square().sum()))
        self.mean = self.weights.new_zeros(search_count, dimension)
        self.variance = torch.ones_like(self.mean)
        self.sigma = self.weights.new_ones(search_count, 1)
        self.sigma_path = torch.zeros_like(self.mean)
        self.variance_path = torch.zeros_like(self.mean)
        self.generation = 0

    def ask(self) -> Tensor:
        """Sample `[search_count, population_size, dimension]` points, in mirrored pairs."""
        search_count, dimension = self.mean.shape
        noise = self.mean.new_empty(search_count, self.population_size // 2, dimension).normal_(
            generator=self.generator
        )
        self._noise = torch.cat([noise, -noise], 1)
        return self.mean[:, None].addcmul(self._noise, (self.sigma * self.variance.sqrt())[:, None])

    def tell(self, scores: Tensor) -> None:
        """Update from the `[search_count, population_size]` scores of the last points. Higher is better."""
        rates, n = self.rates, self.mean.shape[1]
        self.generation += 1
        elite_indices = scores.argsort(dim=1, descending=True, stable=True)[:, : len(self.weights)]
        elite_noise = self._noise.take_along_dim(elite_indices[..., None], 1)
        weighted_mean, weighted_square = self.weights @ elite_noise, self.weights @ elite_noise.square()
        step = weighted_mean * self.variance.sqrt()
        self.mean += self.sigma * step

        self.sigma_path.mul_(1 - rates.c_sigma).add_(weighted_mean, alpha=self._compute_path_gain(rates.c_sigma))
        path_norm = self.sigma_path.norm(dim=1, keepdim=True)
        # While sigma grows fast, h_sigma stalls `variance_path`, so that the variances do not grow with it.
        bias_correction = 1 - (1 - rates.c_sigma) ** (2 * self.generation)
        h_sigma = (path_norm.square() < bias_correction * n * (2 + 4 / (n + 1))).to(step.dtype)
        self.variance_path.mul_(1 - rates.c_c).addcmul_(h_sigma, step, value=self._compute_path_gain(rates.c_c))
        decay = 1 - rates.c_mu - rates.c_1 * (1 - (1 - h_sigma) * rates.c_c * (2 - rates.c_c))
        self.variance.mul_(decay + rates.c_mu * weighted_square).addcmul_(
            self.variance_path, self.variance_path, value=rates.c_1
        )
        expected_norm = math.sqrt(2) * math.exp(
            math.lgamma((n + 1) / 2) - math.lgamma(n / 2)
        )  # of a standard normal vector
        self.sigma *= (rates.c_sigma / rates.d_sigma * (path_norm / expected_norm - 1)).clamp(max=1).exp()

    def retain_searches(self, indices: Tensor) -> None:
        """Discard all searches except those at `indices`."""
        self.mean, self.variance, self.sigma = self.mean[indices], self.variance[indices], self.sigma[indices]
        self.sigma_path, self.variance_path = self.sigma_path[indices], self.variance_path[indices]

    def _compute_path_gain(self, rate: float) -> float:
        """Return the factor that keeps an evolution path standard normal under random selection."""
        return math.sqrt(rate * (2 - rate) * self.rates.mu_eff)

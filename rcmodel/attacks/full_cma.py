"""CMA-ES with a full covariance matrix, by the `cma` package, behind the interface of `SeparableCMA`."""

import numpy as np
import torch
from torch import Tensor

MAX_DIMENSION = 512


class FullCMA:
    """One `cma` strategy per search, on the CPU. Memory and time per sample are quadratic in `dimension`."""

    def __init__(self, search_count: int, dimension: int, population_size: int, generator: torch.Generator) -> None:
        import cma

        self.device = generator.device
        rng = np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=self.device)))
        # A seed of NaN prevents `cma` from seeding NumPy's global generator.
        options: dict[str, object] = {"popsize": population_size, "seed": np.nan, "verbose": -9, "CMA_mirrors": 0}
        options["randn"] = lambda *shape: rng.standard_normal(shape)
        self.strategies = [cma.CMAEvolutionStrategy(np.zeros(dimension), 1, options) for _ in range(search_count)]

    def ask(self) -> Tensor:
        self._points = [strategy.ask() for strategy in self.strategies]
        return torch.as_tensor(np.array(self._points), dtype=torch.float32, device=self.device)

    def tell(self, scores: Tensor) -> None:
        costs = (-scores).nan_to_num(0, 1e30, -1e30).tolist()
        for strategy, points, cost in zip(self.strategies, self._points, costs, strict=True):
            strategy.tell(points, cost)

    def retain_searches(self, indices: Tensor) -> None:
        self.strategies = [self.strategies[index] for index in indices.tolist()]

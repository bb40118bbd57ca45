"""The black-box attack: CMA-ES on the model's scores, under L-infinity or L0."""

from dataclasses import dataclass
from typing import Unpack

from torch import Tensor, nn

from rcmodel.attacks.attack_runner import AttackOptions, Search, run_attack
from rcmodel.attacks.batch_state import BatchState
from rcmodel.attacks.checks import Epsilon, Labels, check_images
from rcmodel.attacks.encodings import PixelEncoding, TileEncoding
from rcmodel.attacks.epsilon import DEFAULT_EPSILON
from rcmodel.attacks.full_cma import MAX_DIMENSION, FullCMA
from rcmodel.attacks.result import AttackResult
from rcmodel.attacks.separable_cma import SeparableCMA
from rcmodel.errors import InputError, check_count

POPULATION_SIZE = 12
# After this many queries per dimension, a search has converged and is restarted.
RESTART_QUERIES_PER_DIMENSION = 40


def cma_es(
    module: nn.Module,
    images: Tensor,
    labels: Labels,
    epsilon: Epsilon | None = None,
    *,
    queries: int = 500,
    pixels: int | None = None,
    tiles: int | None = None,
    full_covariance: bool = False,
    **options: Unpack[AttackOptions],
) -> AttackResult:
    """Attack without gradients, with at most `queries` model queries per image.

    Under L-infinity (ε is 3/255 by default), the search perturbs a grid of `tiles` by `tiles` squares, by default finer
    for a larger budget. With `pixels`, it changes at most that many pixels, each by at most ε (by default, 1).
    `full_covariance` replaces the batched separable search by the `cma` package, for few dimensions.
    """
    check_count("queries", queries, 3)
    check_images(images)
    channels, height, width = images.shape[1:]
    encoding: TileEncoding | PixelEncoding
    if pixels is None:
        tiles = round(1.35 * (queries / max(options.get("repeats") or 1, 1)) ** (1 / 3)) if tiles is None else tiles
        check_count("tiles", tiles)
        encoding = TileEncoding(channels, min(tiles, height), min(tiles, width))
    elif tiles is None:
        check_count("pixels", pixels)
        encoding = PixelEncoding(channels, min(pixels, height * width))
    else:
        raise InputError("got both pixels and tiles; pass pixels for an L0 attack, or tiles for an L-infinity one")
    if full_covariance and encoding.dimension > MAX_DIMENSION:
        raise InputError(
            f"full_covariance supports at most {MAX_DIMENSION} dimensions, and this search has {encoding.dimension}; "
            "pass fewer tiles or pixels, or full_covariance=False"
        )
    if epsilon is None:
        epsilon = DEFAULT_EPSILON if pixels is None else 1.0
    cma_search = CMASearch(encoding, FullCMA if full_covariance else SeparableCMA, queries)
    search = Search(cma_search.run, pass_count=queries if queries > 2 * POPULATION_SIZE else 0)
    return run_attack(search, module, images, labels, epsilon, **options)


@dataclass(frozen=True)
class CMASearch:
    encoding: TileEncoding | PixelEncoding
    optimizer_class: type[SeparableCMA] | type[FullCMA]
    max_queries: int

    def run(self, state: BatchState) -> None:
        if isinstance(self.encoding, PixelEncoding) and (state.ball.clean != state.ball.center).any():
            raise InputError(
                "rounding these images to 8 bits would change more pixels than allowed; "
                "round them first, or pass quantize=False"
            )
        best_images = state.ball.clean.clone()
        best_scores = state.query(state.get_active_rows(), best_images, exact=True).score
        while len(rows := state.get_active_rows()) and self._count_remaining_candidates(state, rows) > 0:
            self._run_until_restart(state, rows, best_images, best_scores)
        if len(rows):
            state.query(rows, best_images[rows], exact=True)

    def _run_until_restart(self, state: BatchState, rows: Tensor, best_images: Tensor, best_scores: Tensor) -> None:
        """Run one search for each of `rows`, updating `best_images` and `best_scores` in place."""
        optimizer = self.optimizer_class(len(rows), self.encoding.dimension, POPULATION_SIZE, state.generator)
        ball = state.ball[rows]
        restart_count = RESTART_QUERIES_PER_DIMENSION * self.encoding.dimension
        # The search on a randomised model does not converge, so it is never restarted.
        for _ in range(1 + (self.max_queries if state.is_randomized else restart_count) // POPULATION_SIZE):
            remaining_count = self._count_remaining_candidates(state, rows)
            if remaining_count <= 0:
                return
            parameters = optimizer.ask()
            candidates = self.encoding.decode(parameters[:, :remaining_count], ball)
            scores = state.query_many(rows, candidates)
            max_scores, best_columns = scores.max(1)
            improved = (max_scores > best_scores[rows]).nonzero()[:, 0]
            best_images[rows[improved]], best_scores[rows[improved]] = (
                candidates[improved, best_columns[improved]],
                max_scores[improved],
            )
            if state.is_randomized:  # the highest noisy score is mostly chance, but the search's mean is not
                best_images[rows] = self.encoding.decode(parameters.mean(1, keepdim=True), ball)[:, 0]
            active_indices = state.is_active(rows).nonzero()[:, 0]
            if remaining_count < POPULATION_SIZE or not len(active_indices):
                return
            optimizer.tell(scores)
            if len(active_indices) < len(rows):
                optimizer.retain_searches(active_indices)
                rows, ball = rows[active_indices], ball[active_indices]

    def _count_remaining_candidates(self, state: BatchState, rows: Tensor) -> int:
        """Return how many more candidates all `rows` can score, excluding the final query and one verification."""
        return (self.max_queries - int(state.queries[rows].max()) - 1 - state.uses_fast_copy) // state.repeats

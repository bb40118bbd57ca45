"""The state of an attack on one batch: the query counts and the most severe result for each image."""

import torch
from torch import Tensor

from rcmodel.attacks.epsilon_ball import EpsilonBall
from rcmodel.attacks.result import AttackResult
from rcmodel.attacks.scoring import OUTCOMES_BY_SEVERITY, UNTARGETED, ScoredBatch, ScoreOptions, Severity
from rcmodel.attacks.target_model import TargetModel


class BatchState:
    """Records only outputs of the caller's own model.

    A query is recorded if its severity is higher, after verification if it ran on the fast copy. An `exact` query runs
    on the model, and is also recorded for a higher score. A search therefore ends with an exact query of active rows.

    A randomised model's wrong answer may not recur, so all its rows stay active, and the last exact query is recorded.
    """

    def __init__(
        self, target_model: TargetModel, ball: EpsilonBall, labels: Tensor, generator: torch.Generator, batch_size: int
    ) -> None:
        self.target_model = target_model
        self.ball = ball
        self.labels = labels
        self.generator = generator
        self.batch_size = batch_size
        self.uses_fast_copy = target_model.search_module is not target_model.module
        self.is_randomized, self.repeats = target_model.repeats is not None, target_model.repeats or 1
        self.queries = torch.zeros_like(labels)
        self._images = ball.clean.clone()
        self._severities = torch.full_like(labels, -1)
        self._predictions = torch.full_like(labels, -1)
        self._scores = torch.full_like(labels, -torch.inf, dtype=torch.float64)

    def is_active(self, rows: Tensor) -> Tensor:
        return (self._severities[rows] < Severity.SILENTLY_WRONG) | self.is_randomized

    def get_active_rows(self) -> Tensor:
        """Return the rows whose attack has not yet succeeded."""
        return ((self._severities < Severity.SILENTLY_WRONG) | self.is_randomized).nonzero()[:, 0]

    def query(
        self, rows: Tensor, images: Tensor, exact: bool = False, score_options: ScoreOptions = UNTARGETED
    ) -> ScoredBatch:
        """Score one candidate image for each of `rows`."""
        scored = self.target_model.query(images, self.labels[rows], exact, score_options)
        self.queries[rows] += 1 if exact else self.repeats
        self._record_if_better(rows, images, scored, exact)
        return scored

    def query_many(self, rows: Tensor, images: Tensor) -> Tensor:
        """Score `[rows, P, C, H, W]` candidate images, and return the `[rows, P]` scores."""
        population_size = images.shape[1]
        labels = self.labels[rows].repeat_interleave(population_size)
        batches = zip(images.flatten(0, 1).split(self.batch_size), labels.split(self.batch_size), strict=True)
        scored_batches = [self.target_model.query(batch, batch_labels, exact=False) for batch, batch_labels in batches]
        scored = ScoredBatch(*(torch.cat(field) for field in zip(*scored_batches, strict=True)))
        severity, score = scored.severity.view(-1, population_size), scored.score.view(-1, population_size)
        self.queries[rows] += population_size * self.repeats
        best_columns = score.nan_to_num().where(severity == severity.amax(1, keepdim=True), -torch.inf).argmax(1)
        best_indices = best_columns + population_size * torch.arange(len(rows), device=rows.device)
        self._record_if_better(
            rows,
            images.flatten(0, 1)[best_indices],
            ScoredBatch(*(field[best_indices] for field in scored)),
            exact=False,
        )
        return score

    def get_result(self, device: torch.device) -> AttackResult:
        outcomes = self.labels.new_tensor(OUTCOMES_BY_SEVERITY)[self._severities]
        return AttackResult(
            *(tensor.to(device) for tensor in (self._images, outcomes, self._predictions, self.queries))
        )

    @torch.no_grad()
    def _record_if_better(self, rows: Tensor, images: Tensor, scored: ScoredBatch, exact: bool) -> None:
        severity = self._severities[rows]
        if self.is_randomized:
            is_better = torch.full_like(rows, exact, dtype=torch.bool)
        elif exact:
            is_better = (scored.severity > severity) | (
                (scored.severity == severity) & (scored.score >= self._scores[rows])
            )
        else:
            is_better = scored.severity > severity.clamp(min=Severity.NONE)
        if not len(indices := is_better.nonzero()[:, 0]):
            return
        rows, images = rows[indices], images[indices]
        if self.uses_fast_copy and not exact:
            self.query(rows, images, exact=True)
        else:
            self._images[rows], self._predictions[rows] = images, scored.prediction[indices]
            self._severities[rows], self._scores[rows] = scored.severity[indices], scored.score[indices]

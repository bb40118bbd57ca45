"""Fine-tuning a copy of the model with replay, a few steps per round."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from rcmodel.data import to_float
from rcmodel.io.state_file import State
from rcmodel.model import Classifier
from rcmodel.runtime.actions import head_refit
from rcmodel.runtime.actions.protocol import Action, ActionContext
from rcmodel.runtime.samples import Samples, select_balanced, stack_labels, stack_pixels
from rcmodel.runtime.tasks import Candidate, TrainingTask
from rcmodel.runtime.validation import BUDGET_RESERVE, measure_clean_accuracy
from rcmodel.runtime.versions import FeatureExtractor
from rcmodel.training.continual import ContinualTrainer, Recipe
from rcmodel.training.wiener_filter import smooth_first_layer_

INTERPOLATION_FRACTIONS = [step / 20 for step in range(5, 21)]
FILTER_SAMPLE_COUNT, FILTER_NOISE = 32, 3.0  # the noise that the first layer is made to ignore, in units of epsilon


class FineTuning(Action):
    def __init__(self, context: ActionContext, task: TrainingTask, recipe: Recipe, student: Classifier) -> None:
        self.context, self.task, self.student, settings = context, task, student, context.settings
        recipe = replace(recipe, epsilon=task.epsilon, new_classes=task.classes, unlabeled=settings.unlabeled)
        recipe = replace(recipe, max_batch_size=settings.batch_size, learning_rate=settings.learning_rate)
        self.trainer = ContinualTrainer(student, recipe, context.generator)
        # The unlabeled images of a new class or under attack would reinforce the model's errors.
        self.uses_unlabeled, self.oversamples_fresh = task.cause == "shift", task.cause != "classes"

    def run_steps(self, step_count: int) -> Candidate | None:
        task, (training, validation) = self.task, self.context.split_samples()
        target = min(task.next_validation_step, self.context.settings.max_steps)
        self.train(training, min(step_count, target - task.step_count))
        if task.step_count < target:
            return None
        candidate = self.create_candidate()
        few_shot = head_refit.find_few_shot_classes(task.novel_classes, training)
        if few_shot:  # the low learning rate of few-shot steps leaves the head as it was fitted to the first images
            head_refit.refit_head_(candidate.model, candidate.extractor, training, self.context.generator, task.classes)
        head_refit.adjust_class_margins_(candidate.model, few_shot, candidate.extractor, validation)
        candidate.has_few_shot_classes = bool(few_shot)
        return candidate

    def create_candidate(self) -> Candidate:
        candidate, floor = self.interpolate_candidate(1.0), self.context.accuracy_floor or 0.0
        if self.task.cause == "shift" and self._measure_accuracy(candidate)[0] < floor:
            return self.interpolate_within_budget()
        return candidate

    def interpolate_candidate(self, fraction: float) -> Candidate:
        """Return the weights at `fraction` of the way from the initial ones to the trained ones."""
        model = self.trainer.create_model(fraction)
        if self.task.cause == "attack":
            model.adversarial = max(fraction * (self.task.epsilon or 0), model.adversarial or 0)
        extractor, step_count = FeatureExtractor(model, self.context.versions.context), self.task.step_count
        return Candidate(model, extractor, 3, f"Fine-tuned for {step_count} steps", {"steps": step_count})

    def interpolate_within_budget(self) -> Candidate:
        """Bisect for the furthest interpolation that keeps `accuracy_floor`; if none does, return the nearest.

        Interpolating recovers far more clean accuracy than training against a weaker attack does.
        """
        floor, reserve = self.context.accuracy_floor or 0.0, BUDGET_RESERVE * self.context.settings.clean_budget
        initial_hard, initial_soft = self._measure_accuracy(self.interpolate_candidate(0.0))
        best, fractions = None, INTERPOLATION_FRACTIONS
        while fractions:
            candidate = self.interpolate_candidate(fractions[middle := len(fractions) // 2])
            hard, soft = self._measure_accuracy(candidate)
            candidate.is_within_budget = hard >= floor - reserve and soft >= floor + initial_soft - initial_hard
            if candidate.is_within_budget:
                best, fractions = candidate, fractions[middle + 1 :]
            else:
                fractions = fractions[:middle]
        return best or candidate

    def train(self, training: Samples, step_count: int) -> None:
        task, trainer, generator = self.task, self.trainer, self.context.generator
        weights = head_refit.compute_sampling_weights(training, task.since if self.oversamples_fresh else math.inf)
        is_few_shot = trainer.recipe.has_teacher and bool(head_refit.find_few_shot_classes(task.classes, training))
        for _ in range(step_count):
            samples = [training[i] for i in torch.multinomial(weights, trainer.batch_size, True, generator=generator)]
            task.step_count += 1
            labels = stack_labels(samples, self.student)
            trainer.run_step(task.step_count, stack_pixels(samples), labels, self._sample_unlabeled, is_few_shot)

    def state_dict(self) -> State:
        return self.trainer.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.trainer.load_state_dict(state)

    def _measure_accuracy(self, candidate: Candidate) -> tuple[float, float]:
        return measure_clean_accuracy(candidate.model, candidate.extractor, self.context.split_samples()[1])

    def _sample_unlabeled(self) -> list[list[Tensor]]:
        count, buffer = round(self.context.settings.unlabeled_share * self.trainer.batch_size), self.context.unlabeled
        pool = [*buffer.get_samples("accepted"), *buffer.get_samples("rejected")] if self.uses_unlabeled else []
        rows = torch.randint(len(pool), (count,), generator=self.context.generator).tolist() if pool else []
        return [[pool[row].pixels for row in rows if pool[row].is_accepted == flag] for flag in (True, False)]


class Hardening(FineTuning):
    """Adversarial fine-tuning within the budget for clean accuracy."""

    def train(self, training: Samples, step_count: int) -> None:
        if not (self.task.step_count or self.student.adversarial):
            samples = select_balanced([s for s in training if s.is_replay] or training, FILTER_SAMPLE_COUNT)
            images, noise = stack_pixels(samples).to(self.student.device), FILTER_NOISE * self.context.settings.epsilon
            smooth_first_layer_(self.student.encoder, to_float(images), noise, self.context.generator)
        super().train(training, step_count)

    def create_candidate(self) -> Candidate:
        return self.interpolate_within_budget()


class WeightRepair(FineTuning):
    """Fine-tunes damaged weights. Its first candidate is untrained, since removing the outliers may suffice."""

    has_started = False

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.has_started = True

    def run_steps(self, step_count: int) -> Candidate:
        if self.has_started:
            self.train(self.context.split_samples()[0], step_count)
        self.has_started, candidate = True, self.create_candidate()
        if not self.task.step_count:
            candidate.description = "Removed the values that were out of range"
        return candidate

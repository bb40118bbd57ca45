"""Moving prototypes while the projection stays fixed. This needs no replay data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rcmodel.runtime.actions.class_change import ClassChange
from rcmodel.runtime.actions.protocol import Action, ActionContext
from rcmodel.runtime.samples import stack_labels
from rcmodel.runtime.tasks import Candidate
from rcmodel.training.feature_synthesis import synthesize_features
from rcmodel.training.head_refit import fit_prototypes


@dataclass
class MovePrototypes(Action):
    context: ActionContext
    change: ClassChange

    @torch.no_grad()
    def run_steps(self, step_count: int) -> Candidate:
        change, prototypes = self.change, self.change.compute_prototypes()
        description = "Moved prototypes" if change.reshaped else "Exchanged prototypes"
        if self.context.has_replay:
            return change.create_candidate(change.create_model(prototypes), description)
        # A class mean lies between other classes and takes images from all of them, unless it is fitted.
        model = change.create_model(
            self._fit_prototypes(prototypes) if change.reshaped and change.fresh else prototypes
        )
        if samples := [sample for name in change.reshaped for sample in change.get_training_samples(name)]:
            features, labels = change.version.extractor(samples), stack_labels(samples, model)
            # An image in the bank is its own neighbor, so a third of them set the threshold before they are added.
            third = torch.arange(len(samples), device=model.device) % 3 == 0
            model.familiarity.extend_(features[~third], labels[~third])
            model.familiarity.threshold.clamp_(max=float(model.judge(features[third]).familiarity.quantile(0.1)))
            model.familiarity.extend_(features[third], labels[third])
        return change.create_candidate(model, f"{description} (with no replay file, only prototypes can change)")

    def _fit_prototypes(self, prototypes: Tensor) -> Tensor:
        """Fit the prototypes of the reshaped classes to fresh features, and to synthesized ones of the old classes."""
        change, old, extractor = self.change, self.change.version.model, self.change.version.extractor
        indices = {name: index for index, name in enumerate(change.classes)}
        z = old.head(synthesize_features(old, extractor(change.fresh)))
        destinations = [change.moves.get(name, [name]) for name in old.classes]
        labels = torch.tensor([indices[names[0]] if len(names) == 1 else -1 for names in destinations], device=z.device)
        labels = labels[old.head.logits(z).argmax(1)]
        real = [sample for sample in change.fresh if sample.label in indices and not sample.is_validation]
        z, synthetic = torch.cat([z[labels >= 0], old.head(extractor(real))]), labels[labels >= 0]
        labels = torch.cat([synthetic, labels.new_tensor([indices[sample.label] for sample in real])])
        return fit_prototypes(old.head, prototypes, [indices[n] for n in change.reshaped], z, labels, len(synthetic))

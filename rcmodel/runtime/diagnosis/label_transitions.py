"""Inference of a changed labeling rule: which labels the images of each old class now carry.

The images of each label are explained as a mixture of old classes. New classes, shifted images and corrected errors
are also predicted as old classes, so the explanation is accepted only for many images that are typical of them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from statistics import fmean, median

from torch import Tensor

from rcmodel.model.class_percentiles import ClassPercentiles
from rcmodel.runtime.detectors.label_window import MIN_PAIR_COUNT
from rcmodel.runtime.diagnosis.mixture import find_sources, fit_calibration
from rcmodel.runtime.diagnosis.two_sample_statistics import are_separable, is_part_missing
from rcmodel.runtime.model_comparison import compute_margins
from rcmodel.runtime.samples import LabeledSample, Samples, stack_labels
from rcmodel.runtime.versions import ModelVersion

MIN_TYPICALITY = 0.3  # the mean over images that belong to their predicted class, whose expectation is 0.5
# The mean logit margin, relative to that of the validation images of the predicted class, is 1 for random members
# of the class. For errors that land in it, it is 0.44 on CIFAR-10, and below 0.66 for 98% of the sets of 50.
MIN_MARGIN_RATIO = 0.66
MAX_RENAME_DEFICIT = 0.4  # in the same unit; about two standard errors for 30 images of a class with 75% recall
MIN_RENAME_CONCENTRATION = 0.9  # 30 of CIFAR-10's horses can reach 0.75 as deer, in a model without horses
MIN_PART_FRACTION = 0.2  # of a class's images, for a label to be one of its destinations
MIN_CONCENTRATION = 0.7  # the fraction of a part's images that are predicted as the class it was split from
MIN_SAMPLE_COUNT, MIN_RULE_SAMPLE_COUNT, DECISIVE_SAMPLE_COUNT = 5, 8, 18  # to test, to relabel, to stop waiting
MAX_TEST_SAMPLE_COUNT = 128
MIN_SEPARATION_AUROC, MIN_TYPICAL_SEPARATION_AUROC = 0.7, 0.8
MIN_NAME_SIMILARITY = 0.75

Moves = dict[str, list[str]]  # old class -> the labels that its images now carry


@dataclass
class LabelTransitions:
    moves: Moves = field(default_factory=dict)
    novel_labels: list[str] = field(default_factory=list)  # their images belong to no old class
    is_ambiguous: bool = False  # more labels may change the result, for example from a merger to an exchange
    noise_labels: list[str] = field(default_factory=list)
    mergers: Moves = field(default_factory=dict)  # moves that would remove a class, and so require confirmation


def infer_transitions(
    version: ModelVersion, fresh: Samples, earlier: Samples, new_labels: Sequence[str]
) -> LabelTransitions:
    """`fresh` are the samples since the change, `earlier` those before it, and `new_labels` may become classes."""
    known = set(version.classes)
    evidence = _Evidence(version, [s for s in fresh if s.label in known or s.label in new_labels], earlier)
    noise = [label for label in new_labels if evidence.is_label_noise(label)]
    changed = [label for label, sources in evidence.sources.items() if set(sources) != {label} and label not in noise]
    outliers = [label for label in changed if evidence.is_out_of_distribution(label)]
    destinations: dict[str, dict[str, float]] = defaultdict(dict)
    for label, sources in evidence.sources.items():
        # Under a shift all images are out of distribution, but an exchange still shows as whole classes swapping.
        if label in outliers and label in known and evidence.is_swapped_class(label):
            destinations[evidence.get_main_source(label)][label] = max(sources.values())
        elif label not in noise:
            for name, count in sources.items():
                if label not in outliers or name == label:
                    destinations[name][label] = count

    result, is_waiting = LabelTransitions(), False
    proposed: Moves = {}
    for name, counts in destinations.items():
        min_count = max(MIN_PAIR_COUNT, MIN_PART_FRACTION * sum(counts.values()))
        labels = sorted((label for label, n in counts.items() if n >= min_count), key=lambda label: label != name)
        if labels not in ([], [name]):
            proposed[name] = labels
    for name, labels in proposed.items():
        own_counts = [destinations.get(label, {}).get(label, 0) for label in labels if label not in proposed]
        is_uncertain = len(labels) > 1 or min(own_counts, default=math.inf) < MIN_SAMPLE_COUNT
        is_waiting |= is_uncertain and sum(destinations[name].values()) < DECISIVE_SAMPLE_COUNT * len(labels)
    explained: set[str] = set()
    for moves in _split_components(proposed):
        renames = [(name, labels[0]) for name, labels in moves.items() if len(labels) == 1 and labels[0] not in known]
        is_new_class = len(moves) == len(renames) == 1 and evidence.has_margin_deficit(*renames[0])
        if evidence.has_typical_margins(moves) and not is_new_class:
            explained.update(label for labels in moves.values() for label in labels)
            if min(destinations[name][label] for name in moves for label in moves[name]) < MIN_RULE_SAMPLE_COUNT:
                is_waiting = True
            else:
                is_doubtful = len(moves) == 1 and not all(evidence.is_certain_rename(label) for _, label in renames)
                (result.mergers if is_doubtful or _is_merger(moves, known) else result.moves).update(moves)
    result.novel_labels = [label for label in new_labels if label not in explained and label not in noise]
    # A class whose images all moved may have received images of no old class.
    reused = [label for label in outliers if label in result.moves and label not in explained]
    result.novel_labels += [label for label in reused if len(evidence.fresh[label]) >= MIN_SAMPLE_COUNT]
    small = [label for label in result.novel_labels if len(evidence.fresh[label]) < DECISIVE_SAMPLE_COUNT]
    is_waiting |= any(name in known or evidence.is_typical(name) or evidence.is_renamed_class(name) for name in small)
    result.noise_labels = [n for n in noise if evidence.is_typo(n) or len(evidence.fresh[n]) >= DECISIVE_SAMPLE_COUNT]
    result.is_ambiguous = is_waiting
    return result


def _split_components(moves: Moves) -> list[Moves]:
    """Partition `moves` into sets that share no class or label, each of which is accepted or refused as a whole."""
    components: list[set[str]] = []
    for name, labels in moves.items():
        linked = [names for names in components if not names.isdisjoint([name, *labels])]
        components = [names for names in components if names not in linked] + [{name, *labels}.union(*linked)]
    return [{name: labels for name, labels in moves.items() if name in names} for names in components]


def _is_merger(moves: Moves, classes: set[str]) -> bool:
    """Return whether some class of `moves` would be left with no label that is its own or a new one for it alone."""
    counts = Counter(label for labels in moves.values() for label in labels) + Counter(classes - moves.keys())
    return any(name not in labels and all(counts[label] > 1 for label in labels) for name, labels in moves.items())


class _Evidence:
    def __init__(self, version: ModelVersion, fresh: Samples, earlier: Samples) -> None:
        self.version, classes = version, version.classes
        # Sorting by digest mixes training and validation samples, whose features bracket those of new images.
        self.fresh, self.earlier = _group_by_label(fresh), _group_by_label(sorted(earlier, key=lambda s: s.digest))
        self.sources: dict[str, dict[str, float]] = {}  # label -> old class -> image count
        self.totals: dict[str, float] = defaultdict(float)  # old class -> image count
        validation = [sample for sample in earlier if sample.is_validation]
        self._logits, self._labels = version.compute_logits(validation), stack_labels(validation, version.model)
        calibrate = fit_calibration(self._logits.double().cpu().numpy(), self._labels.cpu().numpy())
        indices = {name: index for index, name in enumerate(classes)}
        for label, samples in self.fresh.items():
            probabilities = calibrate(version.compute_logits(samples).double().cpu().numpy())
            self.sources[label] = {classes[i]: n for i, n in find_sources(probabilities, indices.get(label)).items()}
            for name, count in self.sources[label].items():
                self.totals[name] += count

    def get_main_source(self, label: str) -> str:
        return max(self.sources[label], key=self.sources[label].__getitem__)

    def is_typical(self, label: str) -> bool:
        return self._get_typicality(label) >= MIN_TYPICALITY + 0.5 / len(self.fresh[label])

    def has_typical_margins(self, moves: Moves) -> bool:
        """Return whether the moved images are predicted as confidently as true members of their old classes.

        Corrected errors are not: they lie near the decision boundary.
        """
        samples = [sample for group in self.fresh.values() for sample in group]
        moved = [
            s for s in samples if s.predicted_class != s.label and s.label in moves.get(str(s.predicted_class), ())
        ]
        correct = [sample for sample in samples if sample.predicted_class == sample.label]
        threshold = MIN_MARGIN_RATIO + 1 / max(len(moved), 1)
        # A shift lowers all margins. It shows in the other classes, and cannot make a permutation look like errors.
        if len(correct) >= DECISIVE_SAMPLE_COUNT and all(len(labels) == 1 for labels in moves.values()):
            threshold *= min(1.0, self._compute_margin_ratio(correct))
        return bool(moved) and self._compute_margin_ratio(moved) >= threshold

    def is_certain_rename(self, label: str) -> bool:
        """Return whether nearly all its images match one class, or else most other classes' labels still arrive."""
        has_other_labels = 2 * len(self.fresh) > len(self.version.classes)
        return has_other_labels or self._is_concentrated(label, MIN_RENAME_CONCENTRATION)

    def has_margin_deficit(self, name: str, label: str) -> bool:
        """Return whether the margins for `name` of all images of `label` are lower than those of its own images."""
        index, logits = self.version.classes.index(name), self.version.compute_logits(self.fresh[label])
        reference = compute_margins(self._logits, self._labels)[self._labels == index]
        if (reference > 0).sum() < MIN_SAMPLE_COUNT:
            return False
        deficit = reference.mean() - compute_margins(logits, self._labels.new_full((len(logits),), index)).mean()
        return bool(deficit > MAX_RENAME_DEFICIT * reference[reference > 0].mean())

    def is_out_of_distribution(self, label: str) -> bool:
        """Return whether the images of `label` differ from the earlier images of its sources."""
        sources, new = self.sources[label], self._get_features(self.fresh[label])
        if sum(name != label and self.totals[name] - n >= MIN_SAMPLE_COUNT for name, n in sources.items()) > 1:
            return True  # it takes a part of several classes
        is_typical = self.is_typical(label)
        if min(len(new), *(len(self.earlier[name]) for name in sources)) < MIN_SAMPLE_COUNT:
            return not is_typical
        if (len(new) < DECISIVE_SAMPLE_COUNT and not is_typical) or self._get_typicality(label) < MIN_TYPICALITY / 2:
            return True
        # The reference needs the same class mix, or the mix alone would separate the two sets.
        scale = min(len(self.earlier[name]) / count for name, count in sources.items())
        scale = min(scale, MAX_TEST_SAMPLE_COUNT / sum(sources.values()))
        old = [sample for name, count in sources.items() for sample in self.earlier[name][: math.ceil(scale * count)]]
        min_auroc = MIN_TYPICAL_SEPARATION_AUROC if is_typical else MIN_SEPARATION_AUROC
        if not are_separable(new, self.version.extractor(old), min_auroc):
            return False
        main = self.get_main_source(label)  # one part of a split class also differs from the whole
        siblings = [other for other, names in self.sources.items() if other != label and set(names) == {main}]
        rest = [sample for other in siblings for sample in self.fresh[other]]
        if len(sources) > 1 or len(rest) < MIN_SAMPLE_COUNT or not (is_typical and self._is_concentrated(label)):
            return True
        return is_part_missing(new, self._get_features(rest), self._get_features(self.earlier[main]))

    def is_renamed_class(self, label: str) -> bool:
        """Return whether the label of its main source has stopped arriving while most other labels continue."""
        counts = {name: len(self.fresh.get(name, ())) for name in self.version.classes}
        source_count, usual_count = counts.pop(self.get_main_source(label)), median(counts.values() or [0])
        has_stopped = source_count <= MIN_PART_FRACTION * usual_count < len(self.fresh[label])
        return usual_count >= MIN_PAIR_COUNT and has_stopped and self._is_concentrated(label)

    def is_swapped_class(self, label: str) -> bool:
        """Return whether `label` has the majority of another class, and another label has the majority of its class."""
        receives = any(name != label and self._has_majority(label, name) for name in self.sources[label])
        return receives and any(other != label and self._has_majority(other, label) for other in self.sources)

    def is_label_noise(self, label: str) -> bool:
        """Return whether `label` is a rare label on typical images: a repeated typo, or one assigned at random."""
        is_rare = all(n < 2 * MIN_PART_FRACTION * self.totals[name] for name, n in self.sources[label].items())
        if not (is_rare and self.is_typical(label)) or (self._is_concentrated(label, 0.51) and not self.is_typo(label)):
            return False
        return len(self.fresh[label]) < DECISIVE_SAMPLE_COUNT or not self.is_out_of_distribution(label)

    def is_typo(self, label: str) -> bool:
        similarity = SequenceMatcher(None, label.casefold(), self.get_main_source(label).casefold()).ratio()
        return similarity >= MIN_NAME_SIMILARITY

    def _compute_margin_ratio(self, samples: Samples) -> float:
        """Without validation samples, return twice the mean percentile among the model's stored prototype distances."""
        version, logits = self.version, self.version.compute_logits(samples)
        predicted, margins = logits.argmax(1), compute_margins(self._logits, self._labels)
        if (is_correct := (margins > 0) & margins.isfinite()).sum() >= DECISIVE_SAMPLE_COUNT:
            margins, labels, class_count = margins[is_correct], self._labels[is_correct], logits.shape[1]
            sums = labels.bincount(margins, class_count) + MIN_SAMPLE_COUNT * margins.mean()
            means = sums / (labels.bincount(minlength=class_count) + MIN_SAMPLE_COUNT)  # shrunk to the pooled mean
            return float((compute_margins(logits, predicted) / means[predicted]).mean())
        if (scores := version.model.held_out) is None:
            return 1.0
        percentiles = ClassPercentiles(version.nearest_classes, version.model.head.logits_at(scores.distance[:, 0]))
        return 2 * fmean(percentiles([version.classes[index] for index in predicted], logits.amax(1).cpu()))

    def _is_concentrated(self, label: str, min_fraction: float = MIN_CONCENTRATION) -> bool:
        main = self.get_main_source(label)
        return fmean(sample.predicted_class == main for sample in self.fresh[label]) >= min_fraction

    def _get_typicality(self, label: str) -> float:
        return fmean(sample.typicality for sample in self.fresh[label])

    def _has_majority(self, label: str, name: str) -> bool:
        return self.sources[label].get(name, 0) > 0.5 * max(len(self.fresh[label]), self.totals[name])

    def _get_features(self, samples: Samples) -> Tensor:
        return self.version.extractor(samples[-MAX_TEST_SAMPLE_COUNT:])


def _group_by_label(samples: Samples) -> dict[str, list[LabeledSample]]:
    groups = defaultdict(list)
    for sample in samples:
        groups[sample.label].append(sample)
    return groups

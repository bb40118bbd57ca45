"""Carrying a model's prototypes, radii and calibration over to a changed list of classes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from rcmodel.data import Hierarchy
from rcmodel.model import Classifier

RADIUS_COVERAGE = 0.95

ClassMap = Mapping[str, Sequence[str]]


@torch.no_grad()
def transfer_classes_(
    model: Classifier, old: Classifier, sources: ClassMap, moves: ClassMap, learned: Mapping[str, Tensor]
) -> None:
    """Complete `model` after `set_classes`. Its `held_out` stays None if it must be calibrated from scratch.

    `sources` maps each class to the classes of `old` that it has images of, and `moves` is the inverse for those that
    change. `learned` has the head features z of the classes that are learned from images alone.
    """
    hierarchy, scores = model.hierarchy, old.held_out
    mappings = [_transfer_nodes_(model, old, sources, learned, level) for level in range(len(hierarchy.nodes))]
    if scores is None:
        return
    is_reshaped = bool(learned) or any(len(names) > 1 for names in sources.values())
    if not is_reshaped and list(map(len, mappings)) == list(map(len, old.hierarchy.nodes)):  # a permutation
        tables = [torch.tensor([mapping[node] for node in range(len(mapping))]) for mapping in mappings]
        nearest = torch.stack([table[nodes] for table, nodes in zip(tables, scores.nearest.T, strict=True)], 1)
        model.held_out = scores._replace(nearest=nearest)
        model.calibrator = old.calibrator.select_classes(tables[0].argsort().tolist())
    elif scores.log_odds is not None:  # cross-fitted scores are kept, and a new class gets the median intercept
        table = torch.tensor(hierarchy.indices([moves.get(name, [name])[0] for name in old.classes]))
        nearest = torch.tensor(hierarchy.ancestors).T[table[scores.nearest[:, 0]]]
        columns = torch.arange(len(hierarchy.nodes)).clamp_max(scores.distance.shape[1] - 1)
        model.held_out = scores._replace(nearest=nearest, distance=scores.distance[:, columns])
        median = old.classes[int(old.calibrator.intercepts.median(0).indices)]
        names = [(sources[name] or [median])[0] for name in model.classes]
        model.calibrator = old.calibrator.select_classes(old.hierarchy.indices(names))


def _transfer_nodes_(
    model: Classifier, old: Classifier, sources: ClassMap, learned: Mapping[str, Tensor], level: int
) -> dict[int, int]:
    """Copy the prototype and radius of each unchanged node, fit the others, and return old node -> new node."""
    new, classes = model.head[level], model.head[0]
    old_members = _list_members(old.hierarchy, level) if level < len(old.hierarchy.nodes) else []
    old_nodes = {frozenset(names): node for node, names in enumerate(old_members)}
    mapping = {}
    for node, names in enumerate(_list_members(model.hierarchy, level)):
        old_names = [source for name in names for source in sources[name]]
        match = old_nodes.get(frozenset(old_names))
        if match is not None and (level or names[0] not in learned):
            new.prototypes[node], new.radii[node] = old.head[level].prototypes[match], old.head[level].radii[match]
            mapping[match] = node
        elif level:
            members = classes.prototypes[new.ancestors == node]
            new.prototypes[node] = members.mean(0)
            new.radii[node] = (new.compute_distances(members)[:, node] + classes.radii[new.ancestors == node]).max()
        elif names[0] in learned:
            radius = new.compute_distances(learned[names[0]])[:, node].quantile(RADIUS_COVERAGE)
            new.radii[node] = radius.maximum(old.head[0].radii.median())
        else:
            rows = old.hierarchy.indices(old_names)
            distances = new.compute_distances(old.head[0].prototypes[rows])[:, node]
            new.radii[node] = (distances + old.head[0].radii[rows]).max()
    return mapping


def _list_members(hierarchy: Hierarchy, level: int) -> list[list[str]]:
    members: list[list[str]] = [[] for _ in hierarchy.nodes[level]]
    for name, node in zip(hierarchy.classes, hierarchy.ancestors[level], strict=True):
        members[node].append(name)
    return members

"""Sigmoid features, and the prototypes and radii of each level."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from rckernels.head import PrototypeHead
from rckernels.head.module import MIN_RADIUS, choose_logit_scale, create_hadamard_codes
from rcmodel.data import Hierarchy


class Prototypes(PrototypeHead):
    """One level. `ancestors` maps a class to its node here, and `is_group` marks nodes that are not classes."""

    ancestors: Tensor
    is_group: Tensor

    def __init__(self, prototypes: Tensor, hierarchy: Hierarchy, level: int) -> None:
        node_count, width = prototypes.shape
        super().__init__(width, node_count, sigmoid=False)  # `Head` applies one sigmoid for all levels
        self.to(prototypes)
        self.prototypes = nn.Parameter(prototypes)
        classes = set(hierarchy.branches)
        is_group = [node not in classes for node in hierarchy.nodes[level]]
        self.register_buffer("ancestors", torch.tensor(hierarchy.ancestors[level], device=prototypes.device))
        self.register_buffer("is_group", torch.tensor(is_group, device=prototypes.device))


class Head(nn.Module):
    def __init__(self, inputs: int, width: int, hierarchy: Hierarchy) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, width)
        self.scale = choose_logit_scale(width)
        codes = create_hadamard_codes(len(hierarchy.classes), width)
        self.levels = nn.ModuleList([Prototypes(codes, hierarchy, 0)])
        for level in range(1, len(hierarchy.nodes)):
            self.levels.append(Prototypes(_group_prototypes(codes, hierarchy.ancestors[level]), hierarchy, level))

    def __iter__(self) -> Iterator[Prototypes]:
        return cast(Iterator[Prototypes], iter(self.levels))

    def __getitem__(self, level: int) -> Prototypes:
        return cast(Prototypes, self.levels[level])

    def project(self, pooled: Tensor) -> Tensor:
        """The features before their sigmoid, in full precision whatever the backbone's."""
        with torch.autocast(pooled.device.type, enabled=False):
            return self.projection(pooled)

    def forward(self, pooled: Tensor) -> Tensor:
        """The features z of eq 5."""
        return self.project(pooled).sigmoid()

    def classify(self, pooled: Tensor) -> Tensor:
        """The logits of the backbone's pooled features."""
        return self.logits(self(pooled))

    def logits(self, z: Tensor) -> Tensor:
        return self.logits_at(self[0].compute_distances(z))

    def logits_at(self, distance: Tensor) -> Tensor:
        return -self.scale * distance

    @torch.no_grad()
    def clamp_radii_(self) -> None:
        for level in self:
            level.radii.clamp_(MIN_RADIUS, 1)

    @torch.no_grad()
    def regroup_(self, old: Hierarchy, new: Hierarchy, prototypes: Tensor) -> None:
        """Take `prototypes` for the classes of `new`. Groups that `old` had keep their own."""
        known = [dict(zip(nodes, level.prototypes, strict=True)) for nodes, level in zip(old.nodes, self, strict=True)]
        groups = {node: prototype for level in known[1:] for node, prototype in level.items()}
        self.levels = nn.ModuleList([Prototypes(prototypes.clone(), new, 0)])
        for level, nodes in list(enumerate(new.nodes))[1:]:
            ancestors = torch.tensor(new.ancestors[level], device=prototypes.device)
            rows = [groups.get(node, prototypes[ancestors == index].mean(0)) for index, node in enumerate(nodes)]
            self.levels.append(Prototypes(torch.stack(rows), new, level))


def _group_prototypes(codes: Tensor, ancestors: list[int]) -> Tensor:
    """As in the paper, each coordinate is that of one of the group's classes, drawn at random."""
    groups = torch.tensor(ancestors)
    members = [codes[groups == group] for group in range(max(ancestors) + 1)]
    return torch.cat([rows.gather(0, torch.randint(len(rows), (1, codes.shape[1]))) for rows in members])

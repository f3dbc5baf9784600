"""Rebuilds global tensors from the shards that ranks send."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from meshwright.strategies.ir.mesh import Mesh, Placements
from meshwright.strategies.plan import Plan


def assemble(shards: Mapping[int, Tensor], shape: Sequence[int], placements: Placements, mesh: Mesh) -> Tensor:
    """`shards` is keyed by rank."""
    whole = next(iter(shards.values())).new_empty(tuple(shape))
    for rank, shard in sorted(shards.items()):
        for there, here in placements.blocks(shape, mesh.coordinate(rank)):
            whole[there] = shard[here]
    return whole


def whole_weights(plan: Plan, by_rank: Mapping[int, Mapping[str, Tensor]]) -> tuple[dict[str, Tensor], list[str]]:
    """Every parameter, and the names of those whose copies on different ranks are not bit-identical."""
    weights, diverged = {}, []
    for name, parameter in plan.parameters.items():
        shards = {rank: held[name] for rank, held in by_rank.items() if name in held}
        weights[name] = whole = assemble(shards, parameter.shape, parameter.placements, plan.mesh)
        expected = (parameter.placements.take(whole, plan.mesh.coordinate(rank)) for rank in shards)
        if not all(map(_same, expected, shards.values())):
            diverged.append(name)
    return weights, diverged


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)

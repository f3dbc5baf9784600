"""Shares out among a stage's ranks the matrices that an optimizer needs whole, once the passes have placed them."""

import math
from collections.abc import Sequence

import torch
from torch import fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.differentiate.update import only_node
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, Site, TensorSpec, arguments
from meshwright.strategies.ir.stage_graph import Bucket, OptimizerTraits, Parameter, StageGraph

TRAFFIC = ("traffic:pieces", "traffic:results")


def matrix_owners(buckets: Sequence[Bucket], optimizer: OptimizerTraits, ranks: int) -> dict[Parameter, int]:
    """Which of the stage's ranks maps each matrix. The costliest go first, each to the rank with the least to do."""
    matrices = [x for each in buckets if each.updated_here for x in each.parameters if optimizer.maps_matrices(x.group)]
    owners, loads = {}, [0] * ranks
    for matrix in sorted(matrices, key=lambda x: (-optimizer.map_flops(x.shape), x.name)):
        owners[matrix] = loads.index(min(loads))
        loads[owners[matrix]] += optimizer.map_flops(matrix.shape)
    return owners


def share_out_matrices(stage: StageGraph, name: str, optimizer: OptimizerTraits) -> None:
    """The sizes and the arithmetic in the graph are the first rank's, which has the costliest matrix."""
    for bucket in () if optimizer.elementwise else stage.buckets:
        if bucket.updated_here and (bucket.sharding or bucket.parameters[0].placements.shards()):
            raise ConfigError(
                f"optim.name={name} needs whole parameters. Set parallel.mp=1 and passes.sharding.stage=0."
            )
    ranks, builder, update = stage.mesh.size // stage.mesh.pp, Builder(stage.graph), only_node(stage, ops.update)
    if not (owners := matrix_owners(stage.buckets, optimizer, ranks)):
        return
    dtype, own = next(iter(owners)).dtype, [x.shape for x, owner in owners.items() if not owner]
    if other := next((x for x in owners if x.dtype != dtype), None):
        raise ConfigError(
            f"optim.name={name} needs the layers' matrices in one type, but {other.name} is {other.dtype}."
        )
    held = sum(
        (slot.end - slot.offset) * len(bucket.held(1, 0)) // bucket.size
        for bucket in stage.buckets
        for slot in bucket.slots
        if slot.parameter in owners
    )
    sizes = sum(math.prod(x.shape) for x in owners) // ranks, held
    pieces, results = (TensorSpec((size, 1), dtype).empty() for size in sizes)

    def exchanged(x: fx.Node, name: str) -> fx.Node:
        if ranks == 1:
            return x
        with builder.at(Site()):
            traffic = builder.call(ops.read, name, val=TensorSpec((ranks, ranks), torch.int64).empty())
        return builder.collective(ops.all_to_all, x, stage.mesh.within_stage, traffic)

    with builder.before(update, module="matrices"):
        arrived = exchanged(builder.call(ops.directions, *arguments(update)[1:], val=pieces), TRAFFIC[0])
        mapped = builder.call(ops.map_matrices, arrived, sum(map(optimizer.map_flops, own)), val=results)
        update.args = (*update.args, exchanged(mapped, TRAFFIC[1]))

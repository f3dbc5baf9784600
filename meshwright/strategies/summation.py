"""How a job adds up its blocks and its samples. `passes/exact.py` has the way that keeps every bit."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from meshwright.conf.schema import Config
from meshwright.strategies.capture.routing import route_to_experts
from meshwright.strategies.differentiate.joint import differentiate
from meshwright.strategies.ir.graph import placements
from meshwright.strategies.ir.mesh import EXPERTS, PIPELINE, Coordinate, Mesh, Shard
from meshwright.strategies.ir.model_graph import Chunk, ModelGraph
from meshwright.strategies.ir.stage_graph import Gpu, Parameter, StageGraph


class JointGraphs(NamedTuple):
    parameters: Mapping[str, Parameter]  # as the ranks hold them
    representatives: Sequence[Coordinate]  # for each rank of a replica, the first one that runs the same graph
    stages: Sequence[Mapping[Coordinate, StageGraph]]  # by stage and representative


class Summation:
    """The plain way: each sum in whatever order is quickest on the layout. The methods are called in this order."""

    implied_passes: tuple[str, ...] = ()
    overflow_hint = ""  # ends the error of a step that is not finite
    has_digest = False  # each step reports a digest of the weights
    fuses_neighbours = True  # a compiled kernel may join ops whose neighbourhood changes with the layout
    skips_padding = True

    def settle(self, config: Config) -> Config:
        return config

    def takes_pass(self, each: Any) -> bool:
        return True

    def set_mesh(self, model: ModelGraph, config: Config) -> None:
        """Gives the model the layout that it is placed on."""
        model.mesh = Mesh.of(config.parallel)

    def route(self, model: ModelGraph) -> dict[str, Shard]:
        """Sends a mixture's rows to where their experts are held. Gives the split of each parameter of experts."""
        return route_to_experts(model) if model.mesh.ep > 1 else {}

    def joint_graphs(
        self, model: ModelGraph, chunks: Sequence[Chunk], placed: dict[str, Parameter], config: Config, gpu: Gpu | None
    ) -> JointGraphs:
        pp, firsts = model.mesh.pp, first_with_same_shapes(model)
        stages = [
            {at: differentiate(model, chunks[s::pp], placed, at.on(PIPELINE, s), gpu) for at in dict.fromkeys(firsts)}
            for s in range(pp)
        ]
        return JointGraphs(placed, firsts, stages)

    def after_passes(self, stage: StageGraph) -> None:
        """The passes have settled how the gradients' sums travel."""

    def on_rank(self) -> contextlib.AbstractContextManager[None]:
        """Around all of a rank's work."""
        return contextlib.nullcontext()


def first_with_same_shapes(model: ModelGraph) -> list[Coordinate]:
    """For each rank of a replica, the first one whose shards all have the same sizes."""
    placed = {placements(node) for node in model.graph.nodes if "placements" in node.meta}
    cuts = {(axis, sizes) for each in placed for axis, shard in each.shards().items() for sizes in shard.each_part}
    replica = model.mesh.replica()
    shapes = [[sizes[at[axis]] for axis, sizes in cuts if axis != EXPERTS] for at in replica]
    return [replica[shapes.index(shape)] for shape in shapes]

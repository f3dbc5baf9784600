"""The same bits on every layout. The model is placed on one finest layout, which `differentiate.blocks` then runs."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import PositiveInt

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.strategies.capture.routing import route_to_experts
from meshwright.strategies.differentiate import blocks
from meshwright.strategies.differentiate.between_blocks import BLOCK_AXES
from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import operands, shape_of
from meshwright.strategies.ir.mesh import PIPELINE, Coordinate, Mesh, Shard
from meshwright.strategies.ir.model_graph import Chunk, ModelGraph
from meshwright.strategies.ir.stage_graph import Gpu, Parameter, StageGraph
from meshwright.strategies.passes.amp import Amp
from meshwright.strategies.passes.base import PassBase, PassContext, PassType
from meshwright.strategies.passes.fuse_linear_cross_entropy import FuseLinearCrossEntropy
from meshwright.strategies.passes.sequence_parallel import SequenceParallel
from meshwright.strategies.summation import JointGraphs, Summation, first_with_same_shapes


class Exact(PassBase):
    name: ClassVar[str] = "exact"
    type: ClassVar[PassType] = PassType.COMMUNICATION
    keeps_bits: ClassVar[bool] = True
    has_own_bits: ClassVar[bool] = True

    mp: PositiveInt | None = None
    cp: PositiveInt = 1
    fused: bool = True

    def check_self(self, context: PassContext) -> str | None:
        if context.config.fetch:
            return "fetch cannot join a value's blocks. Leave it unset."
        return None

    def check_conflict(self, other: PassBase) -> str | None:
        if isinstance(other, Amp) and other.dtype == "fp16":
            return "fp16's loss scale would overflow the sums of gradients, so use bf16."
        if isinstance(other, FuseLinearCrossEntropy) and other.chunk_mib:
            return "its chunk_mib changes the order of sums."
        if not other.keeps_bits:
            return "its kernels may round by the layout."
        return None if summation_of([self]).takes_pass(other) else "passes.exact.fused=false leaves out its kernels."

    def apply(self, target: ModelGraph, context: PassContext) -> None:
        target.remakes_in_backward &= context.config.has_pass(SequenceParallel.name)
        finest = f"passes.exact.mp={target.mesh.mp}" + f" and passes.exact.cp={self.cp}" * (self.cp > 1)
        context.note(f"Each sample runs by itself, in the {target.mesh.mp * self.cp} blocks of {finest}.")
        if self.mp is None and context.device == "cuda" and (run := target.mesh.mp // context.mesh.mp) > 2:
            target.notices += (
                f"Each GPU runs {run} blocks in turn, so that parallel.mp={target.mesh.mp} would give the same bits. "
                f"If the run will never need that, passes.exact.mp={context.mesh.mp} is several times as fast.",
            )


def is_fusion(name: str) -> bool:
    """Whether `passes.exact.fused=false` leaves this pass out."""
    found = PassBase.registry.get(name)
    return found is not None and found.has_own_bits and found.type is PassType.FUSION


def summation_of(passes: Iterable[PassBase]) -> Summation:
    return next((ExactSummation(x.mp, x.cp, x.fused) for x in passes if isinstance(x, Exact)), Summation())


@dataclass(frozen=True)
class ExactSummation(Summation):
    """Blocks are added in one fixed tree, and samples as whole numbers."""

    mp: int | None  # of the finest layout, unless the model's heads decide
    cp: int
    fused: bool

    implied_passes = (SequenceParallel.name, FuseLinearCrossEntropy.name)  # so that they cannot change the bits
    overflow_hint = " Under passes.exact, a sample's gradient also overflows if an element of it is beyond about 500."
    has_digest = True
    fuses_neighbours = False
    skips_padding = False

    def settle(self, config: Config) -> Config:
        if config.parallel.searched:
            raise ConfigError(
                "parallel=auto cannot cost passes.exact. Plan without that pass, and give the layout it picks."
            )
        if (size := config.parallel.micro_batch_size or 1) > 1:
            raise ConfigError(
                f"parallel.micro_batch_size={size} would have no effect, as passes.exact runs each sample by itself. "
                "Leave it unset."
            )
        if not ENGINES[config.engine].takes_pass(Exact):
            raise ConfigError(f"engine={config.engine} cannot run passes.exact. Use engine=torch, which can.")
        is_fused = self.fused and any(is_fusion(name) for name in config.passes if config.has_pass(name))
        own = config.passes.get(Exact.name, {}) | {"fused": is_fused}  # which a resumed run then keeps
        config = config.replace(passes=config.passes | {Exact.name: own})
        return config.replace(parallel={"micro_batch_size": 1}, run={"deterministic": True}, compare={"locate": False})

    def takes_pass(self, each: PassBase) -> bool:
        return each.keeps_bits and (self.fused or not is_fusion(each.name))

    def set_mesh(self, model: ModelGraph, config: Config) -> None:
        mesh, length = Mesh.of(config.parallel), config.data.seq_len or 1
        model.mesh = mesh.on("mp", self.mp or _most_blocks(model, length // self.cp, config)).on("cp", self.cp)
        for axis in (axis for axis in BLOCK_AXES if model.mesh[axis] % mesh[axis]):
            raise ConfigError(
                f"parallel.{axis}={mesh[axis]} does not divide passes.exact.{axis}={model.mesh[axis]}. Choose a "
                f"divisor, or set passes.exact.{axis} to a multiple of it in every run that is to have the same bits."
            )
        if length % self.cp:
            raise ConfigError(f"passes.exact.cp={self.cp} does not divide data.seq_len={length}. Change one of them.")
        if model.mesh.mp != mesh.mp:
            model.mp_key = "passes.exact.mp"

    def route(self, model: ModelGraph) -> dict[str, Shard]:
        """On every layout, so that each expert's products are whole."""
        has_experts = model.graph.find_nodes(op="call_function", target=ops.experts)
        return route_to_experts(model, sends_biases=True) if has_experts or model.mesh.ep > 1 else {}

    def joint_graphs(
        self, model: ModelGraph, chunks: Sequence[Chunk], placed: dict[str, Parameter], config: Config, gpu: Gpu | None
    ) -> JointGraphs:
        mesh, samples = Mesh.of(config.parallel), config.train.global_batch_size
        of_blocks = first_with_same_shapes(model)
        runs = [
            [of_blocks[model.mesh.rank(x)] for x in blocks.blocks_of(model.mesh, mesh, at)] for at in mesh.replica()
        ]
        firsts = [mesh.replica()[runs.index(each)] for each in runs]

        def joint(at: Coordinate) -> StageGraph:
            own = chunks[at.pp :: mesh.pp]
            return blocks.differentiate_in_blocks(model, own, placed, of_blocks, mesh, at, gpu, samples)

        stages = [{at: joint(at.on(PIPELINE, stage)) for at in dict.fromkeys(firsts)} for stage in range(mesh.pp)]
        return JointGraphs({name: blocks.coarsened(each, mesh.mp) for name, each in placed.items()}, firsts, stages)

    def after_passes(self, stage: StageGraph) -> None:
        blocks.count_gradients_back(stage)

    @contextlib.contextmanager
    def on_rank(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # torch's CPU kernels round by how their threads share the work
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _most_blocks(model: ModelGraph, length: int, config: Config) -> int:
    calls = model.graph.find_nodes(op="call_function", target=ops.attention)
    heads = {(shape_of(operands(x)[0])[1], shape_of(operands(x)[1])[1]) for x in calls}
    most = max(length, 1) if heads and config.rules.mp else 1
    return next(
        count
        for count in (8, 4, 2, 1)
        if count <= most and all(q % count == 0 and (kv % count == 0 or count % kv == 0) for q, kv in heads)
    )

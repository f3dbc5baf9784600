"""A stage's forward as the tree of modules that DeepSpeed needs."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.pipe import PipelineModule, TiedLayerSpec
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from meshwright.strategies.deepspeed.kernels import releasing_linear
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.lowering import Block
from meshwright.strategies.ir.mesh import AXES, EXPERTS
from meshwright.strategies.partition.codegen import global_names
from meshwright.strategies.plan import Plan
from meshwright.strategies.torch_private import aten
from meshwright.trainer.engines.deepspeed.collectives import Collectives

Inputs = dict[str, Any]  # of one micro-batch

_KEEP_PRODUCTS = partial(create_selective_checkpoint_contexts, [aten.mm.default, aten.addmm.default])


class StageModule(nn.Module):
    """Each call takes the next of `waiting`: any stage may need the batch, but DeepSpeed feeds only the two ends.

    Stages pass one float32 tensor, because the pipeline engine runs a whole backward for each tensor that it sent.
    """

    def __init__(
        self, plan: Plan, rank: int, device: torch.device, weights: Mapping[str, nn.Parameter], comm: Collectives
    ) -> None:
        super().__init__()
        assert plan.deepspeed is not None
        at = plan.mesh.coordinate(rank)
        self.program = plan.deepspeed.forwards[at.pp][at.mp]
        self.is_last, self.micro_batches = at.pp == plan.mesh.pp - 1, plan.micro_batches
        self.waiting: deque[Inputs] = deque()
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=device)
        kernels = dict(self.program.kernels)
        if plan.deepspeed.zero_stage == 3:
            kernels |= {name: releasing_linear for name, kernel in kernels.items() if kernel is ops.linear}
        buffers: dict[str, Any] = {f"constant:{name}": x.to(device) for name, x in plan.constants.items()}
        buffers |= {f"coordinate:{axis}": torch.tensor(at[axis], device=device) for axis in (*AXES, EXPERTS)}
        names: dict[str, Any] = global_names(device) | {
            "comm": comm,
            "state": SimpleNamespace(buffers=buffers | {"collectives": comm}),
            "kernels": SimpleNamespace(**kernels),
        }
        exec(compile(self.program.source, f"<forward of rank {rank}>", "exec"), names)
        self.blocks = nn.ModuleList(
            _BlockModule(block, names[block.name], [weights[name] for name in block.parameters], self.waiting)
            for block in self.program.blocks
        )
        used = {name for block in self.program.blocks for name in block.parameters}
        self.unused = nn.ParameterList(weight for name, weight in weights.items() if name not in used)

    def forward(self, arrived: Tensor) -> Tensor:
        values = self._unpack(arrived)
        for block, module in zip(self.program.blocks, self.blocks, strict=True):
            values.update(zip(block.gives, module(*(values[name] for name in block.takes)), strict=True))
        inputs = self.waiting.popleft()
        sent = [values[name] for name in self.program.sent]
        if self.is_last:
            (loss,), summed = sent, sent[0].detach()
            self.loss_sum += summed
            # Its gradient is weighted already. DeepSpeed averages micro-batches, and may print the value.
            return (loss - summed + summed * inputs["mean_weight"]) * self.micro_batches
        flat = [x.float().contiguous().view(-1) for x in sent]
        return torch.cat(flat) if len(flat) > 1 else flat[0]

    def _unpack(self, arrived: Tensor) -> dict[str, Tensor]:
        specs = self.program.received
        parts = arrived.split([math.prod(spec.shape) for spec in specs.values()]) if len(specs) > 1 else [arrived]
        return {name: x.view(spec.shape).to(spec.dtype) for (name, spec), x in zip(specs.items(), parts, strict=False)}


class _BlockModule(nn.Module):
    """ZeRO-3 gathers a module's own parameters around its forward, and again around its backward."""

    def __init__(
        self, block: Block, function: Callable[..., Any], weights: Sequence[nn.Parameter], waiting: deque[Inputs]
    ) -> None:
        super().__init__()
        self.function, self.weights, self.waiting, self.recompute = function, tuple(weights), waiting, block.recompute
        for index, weight in enumerate(weights):
            self.register_parameter(str(index), weight)

    def forward(self, *values: Tensor) -> tuple[Tensor, ...]:
        run = partial(self.function, self.waiting[0], *self.weights)
        if self.recompute is None or not torch.is_grad_enabled():
            return run(*values)
        options: dict[str, Any] = {"context_fn": _KEEP_PRODUCTS} if self.recompute == "selective" else {}
        return checkpoint(run, *values, use_reentrant=False, preserve_rng_state=False, **options)


def as_pipeline(plan: Plan, stage: StageModule, weights: Mapping[str, nn.Parameter], topology: Any) -> PipelineModule:
    """DeepSpeed takes no cuts, so every stage gets equally many layers: one for each tied weight, and its forward."""
    tied = [parameter for parameter in plan.parameters.values() if len(parameter.stages) > 1]
    layers: list[Any] = []
    for index in range(plan.mesh.pp):
        for number, parameter in enumerate(tied):
            held = [weights.get(parameter.name)]  # only this rank's stage is built
            spec = TiedLayerSpec(str(number), nn.ParameterList, held, forward_fn=_pass_on, tied_weight_attr=["0"])
            layers.append(spec if index in parameter.stages else nn.Identity())
        layers.append(stage)
    with torch.no_grad():  # it broadcasts into the tied weights
        return PipelineModule(layers, topology=topology, partition_method="uniform")


def _pass_on(_module: nn.Module, x: Tensor) -> Tensor:
    return x

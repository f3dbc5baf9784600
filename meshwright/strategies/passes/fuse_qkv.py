"""One product for the linear layers that share an input, such as q, k and v."""

import operator
from collections import defaultdict
from typing import ClassVar

from torch import fx

from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, ancestors, arguments, placements, prune, site
from meshwright.strategies.ir.mesh import Partial
from meshwright.strategies.ir.model_graph import ModelGraph, Source
from meshwright.strategies.passes.adapters import fuse_adapters
from meshwright.strategies.passes.base import PassBase, PassContext, PassType

FUSES_ADAPTERS = {"cuda"}  # the devices


class FuseQKV(PassBase):
    """Each rank joins its own shards of the weights once a step. The parameters keep their names and shapes.

    On a GPU, where each kernel's launch counts, their low-rank adapters are joined too.
    """

    name: ClassVar[str] = "fuse_qkv"
    on_deepspeed: ClassVar[bool] = True
    type: ClassVar[PassType] = PassType.FUSION
    keeps_bits: ClassVar[bool] = True
    has_own_bits: ClassVar[bool] = True

    def apply(self, target: ModelGraph, context: PassContext) -> None:
        builder, sources, trained = Builder(target.graph), target.sources(), target.trained()
        siblings: dict[object, list[fx.Node]] = defaultdict(list)
        for node in target.graph.find_nodes(op="call_function", target=ops.linear):
            x, weight, bias = arguments(node)
            fixed = all(sources[part] is Source.WEIGHTS for part in (weight, bias) if part is not None)
            if fixed and not isinstance(placements(node).mp, Partial):
                kind = bias is None, weight in trained, bias in trained, type(placements(weight).mp)
                siblings[x, site(node).layer, kind].append(node)
        for group in (group for group in siblings.values() if len(group) > 1):
            first = group[0]
            x, weights, biases = zip(*map(arguments, group), strict=True)
            biases = tuple(filter(None, biases))
            for node in sorted(ancestors([*weights, *biases])):
                if node > first:
                    first.prepend(node)
            module = site(first).module.rpartition(".")[0]
            with builder.before(first, module=module):
                joined = builder.call(ops.joined_linear, x[0], list(weights), list(biases), placed=placements(first))
            for index, node in enumerate(group):
                with builder.before(first, module=site(node).module):
                    node.replace_all_uses_with(builder.call(operator.getitem, joined, index, placed=placements(node)))
        if context.device in FUSES_ADAPTERS and not ENGINES[context.config.engine].uses_autograd:
            prune(target.graph)
            fuse_adapters(target)

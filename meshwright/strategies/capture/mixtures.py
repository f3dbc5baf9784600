"""What a step adds to each mixture of experts: a count of its load, and a loss that evens it."""

from collections import Counter

import torch
from torch import fx

from meshwright.conf.errors import ConfigError
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import Builder, ancestors, arguments, shape_of, site, value
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.torch_private import aten

_ROUTERS = (ops.linear, aten.matmul.default, aten.mm.default)


def watch_mixtures(model: ModelGraph, balance: float) -> None:
    products = model.graph.find_nodes(op="call_function", target=ops.experts)
    mixtures = {arguments(node)[1]: node for node in products}  # by their choices
    if balance and not mixtures:
        raise ConfigError(f"loss.balance={balance}, but the model routes no tokens to experts. Set loss.balance=0.")
    builder, seen = Builder(model.graph), Counter[int]()
    for choices, node in mixtures.items():
        layer, experts = site(node).layer, shape_of(arguments(node)[2])[0]
        with builder.before(node):
            builder.call(ops.count_choices, choices, experts, f"{layer}.{seen[layer]}" if seen[layer] else str(layer))
            seen[layer] += 1
            if balance:
                terms = _balance_terms(builder, choices, experts, shape_of(model.inputs("batch")["tokens"]))
                scaled = builder.call(aten.mul.Scalar, terms, experts / len(mixtures) / shape_of(choices)[1])
                builder.call(ops.add_to_objective, scaled, "balance", balance, "tokens")


def _balance_terms(builder: Builder, choices: fx.Node, experts: int, batch: tuple[int, ...]) -> fx.Node:
    """For each sample and expert: the share of the tokens that chose it, times the sum of their probabilities."""
    nearby = ancestors([choices], within=lambda node: site(node).layer == site(choices).layer)
    routers = [node for node in nearby if node.target in _ROUTERS and shape_of(node)[-1] == experts]
    if not routers or value(max(routers)).numel() != torch.Size((*batch, experts)).numel():
        raise ConfigError(
            f"loss.balance needs a router that scores each token for each expert, but {site(choices).module} chooses "
            "in another way. Set loss.balance=0."
        )
    logits = builder.call(aten.reshape.default, max(routers), [*batch, experts])
    probabilities = builder.call(aten.softmax.int, logits, -1, torch.promote_types(value(logits).dtype, torch.float32))
    nothing = builder.call(aten.zeros_like.default, probabilities)
    by_sample = builder.call(aten.reshape.default, choices, [*batch, shape_of(choices)[1]])
    shares = builder.call(aten.mean.dim, builder.call(aten.scatter.value, nothing, -1, by_sample, 1), [1])
    return builder.call(aten.mul.Tensor, shares, builder.call(aten.sum.dim_IntList, probabilities, [1]))

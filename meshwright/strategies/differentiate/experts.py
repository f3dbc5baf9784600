"""How a mixture's products, and the count of its choices, run on one rank."""

from torch import fx

from meshwright.strategies.differentiate.local import LocalBuilder, Lowered, Terms
from meshwright.strategies.ir.graph import Role, arguments, operands, placements, shape_of
from meshwright.strategies.ir.model_graph import Source
from meshwright.strategies.kernels import experts
from meshwright.strategies.torch_private import aten


def routes(builder: LocalBuilder, node: fx.Node) -> list[fx.Node]:
    """The products of one mixture sort their tokens once."""
    _, choices, weight, _ = arguments(node)
    local = builder.local[choices]
    made = next((user for user in local.users if user.target is experts.route), None)
    return builder.unpack(made or builder.call(experts.route, local, shape_of(weight)[0]))


def lower_experts(builder: LocalBuilder, node: fx.Node) -> Lowered:
    x, _, weight, summed = arguments(node)
    rows, matrices, route = builder.local[x], builder.local[weight], routes(builder, node)

    def pullback(seed: fx.Node) -> Terms:
        if builder.needs_gradient(x):
            flipped = builder.call(aten.transpose.int, matrices, 1, 2)
            yield x, builder.call(experts.expert_product, seed, *route, flipped, len(shape_of(x)) == 2)
        if builder.needs_gradient(weight):
            with builder.at(role=Role.BACKWARD if builder.sources[weight] is Source.ACTIVATION else Role.WEIGHT):
                term = builder.call(experts.expert_weight_gradient, seed, rows, *route)
            yield weight, term

    return builder.call(experts.expert_product, rows, *route, matrices, summed), pullback


def lower_count(builder: LocalBuilder, node: fx.Node) -> Lowered:
    choices, count, name = arguments(node)
    counted = [builder.local[x] for x in operands(node)[1:]]
    builder.sums.append((name, builder.call(experts.count, builder.local[choices], count, *counted), placements(node)))
    return None, None

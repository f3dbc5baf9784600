"""Sends a token across the network once for each node that holds any of its experts, and not for each of those.

It goes to its relay there, the rank with the sender's place in that node, which hands it to the experts' ranks. On the
way back the relay adds up the token's rows. On meta tensors, the counts are those that the plan stands in.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from meshwright.strategies.kernels.routing import rows_to_tokens, undoing
from meshwright.strategies.kernels.traits import kernel, planned_on_host, stream


def nodes_visited(nodes: int, choices: int) -> float:
    """By a token on average, if it chooses at random."""
    return nodes * (1 - (1 - 1 / nodes) ** choices)


def nodes_of_experts(like: Tensor, held: Sequence[int], per_node: int) -> Tensor:
    """And after them no node, for a pair that another rank sends."""
    found = [rank // per_node for rank, count in enumerate([*held, 1]) for _ in range(count)]
    return torch.tensor(found, device=like.device)


def find_visits(choices: Tensor, homes: Tensor, coordinate: Tensor, per_node: int) -> Sequence[Tensor]:
    """From the choices of this rank's counterpart in every node: how many tokens go from each node to each, this
    rank's tokens by the node that they go to, and which arrival each pair is that it hands on, by expert.

    The last two have spare entries at their ends, so that the host need not wait here.
    """
    nodes, tokens, each = choices.shape
    node, stops = (coordinate // per_node).view(1), homes[choices]
    visits = (stops.unsqueeze(1) == torch.arange(nodes, device=choices.device).view(-1, 1, 1)).any(-1)
    leaving = visits.index_select(0, node).flatten().logical_not().argsort(stable=True) % tokens
    arrivals = visits.index_select(1, node).flatten().cumsum(0) - 1
    pairs = torch.where(stops == node, choices, len(homes)).flatten().argsort(stable=True)
    return visits.sum(-1), leaving, arrivals[pairs // each]


@planned_on_host(calls=30, kernels=3)
def plan_relay(
    counts: Tensor, visits: Sequence[Tensor], coordinate: Tensor, held: Sequence[int], rows: tuple[int, int]
) -> Sequence[Tensor]:
    """The traffic across the nodes and back, and within this one and back; the tokens to send; the arrivals to hand
    on; an empty row for each arrival; and the pairs that come to this rank by relay, expert and node.

    `rows` stands in for the numbers of arrivals and of pairs.
    """
    across, leaving, handed_on = visits
    nodes, per_node = len(across), len(held) // len(across)
    if counts.is_meta:
        traffic = [(nodes, nodes)] * 2 + [(per_node, per_node)] * 2
        shapes = *traffic, rows[:1], rows[1:], (rows[0], 0), (per_node, max(held), nodes)
        return [counts.new_empty(shape) for shape in shapes]
    index, across, by_place = int(coordinate), across.cpu(), counts.view(nodes, per_node, -1)
    node, place = divmod(index, per_node)
    by_holder = by_place.cpu().sum(0).split(list(held), 1)[node * per_node : (node + 1) * per_node]
    within = torch.stack([each.sum(1) for each in by_holder], 1)
    sent, arriving, pairs = (int(each.sum()) for each in (across[node], across[:, node], within[place]))
    own = by_place.narrow(2, sum(held[:index]), held[index]).permute(1, 2, 0)
    return across, across.t(), within, within.t(), leaving[:sent], handed_on[:pairs], own.new_empty(arriving, 0), own


def sort_relayed(counts: Tensor, like: Tensor) -> Sequence[Tensor]:
    """The order that sorts the pairs by expert and sender, as if they had come directly, and the one that undoes it."""
    per_node, experts, nodes = counts.shape
    places = torch.arange(counts.numel(), device=like.device).view(experts, nodes, per_node).permute(2, 0, 1)
    order = places.flatten().repeat_interleave(counts.flatten(), output_size=len(like)).argsort(stable=True)
    return order, undoing(order)


@kernel(stream)
def rows_to_arrivals(rows: Tensor, handed_on: Tensor, arrivals: Tensor) -> Tensor:
    return rows_to_tokens(rows, handed_on, len(arrivals), 1, summed=True)

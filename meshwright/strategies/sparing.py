"""Finds the work that a CPU may leave out of a step on packed records: their padding, and a pair's second prompt."""

from dataclasses import replace

from torch import fx

from meshwright.conf.schema import Config
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.batch import field_placements
from meshwright.strategies.ir.definitions import definition, has_active_dropout
from meshwright.strategies.ir.graph import arguments, placements, shape_of, site
from meshwright.strategies.ir.model_graph import BALANCE, ModelGraph
from meshwright.strategies.passes.manager import PassManager
from meshwright.strategies.place.following import Along, MixedError, follow_dim


def allow_sparing(model: ModelGraph, config: Config, passes: PassManager) -> None:
    """Call before the documents are kept apart, which refuses a model in which any token reaches another's.

    A user's pass may do anything with any token.
    """
    is_on_records = config.device == "cpu" and config.data.packing == "documents"
    nodes = list(model.graph.nodes)
    is_allowed = passes.summation.skips_padding and all(each.is_built_in() for each in passes.passes.values())
    model.ignores_padding = is_on_records and is_allowed and not any(map(_sees_every_token, nodes))
    has_masks = config.loss.dropout is not False and any(map(has_active_dropout, nodes))
    model.may_reseat = model.ignores_padding and not has_masks
    has_pairs = config.loss.reads_log_probabilities
    model.shares_prefixes = model.may_reseat and has_pairs and all(_lets_prefix_be_shared(x, config) for x in nodes)


def _sees_every_token(node: fx.Node) -> bool:
    """Whether padding may count in its effect, or get a gradient from it. What watches a mixture leaves it out."""
    if node.target is ops.add_to_objective:
        return arguments(node)[1] != BALANCE
    if node.target is ops.count_choices:
        return "counted" not in node.kwargs
    return node.target in ops.EFFECTS or node.target in ops.GRADIENT_MARKS


def _lets_prefix_be_shared(node: fx.Node, config: Config) -> bool:
    """One answer then lies backwards, which only attention over all its keys cannot tell. A mixture counts tokens."""
    if node.target is ops.attention:
        window = node.kwargs.get("window")
        return window is None or (isinstance(window, int) and window >= (config.data.seq_len or 0))
    return node.target is not ops.experts and definition(node.target).documents is None


def linears_by_token(model: ModelGraph) -> list[fx.Node]:
    """Those whose rows are the batch's tokens in their order, if padding may be left out of them."""
    if not model.ignores_padding:
        return []
    samples, length = shape_of(model.inputs("batch")["tokens"])
    try:
        by_sample, by_position = follow_dim(model, 0), follow_dim(model, 1)
    except MixedError:  # its documents cannot be packed, which is refused next
        return []
    forms = {(samples, length): (Along(0, 1), Along(1, 1)), (samples * length,): (Along(0, length), Along(0, 1))}

    def is_by_token(node: fx.Node) -> bool:
        form = forms.get(shape_of(node)[:-1])
        return form is not None and by_position.get(node) == form[1] and (samples == 1 or by_sample[node] == form[0])

    return list(filter(is_by_token, model.graph.find_nodes(op="call_function", target=ops.linear)))


def mark_by_token(model: ModelGraph, linears: list[fx.Node]) -> None:
    """Of those, the ones of which a rank has the same tokens as it has of the batch."""
    shape = shape_of(model.inputs("batch")["tokens"])
    field, alive = field_placements("tokens", shape, model.mesh), set(model.graph.nodes)
    for node in (node for node in linears if node in alive and not site(node).routed):
        placed = placements(node)
        if len(shape_of(node)) == 3:
            is_alike = (placed["dp"], placed["cp"]) == (field["dp"], field["cp"])
        else:
            rows = placed.shards().get("dp")
            is_alike = model.mesh.cp == 1 and (model.mesh.dp == 1 or (rows is not None and rows.dim == 0))
        if is_alike:
            node.meta["site"] = replace(site(node), by_token=True)

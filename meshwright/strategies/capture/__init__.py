"""Captures a model and its loss as one forward graph with eager mode's meaning, and with no weight allocated."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from torch import fx, nn

from meshwright.conf.errors import ConfigError, suggest
from meshwright.strategies.capture.constant_order import order_constants, renumber_constants
from meshwright.strategies.capture.eval_path import EvalPath, check_draws_nothing, differ_only_by_dropout
from meshwright.strategies.capture.faults import refusal
from meshwright.strategies.capture.own_loss import check_own_loss
from meshwright.strategies.capture.recorder import LAYER
from meshwright.strategies.capture.recurrences import expose_recurrences
from meshwright.strategies.capture.sameness import first_with_other_numbers
from meshwright.strategies.capture.samples import follow_samples, unique_batch_size
from meshwright.strategies.capture.tracing import Trace, TraceSetting, trace
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.definitions import has_active_dropout
from meshwright.strategies.ir.graph import arguments, changed_site, op_name, prune, site, value
from meshwright.strategies.ir.model_graph import ModelGraph
from meshwright.strategies.place.following import Along, MixedError

GRADIENT_PREFIX = "grad:"
_ONE_MICRO_BATCH = (
    "so micro-batches would change the result. Keep each sample's result its own, or run the batch as one micro-batch "
    "on one stage"
)


def capture(
    model: nn.Module,
    batch: int,
    seq_len: int,
    fetch: Sequence[str] = (),
    setting: TraceSetting = TraceSetting(),  # noqa: B008 (it is frozen)
    *,
    parts: int | None = None,
    validates: bool = False,
    checks_own_loss: bool = False,
    eval_without_dropout: bool = False,
) -> ModelGraph:
    """`model` maps token ids to logits. `fetch` names modules whose outputs or gradients to hand back.

    `parts` says that a step runs the graph on that many parts of its batch, and `validates` that the graph also gives
    a validation loss, by the model's eval path. Each takes one more trace, as `checks_own_loss` may.
    """
    traced = trace(model, batch, seq_len, setting)
    writer, layers = traced.recorder.writer, tuple(traced.recorder.layers)
    graph, notices = writer.graph, check_own_loss(model, traced, setting) if checks_own_loss else []
    if parts is not None:
        _locate_samples(traced, model, batch, seq_len, setting, parts)
    if validates and setting.training:
        traced = _with_eval_path(traced, model, replace(setting, training=False), parts, eval_without_dropout)
    elif validates and not eval_without_dropout:
        check_draws_nothing(traced)
    traced.unfold()
    _number_layers(graph, layers)
    tokens = next(node for node in graph.find_nodes(op="placeholder") if "batch" in node.meta)
    targets = traced.recorder.node_of(traced.recorder.add_input("batch", "targets", value(tokens)))
    writer.meta = {}
    with writer.at(module="loss", layer=len(layers)):
        graph.output(writer.call(ops.cross_entropy, traced.logits, targets))
    _add_fetches(traced, fetch, known=[name for name, _ in model.named_parameters()])
    prune(graph)
    expose_recurrences(graph)
    for node in graph.find_nodes(op="placeholder"):
        if {"constant", "unread"} & node.meta.keys() and not node.users:
            graph.erase_node(node)
    order_constants(graph)
    return ModelGraph(
        graph,
        layers,
        tuple(traced.outputs),
        renumber_constants(graph, writer.constants.values),
        notices=tuple(notices),
        needs_targets=traced.needs_targets,
    )


def vocabulary_of(model: nn.Module, seq_len: int, setting: TraceSetting = TraceSetting()) -> int:  # noqa: B008
    """How many logits the model gives for each token."""
    try:
        traced = trace(model, 2, seq_len, setting)
    except ConfigError as error:  # a job that only scores needs no training path, and any other is refused later
        try:
            traced = trace(model, 2, seq_len, replace(setting, training=False))
        except ConfigError:
            raise error from None
    return value(traced.logits).shape[-1]


def _with_eval_path(
    traced: Trace, model: nn.Module, setting: TraceSetting, parts: int | None, without_dropout: bool
) -> Trace:
    batch, seq_len, _ = value(traced.logits).shape
    evaluating = trace(model, batch, seq_len, setting)
    if not without_dropout:
        check_draws_nothing(evaluating)
    traced = replace(traced, needs_targets=traced.needs_targets or evaluating.needs_targets)
    if differ_only_by_dropout(traced, evaluating):
        return traced
    both = EvalPath(traced.unfold(), evaluating.unfold())
    if both.differs and parts is not None:
        _locate_samples(evaluating, model, batch, seq_len, setting, parts)
    return replace(traced, logits=both.logits)


def _locate_samples(
    traced: Trace, model: nn.Module, batch: int, seq_len: int, setting: TraceSetting, parts: int
) -> None:
    """Notes on each dropout which dim holds the samples, and refuses a model in which they affect each other."""
    graph = traced.recorder.writer.graph
    other = trace(model, unique_batch_size(graph), seq_len, setting)
    if any(map(has_active_dropout, graph.nodes)):
        traced.unfold()
        other.unfold()
    sites = _dropout_sites(other)
    if node := first_with_other_numbers(other.logits, traced.logits):
        raise refusal(node, f"it computes with the size of the batch, {_ONE_MICRO_BATCH}")
    for node in graph.nodes:
        if has_active_dropout(node) and arguments(node)[-1] in sites:
            held = sites[arguments(node)[-1]]
            node.meta["samples"] = held and (held.dim, held.run * batch, parts)


def _dropout_sites(traced: Trace) -> dict[int, Along | None]:
    batch = len(value(traced.logits))
    with contextlib.suppress(MixedError):
        return follow_samples(traced.logits, batch)
    try:
        return follow_samples(traced.unfold().logits, batch)
    except MixedError as mixed:
        cause = f"{op_name(mixed.node.target)} mixes the samples of a batch, {_ONE_MICRO_BATCH}"
        raise refusal(mixed.node, cause) from None


def _number_layers(graph: fx.Graph, layers: Sequence[str]) -> None:
    """Work between two layers goes with the earlier one."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    paths = [LAYER.match(site(node).module) for node in calls]
    end_of_layers = max((position for position, path in enumerate(paths) if path), default=-1)
    numbers, layer = {path: index for index, path in enumerate(layers)}, -1
    for position, (node, path) in enumerate(zip(calls, paths, strict=True)):
        if path or position > end_of_layers:
            layer = max(layer, numbers[path[0]] if path else len(layers))
        node.meta["site"] = changed_site(site(node), layer=layer)


def _add_fetches(traced: Trace, names: Sequence[str], known: list[str]) -> None:
    writer, outputs = traced.recorder.writer, traced.outputs
    for name in dict.fromkeys(names):
        path = name.removeprefix(GRADIENT_PREFIX)
        if path in outputs:
            with writer.after(outputs[path]):
                writer.call(ops.fetch, outputs[path], name, path != name)
        elif path not in known:
            raise ConfigError(f"fetch has {name}, but the model has no {path}. {suggest(path, [*outputs, *known])}")

"""The compiler's steps, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ShardRule
from meshwright.conf.schema import Config
from meshwright.formats import formats_in
from meshwright.strategies.capture import GRADIENT_PREFIX, capture
from meshwright.strategies.capture.documents import arrange_sequence
from meshwright.strategies.capture.mixtures import move_routing_biases, watch_mixtures
from meshwright.strategies.capture.tracing import TraceSetting
from meshwright.strategies.deadlock import prove_free_of_deadlock
from meshwright.strategies.differentiate.fetch import fetch_parameters
from meshwright.strategies.differentiate.matrices import share_out_matrices
from meshwright.strategies.engines import ENGINES
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.flops import training_ratio
from meshwright.strategies.ir.graph import arguments, placements, shape_of, site, value
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.ir.model_graph import TEACHER_PREFIX, Chunk, ModelGraph, Source
from meshwright.strategies.ir.stage_graph import Gpu, OptimizerTraits, Parameter
from meshwright.strategies.ir.verify import verify
from meshwright.strategies.operators.objective import counted_flops
from meshwright.strategies.partition.programs import partition
from meshwright.strategies.passes.amp import DTYPES, Amp
from meshwright.strategies.passes.base import PassContext, PassLevel
from meshwright.strategies.passes.manager import PassManager, configured_passes
from meshwright.strategies.place.auto import derive_rules, repeat_shared_heads
from meshwright.strategies.place.propagate import propagate
from meshwright.strategies.place.rules import place_inputs
from meshwright.strategies.plan import Fetch, Plan, Stage
from meshwright.strategies.schedule.order import Timeline, simulate, with_transfers
from meshwright.strategies.schedule.tasks import evaluation_graph, training_graph
from meshwright.strategies.sparing import allow_sparing, linears_by_token, mark_by_token
from meshwright.strategies.split.chunks import split_model
from meshwright.strategies.summation import JointGraphs, Summation

_MOST_TASKS = 2**17  # micro-batches times stages


class Ending(NamedTuple):
    """What a plan that runs beside another needs of its own."""

    rewrite: Callable[[ModelGraph], None] = lambda _: None  # of the loss, once the model's passes have run
    may_reorder: bool = True  # a sample's tokens, under cp


def compile_model(
    module: nn.Module,
    config: Config,
    optimizer: OptimizerTraits,
    checked: bool = True,
    ending: Ending = Ending(),  # noqa: B008 (it is immutable)
) -> Plan:
    """`config` must have its device, sequence length and micro-batch size settled.

    A plan that is only costed need not be `checked` for what takes further traces.
    """
    _check_layout(config)
    passes, engine = _checked_passes(config), ENGINES[config.engine]

    model = _captured(module, config, checked)
    id_limits = model.id_limits(config.model.vocab_size)
    derived_rules = _place(model, module, config, passes, ending.may_reorder)
    passes.run(PassLevel.MODEL, [[model]])
    ending.rewrite(model)

    count = _chunk_count(config, len(model.layers))
    chunks = split_model(model, count, config.parallel.stage_layers, engine.halves_layers)
    parameters = _parameters(model, module, chunks, optimizer)
    joints = passes.summation.joint_graphs(model, chunks, parameters, config, _gpu(config))
    passes.run(PassLevel.PROGRAM, [list(variants.values()) for variants in joints.stages])

    stages, timeline = _partition_and_schedule(joints, chunks, config, optimizer, passes.summation)
    prove_free_of_deadlock(stages, passes.context.mesh)
    return _plan(
        model,
        passes,
        stages=stages,
        timeline=timeline,
        parameters={name: each for name, each in joints.parameters.items() if not name.startswith(TEACHER_PREFIX)},
        optimizer_state=dict(optimizer.state),
        fetches=_fetches(model, joints.parameters, config.fetch),
        id_limits=id_limits,
        derived_rules=derived_rules,
        deepspeed=engine.lower(model, chunks, joints.representatives, config, passes.built_in_options()),
    )


def _check_layout(config: Config) -> None:
    mesh, seq_len, micro_batches = Mesh.of(config.parallel), config.data.seq_len, _micro_batches(config)
    assert seq_len is not None and config.device != "auto"
    if mesh.cp > seq_len:
        raise ConfigError(f"parallel.cp={mesh.cp} is more than the {seq_len} tokens of a sample. Lower it.")
    if (ranks := mesh.size // mesh.pp) % mesh.ep:
        raise ConfigError(f"parallel.ep={mesh.ep} borrows a stage's ranks, so it must divide dp x cp x mp = {ranks}.")
    if micro_batches * mesh.pp > _MOST_TASKS:
        raise ConfigError(
            f"A step has {micro_batches:,} micro-batches, and at most {_MOST_TASKS // mesh.pp:,} can be planned for "
            f"parallel.pp={mesh.pp}. Lower train.global_batch_size, or raise parallel.micro_batch_size or parallel.dp."
        )


def _checked_passes(config: Config) -> PassManager:
    passes = PassManager.from_config(PassContext(config, Mesh.of(config.parallel), config.device))
    ENGINES[config.engine].check(config, passes.built_in_options())
    return passes


def _micro_batches(config: Config) -> int:
    assert config.parallel.micro_batch_size is not None
    return config.train.global_batch_size // (config.parallel.dp * config.parallel.micro_batch_size)


def _captured(module: nn.Module, config: Config, checked: bool) -> ModelGraph:
    """A model with nothing to train is only scored, so it is captured in eval mode."""
    parallel, seq_len, micro_batches = config.parallel, config.data.seq_len, _micro_batches(config)
    assert seq_len is not None and parallel.micro_batch_size is not None
    trains = any(weight.requires_grad for weight in module.parameters())
    needs_checks = checked and not getattr(module, "passes_capture_checks", False)
    has_spare_room = config.train.records_per_step not in (None, config.train.global_batch_size)
    evaluates = bool(config.data.val_fraction or config.data.val_path) or config.loss.takes_eval_path
    model = capture(
        module,
        parallel.micro_batch_size * parallel.dp,
        seq_len,
        config.fetch,
        replace(capture_setting(config), training=trains),
        parts=micro_batches if needs_checks and (micro_batches * parallel.pp > 1 or has_spare_room) else None,
        validates=needs_checks and (evaluates or not trains),
        checks_own_loss=needs_checks and trains and not config.loss.ignore_own,
        eval_without_dropout=config.train.eval_without_dropout,
    )
    if has_spare_room:
        _check_masks_ignore_room(model, config)
    is_plain, by_records = config.loss.objective == "cross_entropy", config.data.packing in ("documents", "none")
    model.z, model.hands_out_log_probabilities = config.loss.z, config.loss.reads_log_probabilities
    model.may_keep_logits = parallel.schedule != "gpipe"
    model.counts_hits = is_plain and by_records and ENGINES[config.engine].adds_to_loss
    if checked and model.trained():  # a job that only scores is on its engine by no choice
        model.notices += tuple(ENGINES[config.engine].idle_settings(config))
    return model


def _check_masks_ignore_room(model: ModelGraph, config: Config) -> None:
    """A dropout mask depends on how many samples a step has room for, unless they come first in its tensor."""
    for node in model.graph.nodes:
        samples = node.meta.get("samples")
        if samples and samples[:2] != (0, shape_of(node)[0]):
            raise ConfigError(
                f"{site(node).module} has dropout on a tensor whose first dim is not the samples, so its masks would "
                f"change with the layout. Make train.records_per_step={config.train.records_per_step} a multiple of "
                "parallel.dp x parallel.micro_batch_size."
            )


def _place(
    model: ModelGraph, module: nn.Module, config: Config, passes: PassManager, may_reorder: bool
) -> tuple[ShardRule, ...]:
    """Gives every value its placements. Returns the rules that were derived, if any."""
    passes.summation.set_mesh(model, config)
    most = getattr(module, "most_mp", model.mesh.mp)
    if model.mesh.mp > most and not config.rules.names("mp"):
        key = model.mp_key
        raise ConfigError(f"{key}={model.mesh.mp} is more than the model's {most} heads. Set {key} to {most} or less.")
    allow_sparing(model, config, passes)
    by_token = linears_by_token(model)
    arrange_sequence(model, config.data.packing == "documents", may_reorder)
    watch_mixtures(model, config.loss, by_records=config.data.packing in ("documents", "none"))
    if config.optim.routing_bias_rate and model.trained():
        move_routing_biases(model, config.optim.routing_bias_rate)
    experts = passes.summation.route(model)
    repeat_shared_heads(model)
    derived = derive_rules(model, formats_in(module)) if config.rules.mp == "auto" and model.mesh.mp > 1 else ()
    place_inputs(model, module, derived if config.rules.mp == "auto" else config.rules.mp, experts)
    propagate(model)
    mark_by_token(model, by_token)
    verify(model)
    return derived


def _partition_and_schedule(
    joints: JointGraphs, chunks: Sequence[Chunk], config: Config, optimizer: OptimizerTraits, summation: Summation
) -> tuple[tuple[Stage, ...], Timeline]:
    pp = config.parallel.pp
    tasks = training_graph(config.parallel.schedule, pp, _micro_batches(config), len(chunks) // pp)
    evaluation, timeline = evaluation_graph(pp, len(chunks) // pp), simulate(tasks)
    orders, evaluation_orders = with_transfers(tasks, timeline), with_transfers(evaluation, simulate(evaluation))
    stages = []
    for index, graphs in enumerate(joints.stages):
        own, variants = chunks[index::pp], {}
        for at, joint in graphs.items():
            summation.after_passes(joint)
            fetch_parameters(joint, config.fetch)
            share_out_matrices(joint, config.optim.name, optimizer)
            verify(joint)
            variants[at] = partition(joint, [each.index for each in own], "weight" in tasks.lanes[index], config.loss)
        stage = Stage(
            layers={each.index: each.layers for each in own},
            flops=sum(each.flops for each in own),
            extent={each.index: each.extent for each in own},
            variants=tuple(variants[at] for at in joints.representatives),
            order=orders[index],
            evaluation_order=evaluation_orders[index],
        )
        stages.append(stage)
    return tuple(stages), timeline


def _plan(model: ModelGraph, passes: PassManager, **compiled: Any) -> Plan:
    """Adds what the config, the model and the passes say to the fields that the stages have `compiled`."""
    config = passes.context.config
    return Plan(
        mesh=passes.context.mesh,
        device=config.device,
        engine=config.engine,
        schedule=config.parallel.schedule,
        micro_batch_size=config.parallel.micro_batch_size or 1,
        micro_batches=_micro_batches(config),
        tf32=config.run.tf32 and config.device == "cuda",
        file_settings=config.provenance.file_settings,
        objective=tuple(model.objective()),
        constants=model.constants,
        variables=model.variables,
        modules=model.modules,
        replicated_ops=model.replicated_ops,
        low_precision=_low_precision(model),
        training_ratio=training_ratio(model),
        counted_flops=counted_flops(model),
        needs_targets=model.needs_targets,
        may_reseat=model.may_reseat,
        shares_prefixes=model.shares_prefixes,
        loss=config.loss,
        teacher_head=model.teacher_head,
        sequence_order=model.sequence_order,
        expert_layers=tuple(model.expert_layers()),
        notices=model.notices,
        history=tuple(passes.context.history),
        skipped_passes=passes.skipped,
        summation=passes.summation,
        **compiled,
    )


def capture_setting(config: Config) -> TraceSetting:
    amp = next((each for each in configured_passes(config.passes).values() if isinstance(each, Amp)), None)
    return TraceSetting(config.device, None if amp is None else DTYPES[amp.dtype])


def _gpu(config: Config) -> Gpu | None:
    if config.device != "cuda":
        return None
    here = Gpu.capability_here() if config.cluster.is_local else None
    per_node = config.cluster.devices_per_node or Gpu.per_node_here()
    return Gpu(here or config.cluster.compute_capability, config.run.deterministic, per_node)


def _chunk_count(config: Config, layers: int) -> int:
    parallel = config.parallel
    if parallel.pp > (most := layers + 2 if layers else 1):
        raise ConfigError(
            f"parallel.pp={parallel.pp} is more stages than the model has layers (model.n_layer={layers}), with one "
            f"each for its embedding and its head. Set parallel.pp to {most} or less."
        )
    return parallel.pp * (parallel.chunks if parallel.schedule == "interleaved" and parallel.pp > 1 else 1)


def _parameters(
    model: ModelGraph, module: nn.Module, chunks: Sequence[Chunk], optimizer: OptimizerTraits
) -> dict[str, Parameter]:
    held, formats = [set(chunk.nodes) for chunk in chunks], formats_in(module)
    parameters, in_layers = {}, tuple(f"{path}." for path in model.layers)
    for name, node in model.inputs("parameter").items():
        stages = sorted({index % model.mesh.pp for index, nodes in enumerate(held) if node in nodes})
        shape, used_on, trainable = shape_of(node), tuple(stages or [0]), node.meta["trainable"]
        group = optimizer.group_of(name, shape, name.startswith(in_layers))
        parameters[name] = Parameter(
            name, shape, value(node).dtype, placements(node), used_on, group, trainable, formats.get(name)
        )
    return parameters


def _fetches(model: ModelGraph, parameters: Mapping[str, Parameter], names: Sequence[str]) -> dict[str, Fetch]:
    found, sources = {}, model.sources()
    for node in model.graph.find_nodes(op="call_function", target=ops.fetch):
        x, name, gradient = arguments(node)
        combine = "concatenate" if Source.BATCH in sources[x] else "sum" if gradient else "any"
        found[name] = Fetch(tuple(value(x).shape), placements(x), combine)
    for name in names:
        if name not in found:
            parameter = parameters[name.removeprefix(GRADIENT_PREFIX)]
            if parameter.format is not None:
                raise ConfigError(f"fetch has {name}, but {parameter.name} is frozen in few bits. Export it instead.")
            if name != parameter.name and not parameter.trainable:
                raise ConfigError(f"fetch has {name}, but {parameter.name} is frozen, so it has no gradient.")
            found[name] = Fetch(parameter.shape, parameter.placements, "any")
    return {name: found[name] for name in names}


def _low_precision(model: ModelGraph) -> torch.dtype | None:
    casts = (value(node).dtype for node in model.graph.find_nodes(op="call_function", target=ops.cast))
    return next((dtype for dtype in casts if dtype in (torch.bfloat16, torch.float16)), None)

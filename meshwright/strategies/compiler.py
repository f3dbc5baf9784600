"""The compiler's steps, in order."""

from collections.abc import Sequence

import torch
from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.strategies.capture import GRADIENT_PREFIX, capture
from meshwright.strategies.capture.tracing import Setting
from meshwright.strategies.deepspeed.lower import check_runs_on_deepspeed, lower_onto_deepspeed
from meshwright.strategies.differentiate.fetch import fetch_parameters
from meshwright.strategies.differentiate.joint import differentiate
from meshwright.strategies.ir import ops
from meshwright.strategies.ir.graph import arguments, placements, value
from meshwright.strategies.ir.mesh import Mesh, Shard
from meshwright.strategies.ir.model_graph import ModelGraph, Source
from meshwright.strategies.ir.stage_graph import Gpu, Parameter
from meshwright.strategies.ir.verify import verify
from meshwright.strategies.partition.programs import partition
from meshwright.strategies.passes.amp import DTYPES, Amp
from meshwright.strategies.passes.base import PassContext, PassLevel
from meshwright.strategies.passes.manager import PassManager, configured_passes
from meshwright.strategies.place.propagate import propagate
from meshwright.strategies.place.rules import place_inputs
from meshwright.strategies.plan import Fetch, Plan, Stage
from meshwright.strategies.schedule.order import simulate, with_transfers
from meshwright.strategies.schedule.proof import prove_free_of_deadlock
from meshwright.strategies.schedule.tasks import evaluation_graph, training_graph
from meshwright.strategies.split import Chunk, split_model


def compile_model(module: nn.Module, config: Config) -> Plan:
    """`config` must have its device, sequence length and micro-batch size settled."""
    parallel, seq_len, micro_batch_size = config.parallel, config.data.seq_len, config.parallel.micro_batch_size
    assert seq_len is not None and micro_batch_size is not None and config.device != "auto"
    mesh = Mesh(parallel.dp, parallel.mp, parallel.pp)
    context = PassContext(config, mesh, config.device)
    passes = PassManager.from_config(context)
    applied, on_deepspeed = list(passes.passes.values()), config.engine == "deepspeed"
    if on_deepspeed:
        check_runs_on_deepspeed(config, applied)

    micro_batches = config.train.global_batch_size // (mesh.dp * micro_batch_size)
    is_users = config.model.target is not None  # the built-in model's samples keep apart, and it has one path
    model = capture(
        module,
        micro_batch_size * mesh.dp,
        seq_len,
        config.fetch,
        capture_setting(config),
        parts=micro_batches if is_users and micro_batches * mesh.pp > 1 else None,
        validates=is_users and bool(config.data.val_fraction or config.data.val_path),
    )
    model.mesh = mesh
    place_inputs(model, module, config.rules.mp)
    propagate(model)
    verify(model)
    passes.run(PassLevel.MODEL, [[model]])

    per_stage = _chunks_per_stage(config, len(model.layers))
    chunks = split_model(model, mesh.pp * per_stage, parallel.stage_layers)
    parameters = _parameters(model, chunks)
    alike, gpu = _first_with_same_shapes(model), _gpu(config)
    joints = [
        {mp: differentiate(model, chunks[stage :: mesh.pp], parameters, stage, mp, gpu) for mp in sorted(set(alike))}
        for stage in range(mesh.pp)
    ]
    passes.run(PassLevel.PROGRAM, [list(variants.values()) for variants in joints])

    tasks, evaluation = (
        training_graph(parallel.schedule, mesh.pp, micro_batches, per_stage),
        evaluation_graph(mesh.pp, per_stage),
    )
    timeline = simulate(tasks)
    orders, evaluation_orders = with_transfers(tasks, timeline), with_transfers(evaluation, simulate(evaluation))
    stages = []
    for stage, graphs in enumerate(joints):
        layers = {chunk.index: chunk.layers for chunk in chunks[stage :: mesh.pp]}
        variants = {}
        for mp, joint in graphs.items():
            fetch_parameters(joint, config.fetch)
            verify(joint)
            variants[mp] = partition(joint, list(layers), defer_weights="weight" in tasks.lanes[stage])
        flops = sum(chunks[index].flops for index in layers)
        stages.append(
            Stage(layers, flops, tuple(variants[mp] for mp in alike), orders[stage], evaluation_orders[stage])
        )
    prove_free_of_deadlock(stages)

    return Plan(
        mesh=mesh,
        device=config.device,
        engine=config.engine,
        schedule=parallel.schedule,
        micro_batch_size=micro_batch_size,
        micro_batches=micro_batches,
        parameters=parameters,
        constants=model.constants,
        modules=model.modules,
        stages=tuple(stages),
        timeline=timeline,
        history=tuple(context.history),
        replicated_ops=model.replicated_ops,
        fetches=_fetches(model, parameters, config.fetch),
        low_precision=_low_precision(model),
        tf32=config.run.tf32 and config.device == "cuda",
        skipped_passes=passes.skipped,
        notices=model.notices,
        file_settings=config.deepspeed.file_settings,
        deepspeed=lower_onto_deepspeed(model, chunks, alike, config, applied) if on_deepspeed else None,
    )


def capture_setting(config: Config) -> Setting:
    amp = next((each for each in configured_passes(config.passes).values() if isinstance(each, Amp)), None)
    return Setting(config.device, None if amp is None else DTYPES[amp.dtype])


def _gpu(config: Config) -> Gpu | None:
    if config.device != "cuda":
        return None
    here = Gpu.capability_here() if config.cluster.is_local else None
    return Gpu(here or config.cluster.compute_capability, config.run.deterministic)


def _chunks_per_stage(config: Config, layers: int) -> int:
    parallel = config.parallel
    if parallel.pp > max(layers, 1):
        raise ConfigError(
            f"parallel.pp={parallel.pp} is more stages than the model has layers (model.n_layer={layers}). "
            f"Set parallel.pp to {max(layers, 1)} or less."
        )
    if parallel.schedule != "interleaved" or parallel.pp == 1:
        return 1
    if parallel.pp * parallel.chunks > layers:
        raise ConfigError(
            f"parallel.schedule=interleaved needs parallel.pp={parallel.pp} x parallel.chunks={parallel.chunks} "
            f"layers, but model.n_layer={layers}. Lower one of them, or choose another schedule."
        )
    return parallel.chunks


def _parameters(model: ModelGraph, chunks: Sequence[Chunk]) -> dict[str, Parameter]:
    held = [set(chunk.nodes) for chunk in chunks]
    parameters = {}
    for name, node in model.inputs("parameter").items():
        stages = sorted({index % model.mesh.pp for index, nodes in enumerate(held) if node in nodes})
        parameters[name] = Parameter(
            name, tuple(value(node).shape), value(node).dtype, placements(node), tuple(stages or [0])
        )
    return parameters


def _first_with_same_shapes(model: ModelGraph) -> list[int]:
    """For each mp coordinate, the first one whose shards all have the same sizes."""
    splits = [node.meta["placements"].mp for node in model.graph.nodes if "placements" in node.meta]
    sizes = {split.sizes for split in splits if isinstance(split, Shard)}
    shapes = [[size[mp] for size in sizes] for mp in range(model.mesh.mp)]
    return [shapes.index(shape) for shape in shapes]


def _fetches(model: ModelGraph, parameters: dict[str, Parameter], names: Sequence[str]) -> dict[str, Fetch]:
    found, sources = {}, model.sources()
    for node in model.graph.find_nodes(op="call_function", target=ops.fetch):
        x, name, gradient = arguments(node)
        combine = "concatenate" if Source.BATCH in sources[x] else "sum" if gradient else "any"
        found[name] = Fetch(tuple(value(x).shape), placements(x), combine)
    for name in names:
        if name not in found:
            parameter = parameters[name.removeprefix(GRADIENT_PREFIX)]
            found[name] = Fetch(parameter.shape, parameter.placements, "any")
    return {name: found[name] for name in names}


def _low_precision(model: ModelGraph) -> torch.dtype | None:
    casts = (value(node).dtype for node in model.graph.find_nodes(op="call_function", target=ops.cast))
    return next((dtype for dtype in casts if dtype in (torch.bfloat16, torch.float16)), None)

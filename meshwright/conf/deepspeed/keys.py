"""The keys of a ds_config.json, by what becomes of them, and the check of a file's keys and values."""

import copy
import difflib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter
from pydantic import ValidationError as Invalid

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.section import Fraction

AUTO = "auto"
ZERO = "zero_optimization."
_OWN_CHECKPOINTS = "checkpoints are Meshwright's own, whole and in float32"
_COMMENT = re.compile(r"[_#$/]|comments?$")
_Ratio = Annotated[float, Field(ge=0, le=1)]


def _under(prefix: str, names: str, entry: Any) -> dict[str, Any]:
    return {prefix + name: entry for name in names.split()}


# They map onto our config. Each has its type.
MAPPED: dict[str, Any] = {
    **_under("", "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps", PositiveInt),
    "gradient_clipping": NonNegativeFloat,
    **_under("", "optimizer.type scheduler.type", str),
    **_under("optimizer.params.", "lr weight_decay", NonNegativeFloat),
    "optimizer.params.betas": tuple[Fraction, Fraction],
    "optimizer.params.eps": PositiveFloat,
    **_under("optimizer.params.", "torch_adam adam_w_mode", bool),
    **_under("scheduler.params.", "warmup_min_lr warmup_max_lr", NonNegativeFloat),
    **_under("scheduler.params.", "warmup_min_ratio cos_min_ratio", _Ratio),
    "scheduler.params.warmup_num_steps": NonNegativeInt,
    "scheduler.params.total_num_steps": PositiveInt,
    "scheduler.params.warmup_type": Literal["log", "linear"],
    **_under("", "fp16.enabled bf16.enabled torch_autocast.enabled", bool),
    "torch_autocast.dtype": Literal["float16", "bfloat16", "torch.float16", "torch.bfloat16"],
    "fp16.loss_scale": NonNegativeFloat,
    "fp16.initial_scale_power": Annotated[int, Field(ge=0, le=64)],
    "fp16.loss_scale_window": PositiveInt,
    ZERO + "stage": Annotated[int, Field(ge=0, le=3)],
    **_under(ZERO, "offload_optimizer.device offload_param.device", Literal["none", "cpu", "nvme"]),
    **_under(ZERO, "cpu_offload cpu_offload_param cpu_offload_params", bool),
    "pipeline.activation_checkpoint_interval": NonNegativeInt,
}

# They change DeepSpeed's speed, memory or messages and never the result, so they pass through. Each has its type.
TUNING: dict[str, Any] = {
    "steps_per_print": PositiveInt,
    **_under("", "wall_clock_breakdown memory_breakdown dump_state disable_allgather", bool),
    **_under("", "disable_python_gc zero_allow_untested_optimizer", bool),
    **_under("comms_logger.", "enabled verbose prof_all debug", bool),
    "comms_logger.prof_ops": list[str],
    **_under("timers.throughput.", "enabled synchronized", bool),
    **_under(ZERO, "contiguous_gradients reduce_scatter allgather_partitions overlap_comm round_robin_gradients", bool),
    **_under(ZERO, "use_multi_rank_bucket_allreduce log_trace_cache_warnings", bool),
    **_under(ZERO, "offload_optimizer.pin_memory offload_param.pin_memory", bool),
    **_under(ZERO, "reduce_bucket_size sub_group_size", NonNegativeInt),
    ZERO + "allgather_bucket_size": Annotated[int, Field(ge=0, multiple_of=2)],
    **_under(ZERO + "stage3_", "prefetch_bucket_size param_persistence_threshold", NonNegativeInt),
    **_under(ZERO + "stage3_", "model_persistence_threshold max_live_parameters max_reuse_distance", NonNegativeInt),
}

# They are reported and have no effect, each for a reason. A section stands for all its keys.
UNUSED: dict[str, str] = {
    **_under("fp16.", "hysteresis consecutive_hysteresis", "the loss scale halves at every overflow"),
    "fp16.min_loss_scale": "the loss scale has no floor",
    **_under("", "fp16.auto_cast torch_autocast.lower_precision_safe_modules", "the amp pass places the casts"),
    **_under("bf16.", "immediate_grad_update check_grad_overflow", "gradients are float32, and always checked"),
    **_under("", "communication_data_type data_types fp32_allreduce", "weights and gradient sums stay in float32"),
    **_under("", "prescale_gradients gradient_predivide_factor", "gradients are summed in float32, so need no guard"),
    "sparse_gradients": "gradients are dense",
    "activation_checkpointing": "it tunes calls that the model does not make; passes.recompute saves activations",
    **_under("", "tensorboard wandb csv_monitor comet", "runs log to metrics.jsonl, and to W&B as wandb.mode says"),
    "flops_profiler": "metrics.jsonl has the MFU, and profile.steps writes a trace",
    "zero_force_ds_cpu_optimizer": "the optimizer is torch's fused AdamW, which needs no build",
    **_under("optimizer.", "legacy_fusion params.fused params.foreach", "the optimizer is torch's fused AdamW"),
    "dataloader_drop_last": "batches wrap round the data",
    "compile": "the plan is compiled by its own passes",
    "comms_config": "DeepSpeed reads comms_logger in its place",
    "aio": "nothing is offloaded to NVMe",
    **{
        f"{ZERO}offload_{what}.{name}": "it tunes offload to NVMe, or DeepSpeed's own CPU optimizer"
        for what, names in (
            ("optimizer", "nvme_path buffer_count pipeline_read pipeline_write fast_init"),
            ("param", "nvme_path buffer_count buffer_size max_in_cpu"),
        )
        for name in names.split()
    },
    ZERO + "cpu_offload_use_pin_memory": "DeepSpeed now reads offload_optimizer.pin_memory",
    ZERO + "memory_efficient_linear": "under ZeRO-3 the forward has such a linear layer of its own",
    ZERO + "ignore_unused_parameters": "unused parameters are always allowed",
    "checkpoint": _OWN_CHECKPOINTS,
    **_under(
        ZERO,
        "stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save elastic_checkpoint "
        "gather_16bit_weights_on_model_save load_from_fp32_weights",
        _OWN_CHECKPOINTS,
    ),
    **_under(
        "pipeline.",
        "stages partition seed_layers pipe_partitioned grad_partitioned use_reentrant",
        "parallel.pp and the plan decide the pipeline",
    ),
}

# They are refused, unless they have this value, which switches them off. A section is off while nothing enables it.
UNSUPPORTED: dict[str, Any] = {
    **_under(
        "", "amp autotuning compression_training curriculum_learning data_efficiency elasticity eigenvalue", False
    ),
    **_under("", "hybrid_engine progressive_layer_drop quantize_training sparse_attention weight_quantization", False),
    **_under("", "nebula tensor_parallel expert_parallel graph_harvesting", False),
    **_under("", "fp16.fp16_master_weights_and_grads bf16.bf16_master_weights_and_grads", False),
    **_under("", "bf16.bf16_optimizer_states optimizer.params.amsgrad optimizer.params.max_grad_norm", False),
    **_under(ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients", False),
    **_under(ZERO, "zenflow reflow legacy_stage1 mics_hierarchical_params_gather", False),
    ZERO + "offload_optimizer.super_offload": False,
    **_under(ZERO, "zero_hpz_partition_size offload_optimizer.ratio", 1),
    ZERO + "mics_shard_size": -1,
    "sequence_parallel_size": 1,
    "optimizer.params.bias_correction": True,
    "scheduler.params.last_batch_iteration": -1,
}

_KNOWN = {*MAPPED, *TUNING, *UNUSED, *UNSUPPORTED}
_SECTIONS = {key[:index] for key in _KNOWN for index, letter in enumerate(key) if letter == "."}
_INSIDE_UNUSED = {  # so that a misspelling is caught in the sections that people write by hand
    "activation_checkpointing": "partition_activations cpu_checkpointing contiguous_memory_optimization "
    "number_checkpoints synchronize_checkpoint_boundary profile",
    "data_types": "grad_accum_dtype param_dtype buffer_dtype keep_in_fp32_modules",
    "flops_profiler": "enabled profile_step module_depth top_modules detailed output_file recompute_fwd_factor",
    "tensorboard": "enabled output_path job_name",
    "csv_monitor": "enabled output_path job_name",
    "wandb": "enabled group team project",
}


def checked_settings(content: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings by dotted key, each of its type or "auto". A null counts as left out."""
    return {key: _checked(key, value, prefix) for key, value in _flattened(content, "")}


def tuning_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The checked `deepspeed.options`, by dotted key."""
    settings = checked_settings(options, "deepspeed.options.")
    for key in sorted(settings.keys() - TUNING.keys()):
        raise ConfigError(
            f"deepspeed.options.{key} does more than tune DeepSpeed. Set Meshwright's own key for it, or put it in "
            "the file that deepspeed.config names."
        )
    return {key: value for key, value in settings.items() if value != AUTO}


def why_not_passed(key: str, value: Any, offloaded: Collection[str], pipelined: bool) -> str | None:
    """Why a tuning key stays out of the generated ds_config. `offloaded` holds keys such as `offload_param`."""
    section = key.removeprefix(ZERO).rpartition(".")[0]
    if section.startswith("offload_") and section not in offloaded:
        return f"deepspeed.{section} is off"
    if value == 0 and key.endswith(("reduce_bucket_size", "allgather_bucket_size", "sub_group_size")):
        return "a size of 0 leaves the choice to the plan"
    if pipelined and key == "wall_clock_breakdown":
        return "DeepSpeed's timers fail in its pipeline engine"
    return None


def nested(settings: Mapping[str, Any], base: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A copy of `base`, with these dotted keys set."""
    tree = copy.deepcopy(dict(base or {}))
    for key, value in settings.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        branch[name] = value
    return tree


def _flattened(content: Mapping[str, Any], section: str) -> Iterator[tuple[str, Any]]:
    for name, value in content.items():
        key = f"{section}{name}"
        if _COMMENT.match(name):
            continue
        if key in _SECTIONS and isinstance(value, Mapping):
            yield from _flattened(value, f"{key}.")
        elif value is not None or key not in _KNOWN | _SECTIONS:
            yield key, value


def _checked(key: str, value: Any, prefix: str) -> Any:
    given = f"{prefix}{key}={json.dumps(value)}"
    if key in _SECTIONS:
        raise ConfigError(f"{given} is not valid. It must be a section, in braces.")
    if key not in _KNOWN and not prefix and _is_foreign(key):
        return value
    if key not in _KNOWN:
        raise ConfigError(f"{prefix}{key} is not a DeepSpeed key that Meshwright knows. {_nearest(key)}")
    if key in UNSUPPORTED and not _is_off(key, value):
        raise ConfigError(f"{given} is not supported, on either engine. Remove it.")
    if key in _INSIDE_UNUSED and isinstance(value, Mapping):
        for name in sorted(value.keys() - (known := _INSIDE_UNUSED[key].split())):
            raise ConfigError(f"{prefix}{key}.{name} is not a DeepSpeed key. {suggest(name, known)}")
    if value == AUTO or (kind := MAPPED.get(key) or TUNING.get(key)) is None:
        return value
    if isinstance(value, bool) and kind is not bool:
        raise ConfigError(f"{given} is not valid. It takes a value, not true or false.")
    try:
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
    except Invalid as error:
        raise ConfigError(f"{given} is not valid. {error.errors()[0]['msg']}.") from None


def _is_foreign(key: str) -> bool:
    """DeepSpeed ignores a key that it does not know at the top. One that looks misspelled or misplaced is refused."""
    names = {known.rpartition(".")[2] for known in _KNOWN | _SECTIONS}
    return "." not in key and not difflib.get_close_matches(key, names, cutoff=0.75)


def _is_off(key: str, value: Any) -> bool:
    if isinstance(value, Mapping):
        return value.get("enabled", value.get("deepcompile", bool(value))) in (False, AUTO)
    return value in (UNSUPPORTED[key], AUTO)


def _nearest(key: str) -> str:
    section, _, name = key.rpartition(".")
    elsewhere = sorted(known for known in _KNOWN | _SECTIONS if known.rpartition(".")[2] == name)
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere[:3])}?"
    return suggest(
        name, {leaf for parent, _, leaf in (k.rpartition(".") for k in _KNOWN | _SECTIONS) if parent == section}
    )

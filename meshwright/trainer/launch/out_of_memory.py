"""Knows an error for a lack of memory, and the next setting that would need less."""

import errno

import torch

from meshwright.strategies.engines import ENGINES
from meshwright.strategies.passes.offload import Offload
from meshwright.strategies.plan import Plan

# Libraries that allocate for themselves, and torch on a CPU, raise a plain RuntimeError.
_SIGNS = ("out of memory", "can't allocate memory", "bad_alloc", "status_alloc_failed")
_WITH_A_WHOLE_MODEL = {
    "compare": "Its reference holds the whole model on one device. Try a lower train.global_batch_size or "
    "data.seq_len, fewer layers, or device=cpu.",
    "generate": "It holds the whole model on one device. Try fewer --tokens, or CUDA_VISIBLE_DEVICES= for the CPU.",
}
_MOST_QUOTED = 2  # sentences; torch goes on for a paragraph


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)


def in_brief(error: BaseException) -> str:
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return ". ".join(line.rpartition("DefaultCPUAllocator: ")[2].split(". ")[:_MOST_QUOTED]).rstrip(".")


def outside_ranks(command: str, error: BaseException) -> str | None:
    """What to say if the command's own process has run out of memory."""
    if not is_out_of_memory(error):
        return None
    advice = _WITH_A_WHOLE_MODEL.get(command, "Try a smaller model, or a machine with more memory.")
    return f"{command} ran out of memory ({in_brief(error)}). {advice}"


def what_to_try(plan: Plan) -> str:
    """The cheapest change that saves memory, with the savings that the plan already has, so that they are kept."""
    options = {record.name: record.options for record in plan.history}
    mesh, size = plan.mesh, plan.micro_batch_size
    stage, recompute = options.get("sharding", {}).get("stage", 0), options.get("recompute", {})
    trains = any(each.trainable for each in plan.parameters.values())
    highest = ENGINES[plan.engine].highest_stage_in_pipeline if mesh.pp > 1 else 3
    saving: dict[str, object] = {"parallel.micro_batch_size": size}
    if stage:
        saving["passes.sharding.stage"] = stage
    if "offload" in options:
        stage, saving["passes.offload.enabled"] = highest, "true"
    if recompute:
        saving["passes.recompute.mode"] = recompute["mode"]

    layout = {
        f"parallel.{axis}": mesh[axis] for axis in ("dp", "mp", "pp", "cp", "ep") if axis == "dp" or mesh[axis] > 1
    }
    may_offload = ENGINES[plan.engine].takes_pass(Offload) and not options.keys() & {"offload", "cuda_graph"}

    if size > 1:
        saving["parallel.micro_batch_size"] = max(each for each in range(1, size) if size % each == 0)
    elif mesh.dp * mesh.cp > 1 and stage < highest:
        trained = sum(each.largest_shard for each in plan.parameters.values() if each.trainable)
        frozen = sum(each.largest_shard for each in plan.parameters.values() if not each.trainable)
        saving["passes.sharding.stage"] = highest if frozen > 8 * trained else stage + 1  # only 3 splits frozen weights
    elif trains and recompute.get("mode") != "full":
        saving["passes.recompute.mode"] = "full"
    elif recompute.get("layers") is not None:
        saving["passes.recompute.layers"] = "null"
    elif plan.device == "cuda" and plan.low_precision is None:
        saving["passes.amp.enabled"] = "true"
    elif plan.device == "cuda" and mesh.dp % 2 == 0:
        saving |= layout | {"parallel.dp": mesh.dp // 2, "parallel.mp": 2 * mesh.mp}
    elif plan.device == "cuda" and may_offload:
        saving |= layout | {"passes.offload.enabled": "true"}
    else:
        more = "more GPUs" if plan.device == "cuda" else "fewer ranks on this machine"
        return f"try a shorter data.seq_len, a smaller model or {more}"
    return "try " + " ".join(f"{key}={value}" for key, value in saving.items())

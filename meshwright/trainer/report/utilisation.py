"""Model FLOPs utilisation: the model's own arithmetic, as a share of what the devices can do."""

import torch

from meshwright.strategies.plan import Plan
from meshwright.trainer.job.job import Job
from meshwright.trainer.launch.host import core_count
from meshwright.trainer.planner.cpu_peak import core_peak

# Published dense TFLOP/s, in 16 bits and in float32. The more specific name comes first.
_GPU_PEAKS = {"H100 PCIe": (756, 51), "H100 NVL": (835, 60), "H100": (989, 67), "H200": (989, 67), "A100": (312, 19.5)}


def mfu_per_token_rate(job: Job, machines: int = 1) -> float | None:
    """What to multiply tokens a second by.

    Call it before the ranks start: a CPU's peak is measured. None for a GPU whose peak is not known.
    """
    plan, seq_len, given = job.plan, job.config.data.seq_len, job.config.run.peak_tflops
    assert seq_len is not None
    flops_per_token = plan.training_flops / (plan.micro_batch_size * plan.mesh.dp * seq_len)
    if plan.device == "cpu":
        of_machine = given * 1e12 if given else core_count() * core_peak(2 if plan.low_precision else 4)
        return flops_per_token / (machines * of_machine)
    name = torch.cuda.get_device_name()
    low, full = next((rates for key, rates in _GPU_PEAKS.items() if key in name), (0, 0))
    peak = given or (low if plan.low_precision else low / 2 if plan.tf32 else full)
    gpus = min(plan.mesh.size, machines * torch.cuda.device_count())
    return flops_per_token / (gpus * peak * 1e12) if peak else None


def share_of_flops(plan: Plan, counted_share: float) -> float:
    """How much of the plan's arithmetic a step does, if this share of its tokens have targets that count."""
    return 1 - (1 - counted_share) * plan.counted_flops / plan.training_flops

"""The learning-rate schedule."""

import math

from meshwright.conf.schema import OptimConfig


def learning_rate(optim: OptimConfig, step: int, steps: int) -> float:
    """The rate of a step, counted from 1. It peaks as warm-up ends, and would reach `min_lr` after the last step.

    The `deepspeed_` warm-ups give exactly the rates of DeepSpeed's schedulers, which spend two steps at their start.
    """
    warmup, decayed = optim.warmup_steps, step - 1 - optim.warmup_steps
    if warmup and optim.warmup_type != "linear":
        warmup, counted = max(2, warmup), max(step - 2, 0)
        if counted < warmup:
            logarithmic = optim.warmup_type == "deepspeed_log"
            share = math.log(counted + 1) / math.log(warmup) if logarithmic else counted / warmup
            return optim.lr * share + optim.warmup_min_lr * (1 - share)
        decayed = counted - warmup + (optim.schedule == "cosine")
    elif step <= warmup:
        return optim.warmup_min_lr + (optim.lr - optim.warmup_min_lr) * step / warmup
    progress = min(1, decayed / max(1, (optim.decay_steps or steps) - warmup))
    share = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}.get(optim.schedule, 1)
    if optim.schedule == "wsd":
        share = max(0, min(1, (steps + 1 - step) / (optim.decay_steps or max(1, steps // 10))))
    return optim.lr * share + optim.min_lr * (1 - share)

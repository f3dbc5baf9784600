"""Settles how many steps a run has, and how many of them warm up."""

import math

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.data.dataset import Dataset, Place


def with_steps(config: Config, data: Dataset | None, start: Checkpoint | None = None) -> Config:
    """A budget is rounded up to whole steps. It counts from where the run took up its present data."""
    train, optim, place = config.train, config.optim, data.place if data else Place()
    if train.epochs and train.tokens:
        raise ConfigError("train.epochs and train.tokens are both set. Set one of them to null.")
    steps, seq_len = train.steps, config.data.seq_len or 1
    if samples := round(train.epochs * data.samples, 6) if train.epochs and data else (train.tokens or 0) / seq_len:
        steps = place.step + math.ceil((samples - place.samples) / train.global_batch_size)
    warmup = optim.warmup_steps if optim.warmup_fraction is None else round(optim.warmup_fraction * steps)
    if (
        optim.warmup_fraction
        and start
        and start.manifest.settings.get("optim.warmup_fraction") == optim.warmup_fraction
    ):
        warmup = start.manifest.settings["optim.warmup_steps"]  # a longer run does not warm up again
    if (traced := config.profile.steps) is not None and not traced[0] <= traced[1] <= steps:
        raise ConfigError(
            f"profile.steps={list(traced)} is not a range within train.steps={steps}. "
            "Give the first and the last step to trace."
        )
    return config.replace(train={"steps": steps}, optim={"warmup_steps": warmup})

"""The optimizers that `optim.name` can name."""

from collections.abc import Callable

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.schema import OptimConfig
from meshwright.trainer.optim.adamw import AdamW
from meshwright.trainer.optim.muon import Muon
from meshwright.trainer.optim.protocol import Optimizer
from meshwright.trainer.optim.sgd import Sgd

OPTIMIZERS: dict[str, Callable[[OptimConfig], Optimizer]] = {"adamw": AdamW, "muon": Muon, "sgd": Sgd}


def optimizer_for(config: OptimConfig) -> Optimizer:
    if config.name not in OPTIMIZERS:
        raise ConfigError(f"optim.name={config.name} is not a known optimizer. {suggest(config.name, OPTIMIZERS)}")
    if config.name == "adamw" and config.momentum is not None:
        raise ConfigError("optim.momentum is for sgd and muon. AdamW takes optim.betas.")
    return OPTIMIZERS[config.name](config)

"""The optimizers that `optim.name` can name."""

from collections.abc import Callable

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.schema import OptimConfig
from meshwright.trainer.optim.adamw import AdamW
from meshwright.trainer.optim.protocol import Optimizer

OPTIMIZERS: dict[str, Callable[[OptimConfig], Optimizer]] = {"adamw": AdamW}


def optimizer_for(config: OptimConfig) -> Optimizer:
    if config.name not in OPTIMIZERS:
        raise ConfigError(f"optim.name={config.name} is not a known optimizer. {suggest(config.name, OPTIMIZERS)}")
    return OPTIMIZERS[config.name](config)

"""What each engine can do. The checks, the planner, the passes and the launchers all read it here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from meshwright.conf.errors import CannotPackError, ConfigError
from meshwright.conf.schema import Config
from meshwright.conf.trees import value_at
from meshwright.strategies.deepspeed.lower import PassOptions, idle_settings, lower_onto_deepspeed, zero_stage
from meshwright.strategies.ir.lowering import Lowering
from meshwright.strategies.ir.mesh import AXES, EXPERTS


@dataclass(frozen=True)
class Abilities:
    """The defaults are those of an engine that runs the compiler's own programs, and so can do everything."""

    name: str
    label: str = ""  # follows the layout in the name of a compared run
    caveat: str = ""  # follows what is said of the compiler's programs, if it does not run them
    only: Mapping[str, tuple[Any, str]] = field(default_factory=dict)  # by key: the one value that it runs, and why
    highest_stage_in_pipeline: int = 3  # of sharding
    packs_documents: bool = True
    halves_layers: bool = True  # between pipeline stages
    adds_to_loss: bool = True  # it trains more than the cross entropy
    plans_sequence_parallel: bool = True
    splits_originals: bool = True  # the float32 weights under amp, from sharding stage 1 on
    uses_autograd: bool = False
    shares_memory: bool = True  # between CPU ranks
    takes_pass: Callable[[Any], bool] = lambda _: True
    idle_settings: Callable[[Config], list[str]] = lambda _: []  # refuses those of another engine, or gives notices
    lower: Callable[..., Lowering | None] = lambda *_: None

    def allows(self, key: str, value: Any) -> bool:
        return key not in self.only or value in (None, self.only[key][0])

    def check(self, config: Config, passes: PassOptions) -> None:
        cannot, instead = f"engine={self.name} cannot run", "or use engine=torch, which can."
        settings = config.model_dump() | {"passes": passes}
        for key, (allowed, reason) in self.only.items():
            given = value_at(settings, tuple(key.split(".")))
            if not self.allows(key, given):
                remedy = "Leave it unset" if allowed is None else f"Set {key}={allowed}"
                raise ConfigError(f"{cannot} {key}={given}{reason}. {remedy}, {instead}")
        pp, stage = config.parallel.pp, zero_stage(passes)
        if pp > 1 and stage > self.highest_stage_in_pipeline:
            raise ConfigError(
                f"{cannot} ZeRO-{stage} (passes.sharding.stage={stage}) under parallel.pp={pp}. "
                f"Use stage {self.highest_stage_in_pipeline} or lower, {instead}"
            )
        if config.data.packing == "documents" and not self.packs_documents:
            raise CannotPackError(f"{cannot} data.packing=documents. Set data.packing=none, {instead}")


ENGINES = {
    "torch": Abilities("torch", idle_settings=idle_settings),
    "deepspeed": Abilities(
        "deepspeed",
        label=" on DeepSpeed",
        caveat=", as engine=torch would have it",
        only={
            "launcher": ("processes", ", as it needs a process for each rank"),
            "parallel.schedule": ("1f1b", ", as its only schedule is 1f1b"),
            **{f"parallel.{axis}": (1, "") for axis in (*AXES, EXPERTS) if axis not in ("dp", "mp")},
            "passes.sharding.group": (None, ""),
            "optim.skip_above": (None, ""),
            "optim.routing_bias_rate": (0, ""),
            "optim.name": ("adamw", ""),
            "loss.name": ("cross_entropy", ", as it trains only the cross entropy"),
            "loss._target_": (None, ", as it trains only the cross entropy"),
        },
        highest_stage_in_pipeline=1,
        packs_documents=False,
        halves_layers=False,
        adds_to_loss=False,
        plans_sequence_parallel=False,
        splits_originals=False,
        uses_autograd=True,
        shares_memory=False,
        takes_pass=lambda each: each.applies_on_deepspeed(),
        lower=lower_onto_deepspeed,
    ),
}

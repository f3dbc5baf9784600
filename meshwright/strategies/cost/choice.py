"""The settings that the planner may choose, and the overrides that spell them."""

from typing import Any, NamedTuple

from meshwright.conf.layout import ParallelConfig
from meshwright.conf.schema import Config
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.passes.manager import configured_passes


class Choice(NamedTuple):
    dp: int
    mp: int
    pp: int
    micro_batch_size: int
    schedule: str
    chunks: int  # 1 unless interleaved
    sharding: int
    recompute: str  # "none", "selective" or "full"
    stage_layers: tuple[float, ...] | None = None
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False

    @classmethod
    def of(cls, config: Config) -> "Choice":
        parallel, passes = config.parallel, configured_passes(config.passes)
        return cls(
            *(parallel.dp, parallel.mp, parallel.pp, parallel.micro_batch_size or 1, parallel.schedule),
            chunks=parallel.chunks if parallel.schedule == "interleaved" and parallel.pp > 1 else 1,
            sharding=getattr(passes.get("sharding"), "stage", 0),
            recompute=getattr(passes.get("recompute"), "mode", "none"),
            stage_layers=parallel.stage_layers,
            cp=parallel.cp,
            ep=parallel.ep,
            sequence_parallel="sequence_parallel" in passes,
        )

    @property
    def ranks(self) -> int:
        return self.dp * self.cp * self.mp * self.pp

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.dp, self.mp, self.pp, cp=self.cp, ep=self.ep)

    def applied_to(self, config: Config) -> Config:
        given, passes = Choice.of(config), dict(config.passes)
        for name, option, off in (("sharding", "stage", 0), ("recompute", "mode", "none")):
            if (chosen := getattr(self, name)) != getattr(given, name):
                passes[name] = {"enabled": False} if chosen == off else {option: chosen}
        if self.sequence_parallel != given.sequence_parallel:
            passes["sequence_parallel"] = {"enabled": self.sequence_parallel}
        parallel: dict[str, Any] = dict(config.parallel) | {
            key: chosen for key, chosen in self._asdict().items() if key in ParallelConfig.model_fields
        }
        parallel["chunks"] = self.chunks if self.chunks > 1 else config.parallel.chunks
        parallel["devices"] = config.parallel.devices and self.ranks
        return config.replace(parallel=ParallelConfig(**parallel), passes=passes)

    def overrides(self) -> dict[str, str]:
        """One for each setting."""
        cuts = "null" if self.stage_layers is None else f"[{','.join(map(str, self.stage_layers))}]"
        spelled = {key: f"parallel.{key}={chosen}" for key, chosen in self._asdict().items()}
        return spelled | {
            "stage_layers": f"parallel.stage_layers={cuts}",
            "sequence_parallel": f"passes.sequence_parallel.enabled={str(self.sequence_parallel).lower()}",
            "sharding": f"passes.sharding.stage={self.sharding}",
            "recompute": "passes.recompute."
            + ("enabled=false" if self.recompute == "none" else f"mode={self.recompute}"),
        }

    def changes_from(self, other: "Choice") -> list[str]:
        """The overrides that turn the other into this one."""
        changed = [key for key in self._fields if getattr(self, key) != getattr(other, key)]
        return [self.overrides()[key] for key in changed if key != "chunks" or self.chunks > 1]

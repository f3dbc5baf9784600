"""What a pass is, and what it sees of the compilation."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, ClassVar

from meshwright.conf.schema import Config
from meshwright.conf.section import Section
from meshwright.strategies.ir.mesh import Mesh
from meshwright.strategies.plan import PassRecord
from meshwright.strategies.summation import Summation


class PassType(enum.Enum):
    """Passes of one level run in this order, unless `runs_after` says otherwise."""

    PARALLEL = "parallel"
    CALCULATION = "calculation"
    FUSION = "fusion"
    COMMUNICATION = "communication"


class PassLevel(enum.Enum):
    MODEL = "model"  # `apply` gets the placed ModelGraph, once
    PROGRAM = "program"  # `apply` gets each StageGraph


@dataclass
class PassContext:
    """Shared by the passes of one compilation. It keeps what each one changed."""

    config: Config
    mesh: Mesh
    device: str
    summation: Summation = field(default_factory=Summation)
    history: list[PassRecord] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Adds a line to the running pass's entry in the plan, for a change that op counts do not show."""
        self._notes.append(text)

    def record(self, name: str, applied: "PassBase", before: Counter[str], after: Counter[str]) -> None:
        changes = {op: (before[op], after[op]) for op in sorted(before | after) if before[op] != after[op]}
        notes = tuple(dict.fromkeys(self._notes))
        self.history.append(PassRecord(name, applied.type.value, applied.model_dump(mode="json"), changes, notes))
        self._notes.clear()


class PassBase(Section):
    """A rewrite. Its fields are its options, and a subclass that sets `name` is registered under it."""

    registry: ClassVar[dict[str, type["PassBase"]]] = {}

    name: ClassVar[str] = ""
    type: ClassVar[PassType] = PassType.CALCULATION
    level: ClassVar[PassLevel] = PassLevel.MODEL
    runs_after: ClassVar[tuple[str, ...]] = ()
    on_deepspeed: ClassVar[bool] = False  # a model pass may set it, if autograd can differentiate the ops that it adds
    keeps_bits: ClassVar[bool] = False  # it changes no arithmetic by the layout, so exact mode may take it
    has_own_bits: ClassVar[bool] = False  # exact runs have the same bits only if all of them have it, or none

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "name" in vars(cls):
            PassBase.registry[cls.name] = cls

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("meshwright.")

    @classmethod
    def applies_on_deepspeed(cls) -> bool:
        """Its lowering reads the options of built-in program passes, and cannot know a user's."""
        return cls.on_deepspeed and (cls.is_built_in() or cls.level is PassLevel.MODEL)

    def check_self(self, context: PassContext) -> str | None:
        """Why this pass cannot run on this job, and what to do about it; or None."""
        return None

    def check_conflict(self, other: "PassBase") -> str | None:
        """Why this pass cannot run together with another; or None."""
        return None

    def apply(self, target: Any, context: PassContext) -> None:
        """Rewrites `target.graph` in place. Nodes left unused are erased afterwards."""
        raise NotImplementedError

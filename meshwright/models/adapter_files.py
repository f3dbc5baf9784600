"""Reads and writes LoRA adapters as PEFT stores them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import LoraConfig
from meshwright.models.hub import find_file, read_json, require_file
from meshwright.models.lora import DOWN, UP
from meshwright.models.stored import StoredTensors

SETTINGS, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_KEY = "model.lora.pretrained"
# Each changes what an adapter computes.
_VARIANTS = (
    *("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "trainable_token_indices"),
    *("target_parameters", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


@dataclass(frozen=True)
class StoredAdapter:
    rank: int
    alpha: float
    tensors: Mapping[str, Tensor]  # by the model's names

    @classmethod
    def open(cls, source: str) -> "StoredAdapter":
        advice = "Name an adapter that PEFT or `meshwright export` saved."
        theirs = read_json(_KEY, require_file(_KEY, source, SETTINGS, advice))
        rank, alpha = theirs.get("r", 8), theirs.get("lora_alpha", 8)
        others = [key for key in _VARIANTS if theirs.get(key)]
        others += [key for key, plain in (("peft_type", "LORA"), ("bias", "none")) if theirs.get(key, plain) != plain]
        others += ["init_lora_weights"] * str(theirs.get("init_lora_weights")).startswith(_CHANGES_THE_BASE)
        others += [key for key, x in (("r", rank), ("lora_alpha", alpha)) if not isinstance(x, int | float) or x <= 0]
        if others:
            raise ConfigError(f"{_KEY}={source} has {others[0]}={theirs[others[0]]}, but only plain LoRA is trained.")
        path = find_file(_KEY, source, WEIGHTS) or require_file(
            _KEY, source, "adapter_model.bin", f"Nor has it {WEIGHTS}."
        )
        stored = StoredTensors.of(f"{_KEY}={source}", [path])
        read = stored.reader()
        tensors = {key.removeprefix(PREFIX): read(key).float().clone() for key in stored.entries}
        return cls(rank, alpha * (math.sqrt(rank) if theirs.get("use_rslora") else 1), tensors)

    @property
    def targets(self) -> list[str]:
        return [name.removesuffix(DOWN) for name in self.tensors if name.endswith(DOWN)]

    @property
    def whole_modules(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.rpartition(".")[0] for name in self.tensors if not name.endswith((DOWN, UP))))


def adapter_settings(lora: LoraConfig, base: str | None, transposed: bool) -> dict[str, Any]:
    """The content of adapter_config.json."""
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha and lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": list(lora.targets or ()),
        "modules_to_save": list(lora.modules_to_save) or None,
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }

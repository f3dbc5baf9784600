"""The family of every class that is built from a config of `transformers`, be it theirs or the user's."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from meshwright.conf.layout import ModelConfig
from meshwright.models.building import build_skeleton
from meshwright.models.family import Weights
from meshwright.models.own import OwnFamily, find_target
from meshwright.models.transformers.settings import (
    build_config,
    harmless,
    saved_settings,
    shipped_class,
    takes_config,
    whole_settings,
)


class TransformersFamily(OwnFamily):
    def claims(self, config: ModelConfig, trusted: bool) -> bool:
        return takes_config(find_target(config)) if trusted else shipped_class(config) is not None

    def describe(self, config: ModelConfig, saved: ModelConfig | None) -> ModelConfig:
        args = saved.args | config.args if saved else saved_settings(config, find_target(config))
        return super().describe(config.replace(args=args), saved)

    def settle(self, config: ModelConfig, vocab_size: int) -> ModelConfig:
        return whole_settings(config, find_target(config), vocab_size)

    def rebuild(self, config: ModelConfig) -> nn.Module:
        return build_skeleton(lambda: self.construct(config), seed=0)[0]

    def export(self, config: ModelConfig, weights: Weights, end_of_text: int | None) -> tuple[dict[str, Any], Weights]:
        ends = {} if config.pretrained else {"bos_token_id": end_of_text, "eos_token_id": end_of_text}
        described = {"architectures": [shipped_class(config).__name__], "dtype": "float32"}
        return harmless(config.args) | ends | described, weights

    def construct(self, config: ModelConfig) -> nn.Module:
        target = shipped_class(config) or find_target(config)
        settings = build_config(target, config.args)
        if getattr(
            settings.get_text_config(), "attn_logit_softcapping", None
        ):  # its default attention may drop the cap
            settings._attn_implementation = "eager"
        return target(settings)

    def current_names(self, skeleton: nn.Module, keys: Iterable[str]) -> dict[str, str]:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        names = super().current_names(skeleton, keys)
        for rule in get_model_conversion_mapping(skeleton):
            if isinstance(rule, WeightRenaming):
                names |= {rule.rename_source_key(name)[0]: key for name, key in names.items()}
        return names

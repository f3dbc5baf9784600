"""Finds the family of a model."""

from meshwright.conf.layout import ModelConfig
from meshwright.models.family import Family
from meshwright.models.gpt2.family import GPT2Family
from meshwright.models.own import OwnFamily
from meshwright.models.transformers.family import TransformersFamily
from meshwright.models.transformers.settings import shipped_class, with_pretrained_target

FAMILIES: list[Family] = [GPT2Family(), TransformersFamily(), OwnFamily()]  # the first that claims a model gets it


def family_of(config: ModelConfig, trusted: bool = True) -> Family:
    return next(family for family in FAMILIES if family.claims(config, trusted))


def describe_model(config: ModelConfig, saved: ModelConfig | None) -> ModelConfig:
    """A run that resumes from `saved` needs no pretrained model at hand."""
    if saved and config.pretrained and saved.pretrained == config.pretrained:
        resumed = config.replace(target=config.target or saved.target)
        if resumed.target == saved.target and (saved.target is None or shipped_class(saved)):
            return family_of(resumed).describe(resumed, saved)
    config = with_pretrained_target(config)
    return family_of(config).describe(config, None)

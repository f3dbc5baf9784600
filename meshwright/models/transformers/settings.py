"""Turns `model.args` and a pretrained config.json into a model's settings."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from meshwright.conf.errors import ConfigError, suggest
from meshwright.conf.faults import user_fault
from meshwright.conf.layout import ModelConfig
from meshwright.models.hub import fetch_file, read_json

_PACKAGE = "transformers."
_AUTO = f"{_PACKAGE}AutoModelForCausalLM"
# Settings that can name code to fetch, or that say nothing of the model.
_IGNORED = re.compile(r"^_|implementation|^auto_map$|^transformers|dtype$|^architectures$|^use_cache$|^output_")
_ANY_LENGTH = 2**20  # for a model that sets no limit
_DROPOUT = re.compile(r"dropout|pdrop|layerdrop")


def takes_config(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, nn.Module) and bool(getattr(target, "config_class", None))


def with_pretrained_target(config: ModelConfig) -> ModelConfig:
    """A pretrained model other than GPT-2 names its own class. Only those that `transformers` ships are taken."""
    if config.target not in (None, _AUTO):
        return config
    saved = _read_config(config)
    kind = saved.get("model_type") or config.args.get("model_type", "")
    if config.target is None and (kind in ("", "gpt2") or "GPT2LMHeadModel" in (saved.get("architectures") or ())):
        return config
    if kind not in (names := _causal_classes()):
        raise ConfigError(
            f"model.pretrained={config.pretrained} has model_type={kind}, which is none of the causal language models "
            "of transformers. Name one that is, or your own class with model._target_."
        )
    return config.replace(target=_PACKAGE + names[kind])


def saved_settings(config: ModelConfig, target: Any) -> dict[str, Any]:
    """`args` on top of a pretrained model's settings. Dropout is off unless `args` ask for it, as for GPT-2."""
    given, saved = dict(config.args), _read_config(config)
    with _refusing_bad_settings(config):
        given = {**given.pop("config", {}), **given}  # Hydra's own spelling, with a nested `_target_`
        defaults = target.config_class()
    if saved.get("model_type", defaults.model_type) != defaults.model_type and target.__module__.startswith(_PACKAGE):
        raise ConfigError(
            f"model.pretrained={config.pretrained} has model_type={saved['model_type']}, but the model is "
            f"{config.target}. Leave model._target_ unset."
        )
    known = {*defaults.to_dict(), *defaults.attribute_map, *saved, "rope_theta", "rope_scaling", "head_dim"}
    for key in given:
        if key not in known and not _IGNORED.search(key):
            raise ConfigError(f"model.args.{key} is not a setting of {config.target}. {suggest(key, known)}")
    rates = (
        key for key, rate in (defaults.to_dict() | saved).items() if _DROPOUT.search(key) and isinstance(rate, float)
    )
    return saved | dict.fromkeys(rates, 0.0) | given


@contextlib.contextmanager
def _refusing_bad_settings(config: ModelConfig) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each config checks itself in its own way
        raise ConfigError(f"model.args do not describe a {config.target}: {user_fault(error)}") from error


def whole_settings(config: ModelConfig, target: Any, vocab_size: int) -> ModelConfig:
    """`args` becomes the model's whole config, so that a checkpoint needs neither the hub nor its defaults."""
    if target.__module__.startswith(_PACKAGE) and target.__name__ not in _causal_classes().values():
        raise ConfigError(f"model._target_={config.target} is not a causal language model. Name a ...ForCausalLM.")
    with _refusing_bad_settings(config):
        settings = config.args
        if not config.pretrained:  # the default special tokens are those of another tokenizer
            special = (
                key
                for key in target.config_class().to_dict()
                if key.endswith(("bos_token_id", "eos_token_id", "pad_token_id"))
            )
            settings = dict.fromkeys(special) | {"vocab_size": vocab_size} | settings
            if config.n_positions != ModelConfig.model_fields["n_positions"].default:
                settings = {"max_position_embeddings": config.n_positions} | settings
        built = build_config(target, settings)
    args = {key: item for key, item in json.loads(built.to_json_string()).items() if not _IGNORED.search(key)}
    if "quantization_config" in args:
        raise ConfigError(f"model.pretrained={config.pretrained} is quantised. Name the model in floating point.")
    if target.config_class.model_type in _masked_classes() and not getattr(built, "is_decoder", True):
        raise ConfigError(f"{config.target} is an encoder, which sees later tokens. Set model.args.is_decoder=true.")
    text = built.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or _ANY_LENGTH
    name = _PACKAGE + target.__name__ if target.__module__.startswith(_PACKAGE) else config.target
    return config.replace(target=name, args=args, vocab_size=text.vocab_size, n_positions=positions)


def shipped_class(config: ModelConfig) -> Any:
    """The class, if it is a causal language model of `transformers` itself, and else None. A checkpoint may name it."""
    package, _, name = (config.target or "").rpartition(".")
    if f"{package}." != _PACKAGE or name not in _causal_classes().values():
        return None
    import transformers

    return getattr(transformers, name)


def build_config(target: Any, settings: Mapping[str, Any]) -> Any:
    built = target.config_class.from_dict(harmless(settings))
    built.use_cache = False
    return built


def harmless(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: harmless(item) if isinstance(item, Mapping) else item
        for key, item in settings.items()
        if not _IGNORED.search(str(key))
    }


def _read_config(config: ModelConfig) -> dict[str, Any]:
    path = config.pretrained and fetch_file("model.pretrained", config.pretrained, "config.json")
    return read_json("model.pretrained", path) if path else {}


def _masked_classes() -> Mapping[str, str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _causal_classes() -> Mapping[str, str]:
    try:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    except ImportError as error:
        raise ConfigError("This model needs Hugging Face's transformers. Run: pip install transformers") from error
    return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

"""What a resumed run must share with its checkpoint, and what it may change."""

from typing import Any

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.conf.schema import Config
from meshwright.models.gpt2.family import SHAPE
from meshwright.trainer.checkpoints.manifest import Checkpoint, DataIdentity

_FIXED = (
    *(f"model.{key}" for key in SHAPE),
    "optim.name",
    "data.seq_len",
    "data.shuffle",
    "train.seed",
    "train.global_batch_size",
)
_TOKEN_SOURCES = ("data.path", "data.tokenizer", "data.text_field", "data.prompt_field", "data.completion_field")


def settings_of(config: Config) -> dict[str, Any]:
    values, sections = config.model_dump(mode="json"), ("data", "train", "optim", "loss")
    return {f"{section}.{key}": value for section in sections for key, value in values[section].items()}


def _model_settings(model: ModelConfig) -> dict[str, Any]:
    own = {f"model.args.{key}": value for key, value in model.args.items()} | {"model._target_": model.target}
    return {f"model.{key}": value for key, value in model if key not in ("target", "args")} | own


def check_agreement(checkpoint: Checkpoint, config: Config, data: DataIdentity) -> None:
    changes, saved = _changes(checkpoint, config), checkpoint.manifest.data
    faults = [changes[key] for key in _FIXED if key in changes]
    if "model._target_" in changes:
        faults = [changes["model._target_"]]
    else:
        faults += [text for key, text in changes.items() if key.startswith("model.args.")]
    if saved.digest != data.digest:
        causes = "; ".join(changes[key] for key in _TOKEN_SOURCES if key in changes)
        faults.append(
            f"the training data is other tokens ({data.tokens:,} now and {saved.tokens:,} then; "
            f"{causes or f'the content of data.path={config.data.path} or of its tokenizer has changed'})"
        )
    elif saved.samples != data.samples and "data.seq_len" not in changes:
        faults += [changes[key] for key in ("data.val_fraction", "data.val_path") if key in changes]
    if faults:
        raise ConfigError(
            f"This run does not continue the checkpoint {checkpoint.path}: {'; '.join(faults)}. Repeat its settings, "
            "or export it and start a new run with model.pretrained."
        )
    if checkpoint.step > config.train.steps:
        raise ConfigError(
            f"train.steps={config.train.steps}, but the checkpoint {checkpoint.path} is at step {checkpoint.step}. "
            "Raise train.steps."
        )


def allowed_changes(checkpoint: Checkpoint, config: Config) -> list[str]:
    """Those that make the rest of the run differ from an unbroken one."""
    watched = ("optim.", "loss.", "train.steps", "model.dropout", "model.attention_dropout")
    return [text for key, text in _changes(checkpoint, config).items() if key.startswith(watched)]


def _changes(checkpoint: Checkpoint, config: Config) -> dict[str, str]:
    then, now = _model_settings(checkpoint.manifest.model), _model_settings(config.model)
    if "model_type" not in config.model.args:  # only a config of transformers gains and loses keys between releases
        then, now = dict.fromkeys(now) | then, dict.fromkeys(then) | now
    saved = {"optim.name": "adamw", "loss.balance": 0.0} | checkpoint.manifest.settings | then
    return {
        key: f"{key} is {_spelled(value)} and was {_spelled(saved[key])}"
        for key, value in (now | settings_of(config)).items()
        if saved.get(key, value) != value
    }


def _spelled(value: Any) -> str:
    return "unset" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

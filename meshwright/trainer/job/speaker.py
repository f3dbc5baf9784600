"""Opens what `generate` samples from: a checkpoint, a plain model, or a PEFT adapter on one."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import LoraConfig, ModelConfig
from meshwright.conf.schema import Config
from meshwright.models import adapter_files
from meshwright.models.family import filled, structure
from meshwright.models.hub import find_file, read_config
from meshwright.trainer.checkpoints.base import KEPT
from meshwright.trainer.checkpoints.export_files import stop_tokens
from meshwright.trainer.checkpoints.model import SavedModel
from meshwright.trainer.checkpoints.reuse import with_base_at_hand
from meshwright.trainer.checkpoints.store import Notify, holds_checkpoint
from meshwright.trainer.data.reading import Reading
from meshwright.trainer.data.tokenizers import ByteTokenizer, HubTokenizer, listed_ids, model_stops
from meshwright.trainer.job.model import described, open_model, with_weights

_KEY = "model"


@dataclass(frozen=True)
class Speaker:
    module: nn.Module
    tokenizer: HubTokenizer
    vocab_size: int
    context: int  # the most tokens that it reads at once
    stops: frozenset[int]
    reading: Reading | None = None  # how its run rendered chats


def open_speaker(name: str, tokenizer_name: str | None, base: str | None, notify: Notify) -> Speaker:
    if _is_plain_model(name):
        return _of_files(name, tokenizer_name, base, notify)
    saved = SavedModel.find(name, tokenizer_name, notify, base)
    config, settings = saved.config, saved.checkpoint.manifest.settings
    if saved.tokenizer is None:
        raise ConfigError(f"{name} was trained on token ids and has no tokenizer. Name one with --tokenizer.")
    # Positions past the training length are untrained, unless the model came with them.
    context = config.n_positions if config.pretrained else settings["data.seq_len"]
    module, stops = with_base_at_hand(saved).module(), frozenset(stop_tokens(saved))
    reading = saved.checkpoint.manifest.data.reading.model_copy(update={"day": datetime.date.today()})
    return Speaker(module, saved.tokenizer, config.vocab_size or 0, context, stops, reading)


def _is_plain_model(name: str) -> bool:
    """A path that begins with a folder here is not taken for a name on the hub."""
    path = Path(name).expanduser()
    if path.exists():
        has_settings = (path / "config.json").is_file() or (path / adapter_files.SETTINGS).is_file()
        return has_settings and not holds_checkpoint(path)
    return len(path.parts) <= 2 and not name.startswith(".") and not Path(path.parts[0]).exists()


def _of_files(name: str, tokenizer_name: str | None, base: str | None, notify: Notify) -> Speaker:
    if not Path(name).expanduser().exists():
        notify(f"{name} does not exist here, so it is taken from Hugging Face.")
    given = described(_config_of(name, base), None, notify)
    model = with_weights(open_model(Config().replace(model=given, data={"packing": "stream"}), None), None)
    config = model.config.model
    sources = [name, str(config.source)]  # an adapter's own files come before its base's
    if tokenizer_name == "bytes":
        tokenizer = ByteTokenizer().portable()
    else:
        source = tokenizer_name or next((x for x in sources if find_file(_KEY, x, "tokenizer.json")), None)
        if source is None:
            raise ConfigError(f"{name} has no tokenizer.json. Name a tokenizer with --tokenizer.")
        tokenizer = HubTokenizer.load("--tokenizer" if tokenizer_name else _KEY, source)
    stops = model_stops(_KEY, *sources) + listed_ids(tokenizer.index(tokenizer.end_of_text))
    module = filled(structure(model.source), model.source.initial_weight).eval()
    return Speaker(module, tokenizer, config.vocab_size or 0, config.n_positions, frozenset(stops))


def _config_of(name: str, base: str | None) -> ModelConfig:
    if find_file(_KEY, name, "config.json") or not find_file(_KEY, name, adapter_files.SETTINGS):
        if base is not None:
            raise ConfigError(f"--base is given, but {name} holds all of its weights. Leave it out.")
        if "_target_" in read_config(name):
            raise ConfigError(f"{name} holds a model of your own, and code that a folder names is never run.")
        return ModelConfig(pretrained=name)
    beside = Path(name).expanduser() / KEPT
    base = base or (
        str(beside) if beside.is_dir() else adapter_files.read_settings(name).get("base_model_name_or_path")
    )
    if not isinstance(base, str):
        raise ConfigError(f"{name} is an adapter that names no base. Name that model with --base.")
    return ModelConfig(pretrained=base, lora=LoraConfig(pretrained=name))

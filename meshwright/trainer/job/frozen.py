"""Opens the model that runs beside the one that trains: a teacher, or a reference other than the run's start."""

import functools
from dataclasses import dataclass

from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.conf.schema import Config
from meshwright.models.families import family_of
from meshwright.models.family import ModelSource, structure
from meshwright.models.few_bits import in_few_bits, planned_in_few_bits
from meshwright.models.hub import find_file
from meshwright.models.loading import load_pretrained
from meshwright.models.stored import StoredTensors
from meshwright.models.tuning import TunedSource
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.data.tokenizers import HubTokenizer, Tokenizer
from meshwright.trainer.job.model import described


@dataclass(frozen=True)
class Frozen:
    config: ModelConfig
    model: ModelSource

    @functools.cached_property
    def crc32(self) -> int:
        """It reads every weight."""
        stored = StoredTensors.open(str(self.config.source))
        return stored.checksum(stored.entries)


def outline_frozen(config: Config) -> tuple[ModelConfig, nn.Module]:
    """For the compiler, which needs no weights."""
    opened = _opened(config, with_weights=False)
    return opened.config, structure(opened.model)


def open_frozen(config: Config, tokenizer: Tokenizer | None, start: Checkpoint | None) -> Frozen | None:
    """`tokenizer` is that of the job's data. A run that goes on from `start` must find the model that it had."""
    if config.loss.frozen_model is None:
        return None
    frozen = _opened(config, with_weights=True)
    _check_tokenizer(config, frozen.config, tokenizer)
    if start is None or not start.verified or start.manifest.frozen_crc32 is None:
        return frozen
    is_scored_against_another = config.checkpoint.resume is None and (
        start.manifest.settings.get(_key(config)) != config.loss.frozen_model
    )
    if not is_scored_against_another and frozen.crc32 != start.manifest.frozen_crc32:
        raise ConfigError(
            f"{_setting(config)} now holds other weights than the run had. Name the model that it began with, or start "
            "a new run with the checkpoint as model.pretrained."
        )
    return frozen


def _key(config: Config) -> str:
    return "loss.teacher" if config.loss.teacher else "loss.reference"


def _setting(config: Config) -> str:
    return f"{_key(config)}={config.loss.frozen_model}"


def _opened(config: Config, with_weights: bool) -> Frozen:
    try:
        model = described(ModelConfig(pretrained=config.loss.frozen_model, freeze=("*",)), None, lambda _: None)
        family = family_of(model)
        model = family.settle(model, model.vocab_size or config.model.vocab_size or 0)
        source = family.open(model, config.train.seed)
        if with_weights:
            loaded = load_pretrained(model, source)[0]
            source = in_few_bits(model, TunedSource(loaded, model, config.train.seed), loaded.stored, loaded.recipes)
        else:
            source = planned_in_few_bits(model, TunedSource(source, model, config.train.seed))
    except ConfigError as error:
        raise ConfigError(str(error).replace("model.pretrained=", f"{_key(config)}=")) from error
    if (config.data.seq_len or 0) > model.n_positions:
        raise ConfigError(
            f"{_setting(config)} takes {model.n_positions:,} tokens, and data.seq_len is {config.data.seq_len:,}. "
            f"Set data.seq_len to {model.n_positions} or less."
        )
    return Frozen(model, source)


def _check_tokenizer(config: Config, model: ModelConfig, tokenizer: Tokenizer | None) -> None:
    """Both models read the same ids, so each must stand for the same token. Without tokenizers, sizes must agree."""
    source, rows = str(model.source), model.vocab_size or 0
    if tokenizer is None or not find_file(_key(config), source, "tokenizer.json"):
        if rows != config.model.vocab_size:
            raise ConfigError(
                f"{_setting(config)} has a vocabulary of {rows:,} and the model one of {config.model.vocab_size:,}, "
                "with no tokenizers to show that their ids agree. Use a model with the same vocabulary."
            )
        return
    ours, theirs = tokenizer.portable(), HubTokenizer.load(_key(config), source)
    difference = ours.difference_from(theirs)
    if difference is None and rows < min(ours.vocab_size, config.model.vocab_size or 0):
        difference = f"the id {rows:,} is {ours.token(rows)!r} here, and that model has no row for it"
    if difference is not None:
        raise ConfigError(
            f"{_setting(config)} has another tokenizer than this job: {difference}. Use a model with the same one."
        )

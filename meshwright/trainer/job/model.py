"""Settles the model's part of a config, and opens the model that it describes."""

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.models.families import family_of
from meshwright.models.family import ModelSource
from meshwright.strategies.capture import vocabulary_of
from meshwright.strategies.compiler import capture_setting
from meshwright.trainer.data.corpus import Corpus

_DEFAULT_SEQ_LEN = 64


def open_model(config: Config, corpus: Corpus, fresh: bool) -> tuple[Config, ModelSource]:
    """Unless the run is `fresh`, its weights come from a checkpoint."""
    model, family = config.model, family_of(config.model)
    source, largest = _largest_id(config, corpus)
    vocab_size = model.vocab_size or max(largest + 1, corpus.tokenizer.vocab_size if corpus.tokenizer else 0)
    config = config.replace(model=family.settle(model, vocab_size), rules=config.rules.settled(model))
    says_its_shape = config.model.vocab_size is not None
    config = _with_seq_len(config) if says_its_shape or not config.data.seq_len else config
    opened = family.open(config.model, config.train.seed, model.pretrained if fresh else None)
    if not says_its_shape:
        found = vocabulary_of(opened.skeleton(), config.data.seq_len or 1, capture_setting(config))
        config = config.replace(model={"vocab_size": found})
    if largest >= (vocab_size := config.model.vocab_size or 0):
        raise ConfigError(
            f"{source} has the token id {largest}, but model.vocab_size={vocab_size}. "
            f"Use a model with a vocabulary of {largest + 1} or more, or the tokenizer that fits this one."
        )
    return config, opened


def _with_seq_len(config: Config) -> Config:
    model = config.model
    seq_len = config.data.seq_len or min(_DEFAULT_SEQ_LEN, model.n_positions)
    if seq_len > model.n_positions:
        raise ConfigError(
            f"data.seq_len={seq_len} is longer than model.n_positions={model.n_positions}. "
            f"Set data.seq_len to {model.n_positions} or less"
            f"{'' if model.pretrained or model.target else ', or raise model.n_positions'}."
        )
    return config.replace(data={"seq_len": seq_len})


def _largest_id(config: Config, corpus: Corpus) -> tuple[str, int]:
    largest = {f"data.path={config.data.path or '(built in)'}": corpus.training.largest_id}
    if corpus.validation is not None:
        largest[f"data.val_path={config.data.val_path}"] = corpus.validation.largest_id
    return max(largest.items(), key=lambda item: item[1])

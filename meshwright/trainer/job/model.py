"""Settles the model's part of a config, and opens the model that it describes."""

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.conf.schema import Config
from meshwright.models.families import family_of
from meshwright.models.family import ModelSource
from meshwright.models.loading import LoadedSource, load_pretrained
from meshwright.models.origin import Origin, persistent_buffers
from meshwright.strategies.capture import vocabulary_of
from meshwright.strategies.compiler import capture_setting
from meshwright.trainer.checkpoints.attachments import saved_origin
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.data.corpus import Corpus

_DEFAULT_SEQ_LEN = 64


def open_model(config: Config, corpus: Corpus | None) -> tuple[Config, ModelSource]:
    """With drawn weights. Only a model that states its vocabulary can do without the `corpus`."""
    model, family = config.model, family_of(config.model)
    source, largest = _largest_id(config, corpus) if corpus else ("", 0)
    vocab_size = model.vocab_size or max(largest + 1, corpus.tokenizer.vocab_size if corpus and corpus.tokenizer else 0)
    config = config.replace(model=family.settle(model, vocab_size), rules=config.rules.settled(model))
    says_its_shape = config.model.vocab_size is not None
    config = _with_seq_len(config) if says_its_shape or not config.data.seq_len else config
    opened = family.open(config.model, config.train.seed)
    if not says_its_shape:
        found = vocabulary_of(opened.skeleton(), config.data.seq_len or 1, capture_setting(config))
        config = config.replace(model={"vocab_size": found})
    if largest >= (vocab_size := config.model.vocab_size or 0):
        raise ConfigError(
            f"{source} has the token id {largest}, but model.vocab_size={vocab_size}. "
            f"Use a model with a vocabulary of {largest + 1} or more, or the tokenizer that fits this one."
        )
    return config, opened


def with_weights(
    config: ModelConfig, drawn: ModelSource, start: Checkpoint | None
) -> tuple[ModelSource, Origin, list[str]]:
    """The model as the run starts it, with the notices of loading. A `start` holds its own parameters."""
    if start is not None:
        origin = saved_origin(start)
        return LoadedSource(drawn, origin.buffers) if origin.buffers else drawn, origin, []
    if config.pretrained is not None:
        return load_pretrained(config, drawn)
    return drawn, Origin(persistent_buffers(drawn.skeleton())), []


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

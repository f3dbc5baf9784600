"""Settles the model's part of a config, and opens the model that it describes."""

from dataclasses import replace

from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.models import own, transformers_models
from meshwright.models.huggingface import PretrainedWeights, pretrained_config
from meshwright.models.source import GPT2Source, ModelSource
from meshwright.strategies.capture import vocabulary_of
from meshwright.strategies.compiler import capture_setting
from meshwright.trainer.checkpoints.agreement import SHAPE
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.data.corpus import Corpus

_DEFAULT_SEQ_LEN = 64


def settle_kind(config: Config, start: Checkpoint | None) -> Config:
    """All that does not depend on the data. A resumed run needs no pretrained model at hand."""
    model = config.model
    saved = (
        start.manifest.model
        if start and model.pretrained and start.manifest.model.pretrained == model.pretrained
        else None
    )
    if saved is not None and saved.target is None and model.target is None:
        model = model.replace(**{key: getattr(saved, key) for key in SHAPE})
    elif saved is not None and transformers_models.shipped_class(saved) and model.target in (None, saved.target):
        model = model.replace(target=saved.target, args=saved.args | model.args)
    else:
        model = transformers_models.with_pretrained_target(model)
        if model.target is not None:
            model = model.replace(args=transformers_models.saved_settings(model, own.find_target(model.target)))
        elif model.pretrained is not None:
            model = pretrained_config(model)
    if model.target is None and model.args:
        raise ConfigError(f"model.args.{next(iter(model.args))} is for a model of your own. Name it in model._target_.")
    if model.target is None and model.n_embd % model.n_head:
        raise ConfigError(
            f"model.n_embd={model.n_embd} does not divide by model.n_head={model.n_head}. "
            f"Use a multiple of {model.n_head}, such as {-(-model.n_embd // model.n_head) * model.n_head}."
        )
    return _with_seq_len(config.replace(model=model)) if model.target is None else config.replace(model=model)


def open_model(config: Config, corpus: Corpus, fresh: bool) -> tuple[Config, ModelSource]:
    """Unless the run is `fresh`, its weights come from a checkpoint."""
    model, seed = config.model, config.train.seed
    source, largest = _largest_id(config, corpus)
    vocab_size = model.vocab_size or max(largest + 1, corpus.tokenizer.vocab_size if corpus.tokenizer else 0)
    opened: ModelSource
    if model.target is None:
        config = config.replace(model={"vocab_size": vocab_size})
        opened = GPT2Source(config.model, seed)
        if model.pretrained is not None and fresh:
            opened = replace(opened, pretrained=PretrainedWeights.open(model.pretrained, opened.skeleton()))
    else:
        config = config.replace(model=own.settle(model.replace(vocab_size=None), vocab_size))
        says_its_shape = config.model.vocab_size is not None
        config = _with_seq_len(config) if says_its_shape or not config.data.seq_len else config
        opened = own.OwnSource.open(config.model, seed, fresh)
        if not says_its_shape:
            found = vocabulary_of(opened.skeleton(), config.data.seq_len or 1, capture_setting(config))
            config = config.replace(model={"vocab_size": found})
    if largest >= (vocab_size := config.model.vocab_size or 0):
        raise ConfigError(
            f"{source} has the token id {largest}, but model.vocab_size={vocab_size}. "
            f"Use a model with a vocabulary of {largest + 1} or more, or the tokenizer that fits this one."
        )
    return config, opened


def depth_and_width(module: nn.Module) -> tuple[int, int]:
    """Roughly, for any model: its longest list of modules, and its widest embedding."""
    lists = (len(each) for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
    widths = (each.embedding_dim for each in module.modules() if isinstance(each, nn.Embedding))
    return max(lists, default=1), max(widths, default=1)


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

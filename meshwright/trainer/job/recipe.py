"""Every default that follows from the model and the data. A key that the user or a stored run names is left alone."""

import math
from typing import Any

import numpy as np
from torch import nn

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import Config
from meshwright.models.families import has_routing_bias, own_balance, own_z
from meshwright.models.family import ModelSource, structure
from meshwright.strategies.engines import ENGINES
from meshwright.trainer.checkpoints.manifest import Checkpoint
from meshwright.trainer.data.corpus import Corpus, Part
from meshwright.trainer.data.dataset import Dataset
from meshwright.trainer.data.holding_out import record_bounds
from meshwright.trainer.data.sources import packing_of
from meshwright.trainer.job.budget import with_steps
from meshwright.trainer.job.checks import check_batch, may_count_records
from meshwright.trainer.job.objective_choice import holds_pairs, with_objective

# For tuning a pretrained model.
_RATES = {  # by objective: in full, and with LoRA
    "cross_entropy": (2e-5, 2e-4),
    "dpo": (5e-6, 5e-5),
    "simpo": (1e-6, 1e-5),
}
_EPOCHS = 3
_RECORDS_PER_STEP = (8, 4, 2)  # the first that leaves an epoch enough steps
_STEPS_IN_AN_EPOCH, _LORA_STEPS_IN_AN_EPOCH = 20, 40  # an adapter starts from nothing
_WARMUP_SHARE, _LEAST_WARMUP, _MOST_WARMUP = 0.1, 2, 100  # of the steps
_VALIDATIONS = 3  # of a run that keeps its best checkpoint

_ROUTING_BIAS_RATE = 1e-3  # DeepSeek-V3's, from random weights

_SHORTEST = 64  # tokens; a default length is a multiple of it
_LONGEST_STREAM = 2048
_FEWEST_SAMPLES = 32  # that a short stream is cut into
_TINY_WIDTH = 128  # that of the tiny presets, whatever class they are given to
_MOST_IN_A_STEP = 2**30  # tokens


def with_sample_shape(config: Config, corpus: Corpus | None, source: ModelSource, bounded: bool) -> Config:
    """Unless `bounded`, the model has not said how many positions it takes."""
    model, config = config.model, with_objective(config, corpus)
    config = config.replace(data={"packing": config.data.packing or _packing(config, corpus)})
    seq_len = config.data.seq_len or _seq_len(config, corpus, source, bounded)
    if bounded and seq_len > model.n_positions:
        raise ConfigError(
            f"data.seq_len={seq_len} is longer than model.n_positions={model.n_positions}. "
            f"Set data.seq_len to {model.n_positions} or less"
            f"{'' if model.pretrained else ', or give the model more positions'}."
        )
    return config.replace(data={"seq_len": seq_len})


def _packing(config: Config, corpus: Corpus | None) -> str:
    if config.train.records_per_step or config.loss.is_of_records:
        return "documents"
    return packing_of(config.data, [part.form for part in corpus.sources] if corpus else ())


def _seq_len(config: Config, corpus: Corpus | None, source: ModelSource, bounded: bool) -> int:
    """Unless `bounded`, the model has not said how many positions it takes, so no chat is cut by a guess."""
    context, is_known = config.model.n_positions, bounded or config.model.names("n_positions")
    stream = _stream_length(config, corpus, source) if is_known else _SHORTEST
    if config.data.packing == "stream" or corpus is None:
        return stream
    longest = 1
    for part in (*corpus.sources, *corpus.held_out):
        by_side = _lengths(part, corpus)
        lengths = by_side.sum(1) if config.data.packing == "documents" else by_side.max(1)
        if part.stream.prompts is None:  # a text that is too long goes on in another sample, and so does a lone one
            lengths = np.where(lengths <= (context if len(lengths) > 1 else stream), lengths, stream)
        longest = max(longest, int(lengths.max(initial=1)))
    length = _rounded_up(longest, _SHORTEST)
    return min(length, context) if is_known else length


def _lengths(part: Part, corpus: Corpus) -> np.ndarray:
    """By [record, side]."""
    return (np.diff(record_bounds(part, corpus)) - 1).reshape(-1, part.sides)


def _stream_length(config: Config, corpus: Corpus | None, source: ModelSource) -> int:
    model = config.model
    wanted = _LONGEST_STREAM
    if corpus is not None:
        shortest = min(len(part.stream) // _FEWEST_SAMPLES for part in corpus.sources)
        shortest = min([shortest, *(len(part.stream) - 1 for part in corpus.held_out)])
        wanted = min(wanted, max(shortest // _SHORTEST, 1) * _SHORTEST)
    if model.pretrained is None and _is_tiny(structure(source)):
        wanted = _SHORTEST
    return min(wanted, model.n_positions)


def _is_tiny(module: nn.Module) -> bool:
    return all(each.embedding_dim <= _TINY_WIDTH for each in module.modules() if isinstance(each, nn.Embedding))


def with_batch(config: Config, corpus: Corpus | None) -> Config:
    """With records, `global_batch_size` becomes the room that a step has: enough for any, on every dp rank alike."""
    train, parallel, seq_len = config.train, config.parallel, config.data.seq_len or 1
    if config.data.packing == "stream" and train.records_per_step:
        raise ConfigError(
            f"train.records_per_step={train.records_per_step} counts whole records, and data.packing=stream has none. "
            "Leave one of them unset."
        )
    has_pairs = holds_pairs(config, corpus)
    if has_pairs and train.names("global_batch_size") and not train.records_per_step:
        raise ConfigError(
            f"train.global_batch_size={train.global_batch_size} counts samples, and a preference pair may share one or "
            f"take two. Set train.records_per_step={train.global_batch_size} in its place, for so many pairs a step."
        )
    if has_pairs or (config.data.packing != "stream" and may_count_records(config)):
        records = train.records_per_step or _records_per_step(corpus, config.model.lora.is_on)
        samples = 2 * records if has_pairs and _parts_a_pair(config, corpus) else records
        config = with_room(config.replace(train={"records_per_step": records}), samples, parallel.dp)
    check_batch(config)
    if seq_len * config.train.global_batch_size > _MOST_IN_A_STEP:
        key = "records_per_step" if config.train.records_per_step else "global_batch_size"
        raise ConfigError(
            f"train.{key}={getattr(config.train, key)} x data.seq_len={seq_len} is more than the limit "
            f"of {_MOST_IN_A_STEP:,} tokens a step. The batch size counts samples."
        )
    return config


def _parts_a_pair(config: Config, corpus: Corpus | None) -> bool:
    """Whether the two answers of some pair lie in different samples."""
    if config.data.packing == "none" or corpus is None:
        return config.data.packing == "none"
    parts = (*corpus.sources, *corpus.held_out)
    return any((_lengths(part, corpus).sum(1) > config.data.seq_len).any() for part in parts)


def with_room(config: Config, samples: int, dp: int) -> Config:
    """With room for that many samples in whole micro-batches."""
    room = _rounded_up(samples, dp * (config.parallel.micro_batch_size or 1))
    return config.replace(train={"global_batch_size": room})


def _records_per_step(corpus: Corpus | None, with_lora: bool) -> int:
    """At a tuning rate, a model learns little from a small file unless that makes many steps."""
    records = sum(len(_lengths(part, corpus)) for part in corpus.sources) if corpus else math.inf
    steps = _LORA_STEPS_IN_AN_EPOCH if with_lora else _STEPS_IN_AN_EPOCH
    return next((size for size in _RECORDS_PER_STEP if records >= size * steps), _RECORDS_PER_STEP[-1])


def follows_the_data(config: Config) -> bool:
    """Whether the length of the run is left to the size of its data."""
    train = config.train
    return config.model.pretrained is not None and not (train.names("steps") or train.epochs or train.tokens)


def with_recipe(config: Config, data: Dataset | None, start: Checkpoint | None = None) -> Config:
    """`config` must have its batch settled. Only a plan can do without the `data`."""
    balance = own_balance(config.model, asked_only=not ENGINES[config.engine].adds_to_loss)
    config = _with_unnamed(
        config, "loss", balance=balance, z=own_z(config.model) if config.loss.objective == "cross_entropy" else 0.0
    )
    config = _with_routing_bias_rate(config)
    if config.model.pretrained is None:
        return with_steps(config, data, start)
    if data is not None and follows_the_data(config):
        whole_steps = {"steps": max(1, _EPOCHS * data.samples // config.train.global_batch_size)}
        config = config.replace(train={"epochs": float(_EPOCHS)} if config.train.records_per_step else whole_steps)
    warms_up_as_named = config.optim.names("warmup_steps") or config.optim.warmup_fraction is not None
    config = with_steps(config, data, start)
    steps = config.train.steps
    if not warms_up_as_named:
        warmup = min(max(round(_WARMUP_SHARE * steps), _LEAST_WARMUP), _MOST_WARMUP, steps)
        config = config.replace(optim={"warmup_steps": warmup})
    if config.checkpoint.keep_best:
        config = _with_unnamed(config, "train", eval_every=math.ceil(steps / _VALIDATIONS))
    return _with_unnamed(config, "optim", lr=_rate(config, data), weight_decay=0.0)


def _with_routing_bias_rate(config: Config) -> Config:
    model, rate, obstacle = config.model, config.optim.routing_bias_rate, None
    if model.lora.is_on:
        obstacle = "a LoRA adapter cannot carry the biases"
    elif config.loss.reference == "start":
        obstacle = "loss.reference=start shares the model's biases"
    if rate and obstacle:
        raise ConfigError(f"optim.routing_bias_rate={rate:g}, but {obstacle}. Set it to 0.")
    may_move = not obstacle and ENGINES[config.engine].allows("optim.routing_bias_rate", _ROUTING_BIAS_RATE)
    if may_move and model.pretrained is None and has_routing_bias(model):
        return _with_unnamed(config, "optim", routing_bias_rate=_ROUTING_BIAS_RATE)
    return config


def _rate(config: Config, data: Dataset | None) -> float:
    """A loss of the user's own gets DPO's on pairs, and any other objective that of the cross entropy."""
    has_pairs = data is not None and data.sides == 2
    in_full, with_lora = _RATES.get(config.loss.objective, _RATES["dpo" if has_pairs else "cross_entropy"])
    return with_lora if config.model.lora.is_on else in_full


def _with_unnamed(config: Config, section: str, **defaults: Any) -> Config:
    given = getattr(config, section)
    return config.replace(**{section: {key: value for key, value in defaults.items() if not given.names(key)}})


def _rounded_up(number: int, unit: int) -> int:
    return math.ceil(number / unit) * unit

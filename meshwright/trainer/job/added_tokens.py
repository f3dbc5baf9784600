"""Finds the tokens in the data that a pretrained model has a row for, but has never seen."""

import json

import numpy as np
from torch import Tensor

from meshwright.conf.layout import ModelConfig
from meshwright.models.family import initial_regions, structure
from meshwright.models.hub import find_file, read_config
from meshwright.models.loading import LoadedSource
from meshwright.models.lora import vocabulary_modules
from meshwright.models.new_tokens import blank_rows, like_spare_rows
from meshwright.trainer.data.corpus import Corpus
from meshwright.trainer.data.tokenizers import HubTokenizer

_KEY = "model.pretrained"


def unseen_tokens(config: ModelConfig, loaded: LoadedSource, corpus: Corpus) -> list[str]:
    """By the model's own tokenizer where the run has another, and else by the rows themselves."""
    tokenizer = corpus.tokenizer
    if not isinstance(tokenizer, HubTokenizer) or config.source is None:
        return []
    added = {index: token for index, token in tokenizer.added_tokens.items() if index < (config.vocab_size or 0)}
    own = HubTokenizer.load(_KEY, config.source) if find_file(_KEY, config.source, "tokenizer.json") else None
    suspects = {index for index, token in added.items() if own and own.token(index) != token}
    table, padding = _table(loaded)
    if added and table is not None:
        last = _after_the_ordinary_ones(added, tokenizer.vocab_size)
        untrained = blank_rows(table, added, tokenizer.vocab_size)
        untrained |= like_spare_rows(table, last, tokenizer.vocab_size, _known(config, own, added))
        if padding is not None and not table[padding].any():  # training leaves that row at zero
            untrained.discard(padding)
        suspects |= untrained
    return [added[index] for index in _in_the_data(suspects, corpus)]


def _table(loaded: LoadedSource) -> tuple[Tensor | None, int | None]:
    """As it is stored, with its padding row."""
    for path, module in vocabulary_modules(structure(loaded.drawn)).items():
        if hasattr(module, "padding_idx"):
            shape = tuple(module.get_parameter("weight").shape)
            (table,) = initial_regions(loaded, f"{path}.weight", shape, [tuple(slice(0, size) for size in shape)])
            return table, getattr(module, "padding_idx", None)
    return None, None


def _after_the_ordinary_ones(added: dict[int, str], token_count: int) -> list[int]:
    first = token_count
    while first - 1 in added:
        first -= 1
    return [index for index in range(first, token_count) if added[index].strip()]


def _known(config: ModelConfig, own: HubTokenizer | None, added: dict[int, str]) -> set[int]:
    """The tokens that the model's config, its chat template or its tokenizer's roles name."""
    known = {each for key, each in read_config(config.source).items() if key.endswith("_id") and isinstance(each, int)}
    if own is None:
        return known
    text = json.dumps([own.chat_templates, own.special_tokens], ensure_ascii=False)
    # A template may put a role's mark together from pieces, so marks before the last one that it spells count too.
    last = max([*known, *(index for index, token in added.items() if token in text)], default=-1)
    return {index for index in added if index <= last}


def _in_the_data(ids: set[int], corpus: Corpus) -> list[int]:
    found: set[int] = set()
    files = [file for part in corpus.sources for file in part.stream.files] if ids else []
    for file in files:
        for block in file.blocks():
            found.update(np.unique(block[np.isin(block, list(ids))]).tolist())
    return sorted(found)

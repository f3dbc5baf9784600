"""Turns text into token ids."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import tokenizers

from meshwright.conf.errors import ConfigError
from meshwright.models.hub import require_file, tokenizer_files

_GPT2_END_OF_TEXT = "<|endoftext|>"
_SETTINGS = "tokenizer_config.json"


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids."""

    @property
    def end_of_text(self) -> str | None:
        """The token that ends a document, if there is one."""

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    def portable(self) -> "HubTokenizer":
        """The same ids, in the form that checkpoints and exports hold."""


@dataclass(frozen=True)
class ByteTokenizer:
    vocab_size = 256
    fingerprint = "bytes"
    end_of_text = None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def portable(self) -> "HubTokenizer":
        # The library spells a byte as its Latin-1 character where that is visible, and as the next spare one if not.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        spare = iter(sorted(char for char in alphabet if ord(char) > 255))
        library = _one_token_each([chr(byte) if chr(byte) in alphabet else next(spare) for byte in range(256)])
        library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.decoder = tokenizers.decoders.ByteLevel()
        return HubTokenizer(library.to_str())


@dataclass(frozen=True)
class CharTokenizer:
    alphabet: str  # sorted
    end_of_text = None

    @property
    def vocab_size(self) -> int:
        return len(self.alphabet)

    @property
    def fingerprint(self) -> str:
        return f"chars:{self.alphabet}"

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        alphabet = _code_points(self.alphabet)
        return [np.searchsorted(alphabet, _code_points(text)) for text in texts]

    def portable(self) -> "HubTokenizer":
        library = _one_token_each(self.alphabet)
        library.decoder = tokenizers.decoders.Fuse()
        return HubTokenizer(library.to_str())


@dataclass(frozen=True)
class HubTokenizer:
    definition: str  # the text of a tokenizer.json
    end_of_text: str | None = None
    files: Mapping[str, bytes] = field(default_factory=dict, compare=False)  # the rest of it, such as its chat template

    @classmethod
    def load(cls, key: str, source: str) -> "HubTokenizer":
        advice = "Set data.tokenizer to bytes, chars, or a Hugging Face name or folder that has one."
        path = require_file(key, source, "tokenizer.json", advice)
        try:
            library = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ConfigError(f"{key}={source}: {path} is not a tokenizer ({error}).") from error
        files = tokenizer_files(key, source)
        try:
            end = cls("", None, files).special_tokens.get("eos_token", _GPT2_END_OF_TEXT)
        except (ValueError, TypeError) as error:
            raise ConfigError(
                f"{key}={source}: a settings file of its tokenizer is not valid JSON ({error})."
            ) from error
        added = {token.content for token in library.get_added_tokens_decoder().values()}
        return cls(library.to_str(), end if end in added else None, files)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return {**json.loads(self.files.get(_SETTINGS, "{}"))}

    @property
    def special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`."""
        named = {**json.loads(self.files.get("special_tokens_map.json", "{}"))}
        named |= {name: each for name, each in self.settings.items() if each is not None}
        spelled = {name: each.get("content") if isinstance(each, dict) else each for name, each in named.items()}
        return {name: each for name, each in spelled.items() if name.endswith("_token") and isinstance(each, str)}

    @cached_property
    def prefix(self) -> list[int]:
        """What the tokenizer puts before a text: its BOS, or nothing."""
        encoding = self._library.encode(self.end_of_text or self.token(self.vocab_size - 1) or "a")
        return encoding.ids[: [*encoding.sequence_ids, 0].index(0)]

    def token(self, index: int) -> str | None:
        return self._library.id_to_token(index)

    def index(self, token: str | None) -> int | None:
        return None if token is None else self._library.token_to_id(token)

    @cached_property
    def _library(self) -> tokenizers.Tokenizer:
        library = tokenizers.Tokenizer.from_str(self.definition)
        library.no_truncation()
        library.no_padding()
        return library

    @property
    def vocab_size(self) -> int:
        return max(self._library.get_vocab().values()) + 1

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.definition, self.end_of_text]).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        encodings = self._library.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return self._library.decode(list(ids), skip_special_tokens=False)

    def portable(self) -> "HubTokenizer":
        return self


def _one_token_each(symbols: Sequence[str]) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")

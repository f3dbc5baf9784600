"""Turns the user's files, or the built-in corpus, into streams of token ids."""

from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import DataConfig
from meshwright.models.hub import find_file
from meshwright.trainer.data.cache import TextSource
from meshwright.trainer.data.files import find_files, kind_of
from meshwright.trainer.data.records import fields_of
from meshwright.trainer.data.tokenizers import ByteTokenizer, CharTokenizer, HubTokenizer, Tokenizer
from meshwright.trainer.data.tokens import TokenStream, open_bin


@dataclass(frozen=True)
class Corpus:
    training: TokenStream
    validation: TokenStream | None  # from `data.val_path`
    tokenizer: Tokenizer | None  # `.bin` files need none


def load_corpus(
    data: DataConfig, pretrained: str | None, console: Console | None = None, tokenizer: Tokenizer | None = None
) -> Corpus:
    """A given `tokenizer` stands in for the one that the config names."""
    fields = fields_of(data)
    try:
        splits = [[] if data.path is None else find_files("data.path", data.path)]
        if data.val_path is not None:
            splits.append(find_files("data.val_path", data.val_path))
            splits[0] = _without(*splits) or splits[0]
        sources = [
            [open_bin(path) for path in files]
            if files and kind_of(files[0]) == "bin"
            else TextSource(setting, files, fields, console or Console(quiet=True))
            for setting, files in zip(
                (f"data.path={data.path}", f"data.val_path={data.val_path}"), splits, strict=False
            )
        ]
        texts = [source for source in sources if isinstance(source, TextSource)]
        if len(fields) > 1 and (data.path is None or len(texts) < len(sources)):
            raise ConfigError("data.prompt_field is set, but the data has no fields. Name JSONL or Parquet files.")
        tokenizer = tokenizer or _named_tokenizer(data.tokenizer, pretrained, needed=bool(texts))
        if texts and tokenizer is None:
            if len(texts) < len(sources):
                raise ConfigError(
                    "One of data.path and data.val_path is token ids and the other is text. "
                    "Set data.tokenizer to the tokenizer that made the ids."
                )
            tokenizer = _own_tokenizer(data.tokenizer, texts)
        streams = []
        for source in sources:
            if isinstance(source, TextSource):
                assert tokenizer is not None
                streams.append(source.tokens(tokenizer))
            else:
                streams.append(TokenStream.scan(source))
    except OSError as error:
        raise ConfigError(f"data.path={data.path or '(built in)'} cannot be prepared: {error}.") from error
    return Corpus(streams[0], streams[1] if len(streams) > 1 else None, tokenizer)


def _without(files: list[Path], held_out: list[Path]) -> list[Path]:
    resolved = {path.resolve() for path in held_out}
    return [path for path in files if path.resolve() not in resolved]


def _named_tokenizer(name: str | None, pretrained: str | None, needed: bool) -> Tokenizer | None:
    if name in ("bytes", "chars"):
        return ByteTokenizer() if name == "bytes" else None
    if name is not None:
        return HubTokenizer.load("data.tokenizer", name)
    if pretrained is not None and (needed or find_file("model.pretrained", pretrained, "tokenizer.json")):
        return HubTokenizer.load("model.pretrained", pretrained)
    return None


def _own_tokenizer(name: str | None, texts: list[TextSource]) -> Tokenizer:
    if name is None:
        return ByteTokenizer()
    return CharTokenizer("".join(sorted({char for text in texts for char in text.alphabet()})))

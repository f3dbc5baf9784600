"""Turns the user's files, or the built-in corpus, into streams of token ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from meshwright.conf.errors import ConfigError
from meshwright.conf.schema import DataConfig, listed
from meshwright.models.hub import find_file
from meshwright.trainer.data.cache import TextSource
from meshwright.trainer.data.reading import Reading
from meshwright.trainer.data.records import Form
from meshwright.trainer.data.sources import SourceFinder
from meshwright.trainer.data.tokenizers import ByteTokenizer, CharTokenizer, HubTokenizer, Tokenizer
from meshwright.trainer.data.tokens import TokenStream


class Part(NamedTuple):
    label: str  # the setting that names it
    name: str  # in metrics
    stream: TokenStream
    form: Form | None  # None for files of ids


@dataclass(frozen=True)
class Corpus:
    sources: tuple[Part, ...]  # one, or those of `data.mix`
    held_out: tuple[Part, ...]  # from `data.val_path`
    tokenizer: Tokenizer | None  # ids need none
    reading: Reading
    notices: tuple[str, ...]

    @property
    def training(self) -> TokenStream:
        return self.sources[0].stream


def load_corpus(
    data: DataConfig,
    pretrained: str | None,
    console: Console | None = None,
    tokenizer: Tokenizer | None = None,
    reading: Reading | None = None,
) -> Corpus:
    """A resumed run gives its own `tokenizer` and `reading`."""
    reading = reading or Reading.fresh(listed(data.val_path))
    finder = SourceFinder(data, reading, console or Console(quiet=True))
    try:
        training = finder.training()
        found = [*training, *(finder.open("data.val_path", path) for path in listed(data.val_path))]
        texts = [each.source for each in found if isinstance(each.source, TextSource)]
        tokenizer = _tokenizer(data, pretrained, tokenizer, texts, has_ids=len(texts) < len(found))
        parts = [
            Part(label, name, source.tokens(tokenizer), source.form)
            if isinstance(source, TextSource)
            else Part(label, name, TokenStream.scan(source), None)
            for label, name, source in found
        ]
    except OSError as error:
        raise ConfigError(f"{data.label} cannot be prepared: {error}.") from error
    sources, held_out = _named_apart(parts[: len(training)]), _named_apart(parts[len(training) :])
    return Corpus(sources, held_out, tokenizer, reading, tuple(finder.notices))


def _named_apart(parts: Sequence[Part]) -> tuple[Part, ...]:
    names = [part.name for part in parts]
    return tuple(x._replace(name=f"{x.name}-{n}") if names.count(x.name) > 1 else x for n, x in enumerate(parts, 1))


def _tokenizer(
    data: DataConfig, pretrained: str | None, saved: Tokenizer | None, sources: Sequence[TextSource], has_ids: bool
) -> Tokenizer | None:
    texts = [source for source in sources if source.form != "ids"]
    tokenizer = saved or _named_tokenizer(data.tokenizer, pretrained, needed=bool(texts))
    if texts and tokenizer is None and (has_ids or len(texts) < len(sources)):
        raise ConfigError(
            "Some of the data is token ids and some is text. Set data.tokenizer to the tokenizer that made the ids."
        )
    if texts and data.tokenizer == "chars":
        alphabet = {char for text in texts for char in text.alphabet()}
        if isinstance(saved, CharTokenizer) and (new := alphabet - set(saved.alphabet)):
            raise ConfigError(f"The data has {min(new)!r}, which the checkpoint's data.tokenizer=chars does not know.")
        tokenizer = saved or CharTokenizer("".join(sorted(alphabet)))
    tokenizer = tokenizer or (ByteTokenizer() if texts else None)
    if data.chat_template is None:
        return tokenizer
    if tokenizer is None or not any(source.form == "chats" for source in sources):
        raise ConfigError("data.chat_template is set, but the data holds no chats. Leave it unset.")
    return saved or tokenizer.portable().with_chat_template(_template_text(data.chat_template))


def _template_text(given: str) -> str:
    """A template itself, a file that holds one, or a tokenizer to borrow it from."""
    if "{{" in given or "{%" in given:
        return given
    if (path := Path(given).expanduser()).is_file():
        try:
            return path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ConfigError(f"data.chat_template={given} is not UTF-8 text. Save it as UTF-8.") from error
    if template := HubTokenizer.load("data.chat_template", given).chat_templates.get("default"):
        return template
    raise ConfigError(f"data.chat_template={given} is a tokenizer without a chat template. Name another.")


def _named_tokenizer(name: str | None, pretrained: str | None, needed: bool) -> Tokenizer | None:
    if name in ("bytes", "chars"):
        return ByteTokenizer() if name == "bytes" else None
    if name is not None:
        return HubTokenizer.load("data.tokenizer", name)
    if pretrained is not None and (needed or find_file("model.pretrained", pretrained, "tokenizer.json")):
        return HubTokenizer.load("model.pretrained", pretrained)
    return None

"""A chat tokenizer of one token a character, small chat models, and chats for them."""

import json
import random
import string
from pathlib import Path

import tokenizers
import transformers
from small_models import save_small_model

SPECIAL = ["<unk>", "<s>", "</s>", "<end>", "<call>", "<system>", "<user>", "<assistant>", "<tool>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_tokenizer(folder="model", metaspace=False, template=TEMPLATE):
    """It adds BOS."""
    symbols = [*SPECIAL, *string.printable, "\u2581"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(symbols)}, [], unk_token="<unk>"))
    core.add_special_tokens(SPECIAL)
    core.decoder = tokenizers.decoders.Fuse()
    if metaspace:
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    return theirs


def save_chat_model(family="llama", **changes):
    return save_small_model(family, "model", **changes), save_tokenizer()


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_records(records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return f"data.path={name}"


def write_chats(count=14):
    """Of 10 to 24 tokens."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdef", k=draw.randint(1, 8))) for _ in range(2 * count)]
    return write_records({"messages": turns(*words[index::count])} for index in range(count))

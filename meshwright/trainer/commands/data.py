"""`meshwright data`."""

import itertools
import re

import numpy as np
from rich.console import Console
from rich.text import Text

from meshwright.conf.schema import Config
from meshwright.strategies.kernels.loss import IGNORED
from meshwright.trainer.data.batch import Batch
from meshwright.trainer.data.corpus import load_corpus
from meshwright.trainer.data.dataset import Dataset
from meshwright.trainer.data.findings import data_notices
from meshwright.trainer.data.packing import Documents
from meshwright.trainer.data.tokenizers import HubTokenizer
from meshwright.trainer.job.budget import with_steps
from meshwright.trainer.job.model import described, open_model
from meshwright.trainer.report.console import count, table

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey
_MOST_DOCUMENTS = 4  # shown of a sample


def show_data(config: Config, samples: int, console: Console) -> None:
    """It reads no weights."""
    config = config.replace(model=described(config.model, None, console.print))
    corpus = load_corpus(config.data, config.model.source, console)
    config = open_model(config, corpus).config
    data = Dataset.split(corpus, config.data, config.train)
    train = with_steps(config, data).train
    tokenizer = corpus.tokenizer.portable() if corpus.tokenizer else None
    console.print(Text.assemble("The loss counts only what is ", ("\u27e6marked\u27e7", "green"), "."))
    batches = map(data.training_batch, itertools.count(1))
    rows = ((batch, row) for batch in batches for row in range(train.global_batch_size))
    for number, (batch, row) in enumerate(itertools.islice(rows, min(samples, data.samples)), 1):
        _print_sample(console, number, batch, row, tokenizer)
    totals = table("", "", "records", "samples", "tokens", "counted", "filled", numeric=5)
    held_out = [(f"validation: {name}", each) for name, each in data.validation_sets.items() if each.samples]
    for label, each in (*(source[:2] for source in data.sources), *held_out):
        counted, records = int(each.counted().sum()), f"{each.counts.records:,}" if isinstance(each, Documents) else "-"
        figures = f"{each.samples:,}", f"{each.tokens:,}", f"{counted:,} ({counted / each.tokens:.0%})"
        totals.add_row(label, records, *figures, f"{each.tokens / (each.samples * each.seq_len):.1%}")
    console.print(totals)
    console.print(
        f"With data.packing={config.data.packing}, {count(train.steps, 'step')} of {train.global_batch_size:,} x "
        f"{config.data.seq_len:,} tokens take {train.steps * train.global_batch_size / data.samples:,.2f} epochs.",
        soft_wrap=True,
    )
    for notice in (*corpus.notices, *data_notices(data, range(1, train.steps + 1))):
        console.print(notice, style="yellow", soft_wrap=True)


def _print_sample(console: Console, number: int, batch: Batch, row: int, tokenizer: HubTokenizer | None) -> None:
    tokens, targets = batch.tokens[row].numpy(), batch.targets[row].numpy()
    documents = batch["documents"][row].numpy() if "documents" in batch else np.ones_like(tokens)
    for document in range(1, min(documents.max(), _MOST_DOCUMENTS) + 1):
        own, text = documents == document, Text()
        console.print(
            f"\nSample {number}" + f", document {document} of {documents.max()}" * ("documents" in batch), style="bold"
        )
        last = targets[own][-1:]
        ids = [*tokens[own].tolist(), *last[last != IGNORED].tolist()]
        marks = zip(ids, [False, *(targets[own] != IGNORED)], strict=False)
        for is_counted, run in itertools.groupby(marks, lambda pair: pair[1]):
            some = [token for token, _ in run]
            said = tokenizer.decode(some) if tokenizer else "".join(f" {token}" for token in some)
            said = _CONTROL.sub(lambda char: repr(char[0])[1:-1], said)
            text.append(f"\u27e6{said}\u27e7" if is_counted else said, "green" if is_counted else "dim")
        console.print(text, soft_wrap=True)

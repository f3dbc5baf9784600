"""A checkpoint's model, whole and in one process."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.models.families import family_of
from meshwright.trainer.checkpoints.boxes import Box
from meshwright.trainer.checkpoints.manifest import WEIGHTS, Checkpoint, DamagedError
from meshwright.trainer.checkpoints.shards import ShardReader
from meshwright.trainer.checkpoints.store import Notify, find_checkpoint
from meshwright.trainer.data.tokenizers import ByteTokenizer, HubTokenizer


@dataclass(frozen=True)
class SavedModel:
    checkpoint: Checkpoint
    tokenizer: HubTokenizer | None

    @classmethod
    def find(cls, path: str | Path, tokenizer_name: str | None, notify: Notify) -> "SavedModel":
        """`path` is a checkpoint or a run folder. A named tokenizer replaces the checkpoint's."""
        checkpoint = find_checkpoint(str(path), path, notify)
        if tokenizer_name is None:
            return cls(checkpoint, checkpoint.tokenizer())
        named = ByteTokenizer() if tokenizer_name == "bytes" else HubTokenizer.load("--tokenizer", tokenizer_name)
        if named.vocab_size > (rows := checkpoint.manifest.model.vocab_size or 0):
            raise ConfigError(
                f"--tokenizer={tokenizer_name} has {named.vocab_size} tokens, but the model's vocabulary has {rows}. "
                f"Name the tokenizer that made its data, or train with data.tokenizer={tokenizer_name}."
            )
        return cls(checkpoint, named.portable())

    @property
    def end_of_text_id(self) -> int | None:
        if self.tokenizer is None or self.tokenizer.end_of_text is None:
            return None
        return int(self.tokenizer.encode([self.tokenizer.end_of_text])[0][0])

    def weights(self) -> dict[str, Tensor]:
        """Needs none of an own model's code."""
        reader = ShardReader(self.checkpoint)
        shapes = reader.shapes(WEIGHTS)
        if (skeleton := self._skeleton()) is not None:
            shapes = {name: each.shape for name, each in skeleton.named_parameters()}
        weights = {name: torch.empty(shape) for name, shape in shapes.items()}
        reader.fill([Box.whole(WEIGHTS + name, weight) for name, weight in weights.items()])
        return weights

    def module(self) -> torch.nn.Module:
        if (skeleton := self._skeleton()) is None:
            raise ConfigError(
                f"The checkpoint {self.checkpoint.path} holds a {self.checkpoint.manifest.model.target}, and code that "
                "a checkpoint names is never run. Export it, and load its model.safetensors into your model."
            )
        filled: dict[int, Any] = {
            id(skeleton.get_parameter(name)): torch.nn.Parameter(x) for name, x in self.weights().items()
        }
        return copy.deepcopy(skeleton, filled).eval()

    def _skeleton(self) -> torch.nn.Module | None:
        config = self.checkpoint.manifest.model
        family = family_of(config, trusted=False)
        try:
            return family.rebuild(config)
        except Exception as error:  # each model checks its config in its own way
            raise DamagedError(self.checkpoint.path, f"its settings do not describe a {config.target}") from error

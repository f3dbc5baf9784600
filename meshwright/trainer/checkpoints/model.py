"""A checkpoint's model, in one process."""

import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.conf.layout import ModelConfig
from meshwright.models.families import family_of
from meshwright.models.origin import Origin, persistent_buffers, with_buffers
from meshwright.trainer.checkpoints.attachments import saved_origin, saved_tokenizer
from meshwright.trainer.checkpoints.boxes import Box
from meshwright.trainer.checkpoints.manifest import WEIGHTS, Checkpoint, DamagedError
from meshwright.trainer.checkpoints.shards import ShardReader
from meshwright.trainer.checkpoints.store import Notify, find_checkpoint
from meshwright.trainer.data.tokenizers import ByteTokenizer, HubTokenizer


@dataclass(frozen=True)
class SavedModel:
    """All but `module` needs none of an own model's code."""

    checkpoint: Checkpoint
    tokenizer: HubTokenizer | None
    tokenizer_name: str | None  # None for the pretrained model's own

    @classmethod
    def find(cls, path: str | Path, tokenizer_name: str | None, notify: Notify) -> "SavedModel":
        """`path` is a checkpoint or a run folder. A named tokenizer replaces the checkpoint's."""
        checkpoint = find_checkpoint(str(path), path, notify)
        if tokenizer_name is None:
            return cls(checkpoint, saved_tokenizer(checkpoint), checkpoint.manifest.settings["data.tokenizer"])
        named = ByteTokenizer() if tokenizer_name == "bytes" else HubTokenizer.load("--tokenizer", tokenizer_name)
        if named.vocab_size > (rows := checkpoint.manifest.model.vocab_size or 0):
            raise ConfigError(
                f"--tokenizer={tokenizer_name} has {named.vocab_size} tokens, but the model's vocabulary has {rows}. "
                f"Name the tokenizer that made its data, or train with data.tokenizer={tokenizer_name}."
            )
        return cls(checkpoint, named.portable(), tokenizer_name)

    @property
    def config(self) -> ModelConfig:
        return self.checkpoint.manifest.model

    @cached_property
    def origin(self) -> Origin:
        return saved_origin(self.checkpoint)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the parameters."""
        if self._skeleton is None:
            return {name: tuple(shape) for name, shape in self._reader.shapes(WEIGHTS).items()}
        return {name: tuple(each.shape) for name, each in self._skeleton.named_parameters()}

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        return dict(self.origin.buffers) if self._skeleton is None else persistent_buffers(self._skeleton)

    def tensor(self, name: str) -> Tensor:
        """A parameter or a persistent buffer."""
        if name in self.buffers:
            return self.buffers[name]
        if name not in self.shapes:
            raise DamagedError(self.checkpoint.path, f"it has no {name}")
        weight = torch.empty(self.shapes[name])
        self._reader.fill([Box.whole(WEIGHTS + name, weight)])
        return weight

    def weights(self) -> dict[str, Tensor]:
        return {name: self.tensor(name) for name in self.shapes}

    def module(self) -> torch.nn.Module:
        if (skeleton := self._skeleton) is None:
            raise ConfigError(
                f"The checkpoint {self.checkpoint.path} holds a {self.config.target}, and code that "
                "a checkpoint names is never run. Export it, and load its model.safetensors into your model."
            )
        filled: dict[int, Any] = {
            id(skeleton.get_parameter(name)): torch.nn.Parameter(x) for name, x in self.weights().items()
        }
        return copy.deepcopy(skeleton, filled).eval()

    @cached_property
    def _reader(self) -> ShardReader:
        return ShardReader(self.checkpoint)

    @cached_property
    def _skeleton(self) -> torch.nn.Module | None:
        family = family_of(self.config, trusted=False)
        try:
            skeleton = family.rebuild(self.config)
        except Exception as error:  # each model checks its config in its own way
            raise DamagedError(self.checkpoint.path, f"its settings do not describe a {self.config.target}") from error
        return None if skeleton is None else with_buffers(skeleton, self.origin.buffers)

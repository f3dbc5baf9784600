"""Samples from a run's present weights, in a copy of the model that the launcher holds."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from meshwright.conf.errors import ConfigError
from meshwright.conf.faults import quiet_libraries
from meshwright.conf.schema import LoopSampling
from meshwright.models.family import filled, seed_of, structure
from meshwright.models.sampling import Choosing, Request, continuations, generates
from meshwright.trainer.data.tokenizers import listed_ids
from meshwright.trainer.job.job import Job
from meshwright.trainer.run.sequences import Sample

_GPU_ROOM = 1.5  # times the weights, for the key-value cache and the logits


class Sampler:
    """`load` it with each of `Assignment.held_by_ranks` first, and later with those that train."""

    def __init__(self, job: Job) -> None:
        assert job.data_identity is not None
        self._job, self._tokenizer = job, job.tokenizer.portable() if job.tokenizer else None
        self._low = job.plan.low_precision if job.plan.device == "cuda" else None
        awaited = set(job.assignment().held_by_ranks)

        def first_value(name: str, shape: tuple[int, ...]) -> Tensor:
            value = torch.empty(shape) if name in awaited else job.model.initial_weight(name, shape)
            return value.to(self._low or torch.float32)

        with torch.inference_mode(False):
            self._module = filled(structure(job.model), first_value).eval().requires_grad_(False)
        self._stops = self._stop_tokens()

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, value in weights:
            find = self._module.get_buffer if name in self._job.plan.variables else self._module.get_parameter
            find(name).copy_(value)

    def slides(self) -> bool:
        """Whether the model can go on past its context, reading only the end of the text."""
        return not generates(self._module)

    def sample(self, prompts: Sequence[list[int]], options: LoopSampling, seed: int, longest: int) -> list[Sample]:
        """No prompt with its sample has more than `longest` tokens."""
        config, requests = self._job.config, []
        for index, prompt in enumerate(prompts):
            if len(prompt) >= longest:
                raise ConfigError(
                    f"prompts[{index}] has {len(prompt):,} tokens, so data.seq_len={config.data.seq_len} leaves no "
                    "room for its sample. Shorten it, or start the run with a larger data.seq_len."
                )
            requests.append(Request(prompt, min(options.tokens, longest - len(prompt)), seed_of(seed, str(index))))
        rows = config.model.vocab_size or 0
        known = min(rows, self._tokenizer.vocab_size) if self._tokenizer else rows
        choosing = Choosing(options.temperature, options.top_k, options.top_p, known, self._stops)
        may_pad = config.data.packing == "documents"  # a model that keeps documents apart takes masks and positions
        with self._on_a_device(), quiet_libraries(), torch.inference_mode():
            found = continuations(self._module, requests, choosing, options.batch_size, may_pad, context_of(self._job))
        return [self._described(prompt, ids) for prompt, ids in zip(prompts, found, strict=True)]

    def _described(self, prompt: list[int], ids: list[int]) -> Sample:
        finished = ids[-1] in self._stops
        if self._tokenizer is None:
            return Sample(None, ids, prompt, finished)
        said, decode = ids[:-1] if finished else ids, self._tokenizer.decode
        before, both = decode(prompt), decode(prompt + said)  # what comes before a token decides its spaces
        is_text = prompt[-1] not in self._tokenizer.added_tokens and both.startswith(before)
        return Sample(both.removeprefix(before) if is_text else decode(said), ids, prompt, finished)

    def _stop_tokens(self) -> frozenset[int]:
        """Those that an export of the run stops at."""
        job, tokenizer = self._job, self._tokenizer
        assert job.data_identity is not None
        stops = list(job.data_identity.reading.answer_ends)
        for name in ("generation_config.json", "config.json"):
            if name in job.origin.files:
                settings = json.loads(job.origin.files[name])
                stops += listed_ids(((settings.get("text_config") or {}) | settings).get("eos_token_id"))
                break
        return frozenset(stops + listed_ids(tokenizer and tokenizer.index(tokenizer.end_of_text)))

    @contextlib.contextmanager
    def _on_a_device(self) -> Iterator[None]:
        """A GPU, if it has room beside its rank. The copy leaves it again, as the next step may need all of it."""
        device = torch.device("cpu")
        if self._job.plan.device == "cuda":
            gpu = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
            if torch.cuda.mem_get_info(gpu)[0] > _GPU_ROOM * sum(x.nbytes for x in self._module.parameters()):
                device = gpu
        try:
            with torch.inference_mode(False):
                self._module.to(device)
            with torch.autocast(device.type, self._low, enabled=self._low is not None):
                yield
        finally:
            if device.type == "cuda":
                with torch.inference_mode(False):
                    self._module.cpu()
                torch.cuda.empty_cache()


def context_of(job: Job) -> int:
    """Positions past the training length are untrained, unless the model came with them."""
    model = job.config.model
    return max(model.n_positions if model.pretrained else 0, job.config.data.seq_len or 1)

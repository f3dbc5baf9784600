"""The reference: the plain module under eager autograd and a `torch.optim` optimizer, in one process.

It shares the initial weights, the batches, the rate schedule and the dropout mask function with a plan. It uses no
part of the compiler and no fused op, which is what makes a match a proof.
"""

import contextlib
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from meshwright.models.family import ModelSource, filled, structure
from meshwright.strategies.kernels.dropout import step_key
from meshwright.strategies.kernels.loss import IGNORED
from meshwright.trainer.comparison.balance import Routing, moved_bias
from meshwright.trainer.comparison.groups import Treatment, treatments
from meshwright.trainer.comparison.objectives import divergences, summed_records
from meshwright.trainer.comparison.seeded_dropout import DocumentPosition, NoDropout, SeededDropout
from meshwright.trainer.data.batch import Batch
from meshwright.trainer.job.job import Job
from meshwright.trainer.optim.learning_rate import learning_rate
from meshwright.trainer.optim.registry import optimizer_for
from meshwright.trainer.runtime.events import Row

_FP16_SCALE = 256.0  # keeps small gradients from underflowing, with room above


class Reference:
    """With a 16-bit `autocast`, it measures rounding."""

    def __init__(self, job: Job, autocast: torch.dtype | None = None) -> None:
        self.job, self.device = job, torch.device(job.plan.device)
        self.autocast, self.loss_scale = autocast, _FP16_SCALE if autocast == torch.float16 else 1.0
        self.model, self._loss = self._eager(job.model), job.config.loss
        self._frozen = None  # a teacher or a reference, which never changes
        if job.frozen is not None or self._loss.reference == "start":
            self._frozen = self._eager(job.frozen.model if job.frozen else job.model).eval()
        self._trainable = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.loads: dict[str, Tensor] = {}  # of the last backward, by the routing bias that each one moves

    def _eager(self, source: ModelSource) -> nn.Module:
        model = filled(structure(source), lambda name, shape: source.initial_weight(name, shape).clone())
        for module in (module for module in model.modules() if hasattr(module, "set_experts_implementation")):
            cast(Any, module).set_experts_implementation("eager")
        return model.to(self.device)

    @functools.cached_property
    def treatments(self) -> dict[str, Treatment]:
        @torch.no_grad()
        def run() -> None:
            self.model.train()
            with SeededDropout(torch.tensor(0, device=self.device)):
                self._logits(next(_apart(self.job.data.training_batch(1)))[1])

        return treatments(self.model, optimizer_for(self.job.config.optim), run)

    @functools.cached_property
    def _optimizers(self) -> list[tuple[torch.optim.Optimizer, float]]:
        optimizer, alike = optimizer_for(self.job.config.optim), defaultdict[Treatment, list[Tensor]](list)
        for name, weight in self._trainable.items():
            alike[self.treatments[name]].append(weight)
        return [(each.eager(optimizer, weights), each.rate_scale) for each, weights in alike.items()]

    def step(self, step: int, skip_update: bool = False) -> Row:
        row = self.backward(step)
        if not skip_update:
            self.update(row)
        if self.job.config.train.evaluates(step) and (val_loss := self.evaluate()) is not None:
            row["val_loss"] = val_loss
        return row

    def step_with_tensors(self, step: int) -> dict[str, Tensor]:
        """Runs a step but for its update, and returns all that `fetch` could name."""
        tensors: dict[str, Tensor] = dict(self.model.named_parameters())

        def keep(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            if name and isinstance(output, Tensor) and output.requires_grad:
                output.retain_grad()
                tensors[name] = output

        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hooks.enter_context(module.register_forward_hook(functools.partial(keep, name)))
            self.backward(step)
        activations = tensors.keys() - dict(self.model.named_parameters()).keys()
        tensors |= {f"grad:{name}": tensor.grad for name, tensor in tensors.items() if tensor.grad is not None}
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        for name in activations if self.loss_scale != 1 else ():
            if f"grad:{name}" in copies:
                copies[f"grad:{name}"] = copies[f"grad:{name}"].float() / self.loss_scale
        return copies

    def backward(self, step: int) -> Row:
        config, batch = self.job.config, self.job.data.training_batch(step)
        self.model.train(self._loss.dropout is not False)
        self.model.zero_grad()
        self.loads = {}
        key = torch.tensor(step_key(config.train.seed, step), device=self.device)
        dropout = functools.partial(SeededDropout, key) if self.model.training else self._without_dropout
        terms = self._sums(batch.padded(config.train.global_batch_size), dropout, with_extras=True)
        weight = terms.pop("weight") or 1
        terms.update({name: terms[name] / weight for name in ("loss", "z_loss") if name in terms})
        objective = (
            terms["loss"] + config.loss.balance * terms.get("balance", 0) + config.loss.z * terms.get("z_loss", 0)
        )
        (objective * self.loss_scale).backward()
        for weight in self._trainable.values():  # one that the model never uses still decays
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        gradients = [weight.grad.div_(self.loss_scale) for weight in self.model.parameters() if weight.grad is not None]
        norm = math.hypot(*(torch.linalg.vector_norm(gradient, dtype=torch.float64).item() for gradient in gradients))
        return {
            "step": step,
            "loss": terms.pop("loss").item(),
            "grad_norm": norm,
            "lr": learning_rate(config.optim, step, config.train.steps),
            **{name: term.item() for name, term in terms.items()},
        }

    def update(self, row: Row) -> None:
        if clip := self.job.config.optim.grad_clip:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), clip, torch.tensor(row["grad_norm"]))
        for optimizer, scale in self._optimizers:
            optimizer.param_groups[0]["lr"] = row["lr"] * scale
            optimizer.step()
        for name, load in self.loads.items():
            bias = self.model.get_buffer(name)
            bias.copy_(moved_bias(bias, load, self.job.config.optim.routing_bias_rate))

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.model.named_parameters():
            weight.copy_(weights[name])
        for name, buffer in self.model.named_buffers():
            if name in weights:
                buffer.copy_(weights[name])

    def gradients(self) -> dict[str, Tensor]:
        return {name: weight.grad.cpu() for name, weight in self.model.named_parameters() if weight.grad is not None}

    def weights(self) -> dict[str, Tensor]:
        return {name: weight.detach().cpu() for name, weight in self.model.named_parameters()}

    @torch.no_grad()
    def evaluate(self) -> float | None:
        self.model.eval()
        batches = self.job.data.validation_batches(self.job.config.train.global_batch_size)
        sums = [self._sums(batch, self._without_dropout) for batch in batches]
        weight = sum(each["weight"] for each in sums)
        return sum(float(each["loss"]) for each in sums) / weight if weight else None

    def _without_dropout(self, _: DocumentPosition | None = None) -> contextlib.AbstractContextManager[Any]:
        return NoDropout() if self.job.config.train.eval_without_dropout else contextlib.nullcontext()

    def _sums(self, batch: Batch, dropout: Callable[..., Any], with_extras: bool = False) -> dict[str, Any]:
        """The batch's weighted losses and their "weight", in one autograd graph. The balance is a mean already."""
        loss, sums, tokens = self._loss, defaultdict[str, Any](float), batch.counts()["tokens"]
        own, frozen = (torch.zeros(batch.targets.shape, dtype=torch.float64) for _ in range(2))
        for place, part in _apart(batch):
            routing, is_balanced = Routing(), with_extras and loss.balance
            is_counted = with_extras and self.job.config.optim.routing_bias_rate
            watching = routing.watching(self.model) if is_balanced or is_counted else contextlib.nullcontext()
            with dropout(place), watching:
                logits = self._logits(part)
            theirs = self._frozen_logits(part)
            if is_balanced:
                balance = routing.balance(len(part.tokens), own_scores=loss.balance_scores == "own")
                sums["balance"] += balance * (part.tokens.numel() / tokens)
            if is_counted:
                self.loads |= {name: self.loads.get(name, 0) + x for name, x in routing.loads(self.model).items()}
            if loss.is_of_records:
                where = (place.sample, slice(place.start, place.start + place.length)) if place else slice(None)
                own[where] = -self._losses(logits, part).view_as(own[where]).cpu()
                frozen[where] = 0 if theirs is None else -self._losses(theirs, part).view_as(own[where]).cpu()
                continue
            weights = ((part.targets != IGNORED) * part.get("weights", 1.0)).flatten().to(self.device).double()
            losses = self._losses(logits, part) if theirs is None else divergences(logits, theirs, loss)
            sums["loss"] += losses @ weights
            sums["weight"] += float(weights.sum())
            if with_extras and loss.z:
                sums["z_loss"] += logits.double().logsumexp(-1).square() @ weights
        if loss.is_of_records:
            sums.update(summed_records(batch, own, frozen if loss.reference else None, loss))
        return sums

    @torch.no_grad()
    def _frozen_logits(self, batch: Batch) -> Tensor | None:
        with self._without_dropout():
            return None if self._frozen is None else self._logits(batch, self._frozen)

    def _logits(self, batch: Batch, frozen: nn.Module | None = None) -> Tensor:
        plan = self.job.plan if frozen is None else self.job.plan.frozen or self.job.plan
        given = {"targets": batch.targets.clamp(min=0).to(self.device)} if plan.needs_targets else {}
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            output = (self.model if frozen is None else frozen)(batch.tokens.to(self.device), **given)
        logits = next(tensor for tensor in _tensors(output) if tensor.dim() > 1)  # a loss of the model's may come first
        return logits.flatten(0, 1)

    def _losses(self, logits: Tensor, batch: Batch) -> Tensor:
        logs, targets = self._log_probabilities(logits), batch.targets.flatten().to(self.device)
        return F.nll_loss(logs, targets, ignore_index=IGNORED, reduction="none").double()

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        """In float32, torch's softmax over a large vocabulary is itself off by more than the tolerance."""
        return logits.double().log_softmax(-1)


def _apart(batch: Batch) -> Iterator[tuple[DocumentPosition | None, Batch]]:
    """The model gets each document by itself, so it needs to know nothing of packing."""
    if "documents" not in batch:
        yield None, batch
        return
    for sample, numbers in enumerate(batch["documents"]):
        for number in range(1, int(numbers.max()) + 1):
            own = numbers == number
            place = DocumentPosition(sample, int(own.int().argmax()), int(own.sum()), *batch.tokens.shape)
            fields = (name for name in ("tokens", "targets", "weights") if name in batch)
            yield place, Batch({name: batch[name][sample, own][None] for name in fields})


def _tensors(output: Any) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        yield output
    elif isinstance(output, Mapping):
        yield from _tensors(tuple(output.values()))
    elif dataclasses.is_dataclass(output):
        yield from _tensors(vars(output))
    elif isinstance(output, tuple | list):
        for part in output:
            yield from _tensors(part)

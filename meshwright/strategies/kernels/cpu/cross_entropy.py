"""Cross entropy over a whole vocabulary, and its gradient, as one kernel."""

import torch
from torch import Tensor

from meshwright.strategies.kernels.cpu.library import rows_and_columns, run
from meshwright.strategies.kernels.loss import Tail
from meshwright.strategies.kernels.traits import kernel, normalise

Results = tuple[Tensor, Tensor, Tensor, Tensor]


@kernel(normalise)
def row_loss(logits: Tensor, targets: Tensor, weights: Tensor, tail: Tail = (), z: float = 0) -> Results:
    """What `logit_gradient` gives for these weights, and the results of `log_probabilities`."""
    gradient = logits.new_empty(logits.shape)
    return gradient, *_fill(gradient, logits.contiguous(), targets, weights.contiguous(), tail, z)


@kernel(normalise, in_place_of=row_loss)
def row_loss_(logits: Tensor, targets: Tensor, weights: Tensor, tail: Tail = (), z: float = 0) -> Results:
    logits = logits.contiguous()
    return logits, *_fill(logits, logits, targets, weights.contiguous(), tail, z)


@kernel(normalise)
def row_scores(logits: Tensor, targets: Tensor, tail: Tail = ()) -> Tensor:
    """The targets' log-probabilities, with the bits that `row_loss` gives them."""
    return _fill(None, logits.contiguous(), targets, None, tail, 0)[0]


def _fill(
    gradient: Tensor | None, logits: Tensor, targets: Tensor, weights: Tensor | None, tail: Tail, z: float
) -> tuple[Tensor, Tensor, Tensor]:
    log_probability, log_sum, highest = (logits.new_empty(targets.shape, dtype=torch.float64) for _ in range(3))
    doubles = [(x, torch.float64) for x in (weights, log_probability, log_sum, highest)]
    others = [(gradient, logits.dtype), (targets.long().contiguous(), torch.int64), *doubles]
    sizes = *rows_and_columns(logits), len(tail)
    run("cross_entropy", "cross_entropy", (logits,), sizes, z, *tail, others=others)
    return log_probability, log_sum, highest

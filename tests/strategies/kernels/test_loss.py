import pytest
import torch

from meshwright.strategies.kernels import loss, shards


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_trained_models_logits_give_the_float64_loss_and_gradient(ranks):
    """One likely token among very many unlikely ones, far from zero, is where a float32 sum loses terms."""
    logits = torch.randn(4, 50257, generator=torch.Generator().manual_seed(0)) - 100
    logits[:, :8] += 17
    targets = torch.tensor([0, 25128, 25129, loss.IGNORED])
    exact = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact, targets, reduction="sum")
    expected.backward()

    parts, start = [], 0
    for shard in logits.tensor_split(ranks, -1):
        ids = shards.local_ids(targets, start, shard.shape[-1])
        parts.append((*loss.local_softmax(shard, *ids), ids))
        start += shard.shape[-1]
    total, log_sum = loss.summed_loss(torch.stack([own for _, own, _ in parts]), targets)
    seed = torch.tensor(1.0, dtype=torch.float64)
    gradient = torch.cat(
        [loss.logit_gradient(probs, own, log_sum, *ids, targets, seed) for probs, own, ids in parts], -1
    )
    assert total.item() == pytest.approx(expected.item(), abs=1e-6)
    assert (gradient - exact.grad).abs().sum(-1).max() < 1e-6

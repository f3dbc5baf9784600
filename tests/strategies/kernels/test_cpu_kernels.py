import pytest
import torch
import torch.nn.functional as F
from support import op_counts

from meshwright.strategies.kernels.attention import explicit_attention
from meshwright.strategies.kernels.cpu.bias_gelu import bias_gelu, bias_gelu_backward
from meshwright.strategies.kernels.cpu.causal_attention import (
    causal_attention,
    causal_attention_backward,
    joined_attention,
    joined_attention_backward,
)
from meshwright.strategies.kernels.cpu.cross_entropy import row_loss, row_loss_, row_scores
from meshwright.strategies.kernels.loss import with_tail
from meshwright.testing import assert_matches_reference, check_pass, small_job


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 7, 5), (2, 2, 16, 16), (1, 3, 50, 24), (1, 2, 600, 64)])
@pytest.mark.parametrize(("spread", "scale"), [(1, 0.2), (4, 0.7)])
def test_attention_is_as_close_to_float64_as_torch_is(instructions, shape, spread, scale):
    torch.manual_seed(0)
    *qkv, seed = (spread * torch.randn(shape).transpose(1, 2).contiguous().transpose(1, 2) for _ in range(4))

    def by_torch(dtype):
        inputs = [x.to(dtype, copy=True).requires_grad_() for x in qkv]
        out = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale)
        return [out.detach(), *torch.autograd.grad(out, inputs, seed.to(dtype))]

    saved = causal_attention(qkv, scale)
    ours = [saved[0], *causal_attention_backward(seed, qkv, saved, scale)]
    for got, rounded, exact in zip(ours, by_torch(torch.float32), by_torch(torch.float64), strict=True):
        assert (got - exact).norm() <= 2 * (rounded - exact).norm() + 2e-7 * seed.norm()


@pytest.mark.parametrize(("window", "softcap", "queries"), [(150, 2.0, slice(None)), (None, None, slice(1, None, 2))])
def test_long_attention_keeps_to_windows_and_documents(instructions, window, softcap, queries):
    torch.manual_seed(0)
    positions = torch.arange(700)
    firsts = torch.tensor([0, 333, 340]).repeat_interleave(torch.tensor([333, 7, 360]))
    spans = torch.stack([firsts, positions], -1)[None, queries]
    (q, seed), (k, v) = torch.randn(2, 1, 2, spans.shape[1], 64), torch.randn(2, 1, 1, 700, 64)
    saved = causal_attention([q, k, v], 0.3, window, spans, softcap)
    ours = [saved[0], *causal_attention_backward(seed, [q, k, v], saved, 0.3, window, spans, softcap)]
    inputs = [x.double().requires_grad_() for x in (q, k, v)]
    out = explicit_attention(inputs, None, True, 0.3, window=window, softcap=softcap, spans=spans)
    for got, exact in zip(ours, [out, *torch.autograd.grad(out, inputs, seed.double())], strict=True):
        assert (got - exact).norm() <= 2e-6 * exact.norm()


@pytest.mark.parametrize(("batch", "heads", "length", "width"), [(1, 1, 1, 1), (2, 3, 21, 5), (2, 2, 32, 16)])
def test_joined_attention_gives_the_same_bits_whatever_ran_before(batch, heads, length, width):
    def by_heads(x):
        return x.unflatten(-1, (-1, width)).transpose(1, 2)

    torch.manual_seed(0)
    joined, seed = torch.randn(batch, length, 3 * heads * width), torch.randn(batch, length, heads * width)
    qkv = [by_heads(x) for x in joined.chunk(3, -1)]
    apart = causal_attention(qkv, 0.3)
    gradients = causal_attention_backward(by_heads(seed), qkv, apart, 0.3)
    nans = torch.full((1, 64, 192), torch.nan)  # these stay behind in the working memory
    joined_attention_backward(nans[..., :64], nans, joined_attention(nans, 2, 1.0), 2, 1.0)
    saved = joined_attention(joined, heads, 0.3)
    assert torch.equal(by_heads(saved[0]), apart[0])
    assert torch.equal(by_heads(joined_attention_backward(seed, joined, saved, heads, 0.3)), torch.cat(gradients, 1))


@pytest.mark.parametrize("kernel", [row_loss, row_loss_])
@pytest.mark.parametrize("shape", [(2, 1), (2, 3, 8), (5, 43), (4, 50257)])
def test_cross_entropy_gives_the_float64_loss_and_gradient(instructions, kernel, shape):
    torch.manual_seed(0)
    logits, targets = torch.randn(shape) * 4 - 100, torch.randint(shape[-1], shape[:-1])
    targets.view(-1)[:2] = torch.tensor([-100, shape[-1] - 1])
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact.flatten(0, -2), targets.flatten(), reduction="sum")
    gradient, log_probabilities, *_ = kernel(logits, targets, (targets >= 0).double() / 4)
    torch.testing.assert_close(-log_probabilities[targets >= 0].sum(), expected.detach(), rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(gradient.double(), torch.autograd.grad(expected / 4, exact)[0], rtol=1e-6, atol=1e-7)
    assert torch.equal(logits, gradient if kernel is row_loss_ else exact.float())


@pytest.mark.parametrize("tail", [(-0.5,), (1 / 30, 30), (2, 3), (0.5, -2, 4)])
def test_cross_entropy_takes_a_tail_a_z_loss_and_a_weight_for_each_row(instructions, tail):
    torch.manual_seed(0)
    logits, targets, weights = torch.randn(5, 43) * 2, torch.randint(43, (5,)), torch.randn(5).double() / 4
    exact = logits.double().requires_grad_()
    after = with_tail(exact, tail)
    losses, log_sums = F.cross_entropy(after, targets, reduction="none"), after.logsumexp(-1)
    (gradient,) = torch.autograd.grad((weights * (losses + 0.1 * log_sums.square())).sum(), exact)
    scores = row_scores(logits, targets, tail)
    ours = [x.double() for x in row_loss_(logits, targets, weights, tail, 0.1)]
    assert torch.equal(scores, ours[1])
    highest = after.detach().log_softmax(-1).amax(-1)
    torch.testing.assert_close(ours, [gradient, -losses.detach(), log_sums.detach(), highest], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 8), (40, 53)])
def test_bias_gelu_gives_the_float64_values_and_gradients(instructions, shape):
    torch.manual_seed(0)
    x, bias, seed = torch.randn(shape) ** 3 * 3, torch.randn(shape[-1]), torch.randn(shape)
    inputs = [x.double().requires_grad_(), bias.double().requires_grad_()]
    exact = F.gelu(sum(inputs), approximate="tanh")
    y, slope = bias_gelu(x, bias)
    ours = [each.double() for each in (y, *bias_gelu_backward(seed, slope))]
    torch.testing.assert_close(ours, [exact, *torch.autograd.grad(exact, inputs, seed)], rtol=1e-6, atol=2e-6)


def test_a_nan_is_not_swallowed():
    assert bias_gelu(torch.tensor([torch.nan]), torch.zeros(1))[0].isnan()
    qkv = [torch.ones(1, 1, 20, 4) for _ in range(3)]
    qkv[1][0, 0, 18, 0] = torch.nan
    assert causal_attention(qkv, 0.5)[0].isnan().all(-1).flatten().tolist() == [False] * 18 + [True] * 2
    row = torch.tensor([[0.0, torch.nan, 1.0]]), torch.tensor([0]), torch.ones(1).double()
    assert row_loss(*row)[1].isnan() and row_loss(*row, (0.5, 2))[1].isnan()


@pytest.mark.slow
def test_causal_attention_binds_every_layer_and_matches():
    uneven = ("model.n_head=3", "model.n_embd=24", "passes.recompute.mode=selective")
    changes = check_pass("causal_attention", *uneven).record.changes
    assert (changes["cpu_attention"], changes["causal_attention"]) == ((4, 0), (0, 4))
    assert changes["causal_attention_backward"] == (0, 2)


def test_attention_on_a_joined_qkv_leaves_no_view_or_copy():
    job = small_job("passes.causal_attention.enabled=true", "passes.fuse_qkv.enabled=true")
    forward, backward = (op_counts(job.plan, role) for role in ("forward", "backward"))
    assert forward["joined_attention"] == backward["joined_attention_backward"] == 2
    assert not {"transpose", "split_with_sizes", "cat"} & (set(forward) | set(backward))
    assert_matches_reference(job)


@pytest.mark.slow
def test_native_cross_entropy_overwrites_the_logits_and_leaves_a_split_vocabulary_alone():
    check = check_pass("native_cross_entropy", "parallel.mp=1", "train.eval_every=1", "data.val_fraction=0.001")
    assert (check.record.changes["logit_gradient"], check.record.changes["row_loss"]) == ((1, 0), (0, 1))
    assert op_counts(check.plan, "backward", rank=3)["row_loss_"] == 1
    split = op_counts(small_job("parallel.mp=2", "passes.native_cross_entropy.enabled=true").plan, "backward")
    assert (split["row_loss"], split["row_loss_"], split["logit_gradient_"]) == (0, 0, 1)


def test_fp16_attention_stays_with_torch():
    plan = small_job("passes.causal_attention.enabled=true", "passes.amp.dtype=fp16").plan
    assert op_counts(plan, "forward")["cpu_attention"] == 2

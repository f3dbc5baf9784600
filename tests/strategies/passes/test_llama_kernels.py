"""The kernels of Llama-shaped models, and the passes that find their formulas."""

import pytest
import torch
import torch.nn.functional as F
from support import layout, op_counts

from meshwright.strategies.kernels import gated, rms_norm, rotary
from meshwright.strategies.kernels.attention import explicit_attention
from meshwright.strategies.kernels.blocked_attention import blocked_attention, blocked_attention_backward
from meshwright.strategies.kernels.cpu.causal_attention import causal_attention, causal_attention_backward
from meshwright.strategies.kernels.cpu.gated import native_gated, native_gated_backward
from meshwright.strategies.kernels.cpu.rms_norm import native_rms_norm, native_rms_norm_backward
from meshwright.strategies.kernels.cpu.rotary import native_rotary, native_rotary_backward
from meshwright.testing import assert_matches_reference, check_pass, small_job

SMALL = (
    "model=llama_tiny",
    "model.args.num_hidden_layers=2",
    "model.args.hidden_size=40",
    "model.args.intermediate_size=52",
)


def assert_like_autograd(formula, inputs, seed, results, tolerance=2e-6):
    exact = [x.double().requires_grad_() for x in inputs]
    value = formula(*exact)
    for got, wanted in zip(results, [value, *torch.autograd.grad(value, exact, seed.double())], strict=True):
        assert (got - wanted).norm() <= tolerance * (wanted.norm() + seed.norm() / 10)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "kernels", [(native_rms_norm, native_rms_norm_backward), (rms_norm.rms_norm, rms_norm.rms_norm_backward)]
)
@pytest.mark.parametrize("shape", [(1, 2), (3, 50, 21), (2, 384)])
def test_rms_norm(kernels, shape):
    x, weight, seed = torch.randn(shape) * 5, torch.randn(shape[-1]), torch.randn(shape)
    y, inverse = kernels[0](x, weight, 1e-2)
    results = [y, *kernels[1](seed, x, weight, inverse)]
    assert_like_autograd(lambda x, weight: F.rms_norm(x, shape[-1:], weight, 1e-2), [x, weight], seed, results)


@pytest.mark.parametrize("kernels", [(native_rotary, native_rotary_backward), (rotary.rotary, rotary.rotary_backward)])
@pytest.mark.parametrize(("width", "tables"), [(2, (1, 5, 1)), (22, (2, 5, 1)), (64, (1, 1, 3))])
def test_rotary(kernels, width, tables):
    x, seed = torch.randn(2, 5, 7, width)[:, :, 1:4], torch.randn(2, 3, 5, width).transpose(1, 2)
    cos, sin = torch.randn(2, *tables, width)

    def formula(x):
        return x * cos + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin

    assert_like_autograd(formula, [x], seed, [kernels[0](x, cos, sin), kernels[1](seed, cos, sin)])


@pytest.mark.parametrize("kernels", [(native_gated, native_gated_backward), (gated.gated, gated.gated_backward)])
@pytest.mark.parametrize(("name", "activation"), [("silu", F.silu), ("gelu", lambda x: F.gelu(x, approximate="tanh"))])
@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 301)])
def test_gated(kernels, name, activation, shape):
    (gate, up), seed = (torch.randn(*shape[:-1], 2 * shape[-1]) ** 3 * 3).chunk(2, -1), torch.randn(shape)
    results = [kernels[0](gate, up, name), *kernels[1](seed, gate, up, name).chunk(2, -1)]
    assert_like_autograd(lambda gate, up: activation(gate) * up, [gate, up], seed, results)


@pytest.mark.parametrize(("heads", "shared", "length"), [(6, 2, 37), (4, 1, 16)])
def test_causal_attention_with_groups(heads, shared, length):
    *qkv, seed = (torch.randn(2, count, length, 12) for count in (heads, shared, shared, heads))
    saved = causal_attention(qkv, 0.3)
    results = [saved[0], *causal_attention_backward(seed, qkv, saved, 0.3)]
    attend = F.scaled_dot_product_attention
    assert_like_autograd(lambda *qkv: attend(*qkv, is_causal=True, scale=0.3, enable_gqa=True), qkv, seed, results)


@pytest.mark.parametrize(("window", "softcap"), [(None, 2.0), (40, None)])
def test_blocked_and_explicit_attention(window, softcap):
    *inputs, seed = (torch.randn(2, count, 100, width) for count, width in ((4, 6), (2, 6), (2, 5), (4, 5)))

    def formula(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT * 0.7
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        terms = scores.exp().tril().triu(1 - (window or 100))
        return terms / terms.sum(-1, keepdim=True) @ v.repeat_interleave(2, 1)

    saved = blocked_attention(inputs, None, True, 0.7, window, softcap)
    results = [saved[0], *blocked_attention_backward(seed, inputs, saved, None, True, 0.7, window, softcap)]
    assert_like_autograd(formula, inputs, seed, results)
    torch.testing.assert_close(explicit_attention(inputs, None, True, 0.7, None, None, window, softcap), saved[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "op", "count", "gone"),
    [
        ("fuse_rms_norm", "rms_norm", 5, "rsqrt"),
        ("fuse_rotary", "rotary", 4, "neg"),
        ("fuse_gated_mlp", "gated", 2, "silu"),
    ],
)
def test_each_pass_finds_every_layers_formula(name, op, count, gone):
    changes = check_pass(name, *SMALL, "passes.sequence_parallel.enabled=true").record.changes
    assert (changes[op], changes[gone]) == ((0, count), (count, 0))


@pytest.mark.slow
def test_a_fast_llama_layer_is_four_products_and_native_kernels():
    job = small_job(*SMALL, "passes=fast", "passes.fuse_all_reduce.bucket_mib=0.001", *layout(dp=2))
    forward, backward = (op_counts(job.plan, role) for role in ("forward", "backward"))
    assert (forward["native_linear"], forward["causal_attention"], forward["native_rotary"]) == (8, 2, 4)
    assert (backward["add_native_weight_gradient_"], backward["cat"], op_counts(job.plan, "lr")["cat"]) == (9, 2, 0)
    assert not {"mul", "expand", "additive_mask"} & set(forward)
    assert_matches_reference(job)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mistral", "model.args.sliding_window=3"),
        ("Qwen3", "model.args.head_dim=6 model.args.attention_dropout=0.2"),
        ("Gemma2", "model.args.head_dim=6 model.args.attn_logit_softcapping=0.05 model.args.sliding_window=4"),
    ],
)
def test_other_llama_shapes_match_when_fused(family, settings):
    target = f"model._target_=transformers.{family}ForCausalLM"
    job = small_job(*SMALL, target, *settings.split(), "passes=fast", "passes.inductor.enabled=false", *layout(2, 2))
    assert {"native_rms_norm", "native_rotary", "native_gated"} <= set(op_counts(job.plan, "forward"))
    assert job.plan.replicated_ops == {} and job.plan.notices == ()
    assert_matches_reference(job)


@pytest.mark.slow
def test_a_float32_head_norm_before_16_bit_attention():
    """Its rotary is native, and attention's gradient comes to it in 16 bits."""
    words = (
        "model._target_=transformers.Qwen3ForCausalLM passes=fast passes.inductor.enabled=false passes.amp.dtype=bf16"
    )
    job = small_job(*SMALL, "model.args.head_dim=8", *words.split())
    assert op_counts(job.plan, "backward")["native_rotary_backward"] == 4
    assert_matches_reference(job)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_native_kernel_refuses_a_type_that_it_would_misread(device):
    x = torch.ones(1, 1, 1, 2, device=device)
    with pytest.raises(TypeError, match=r"takes torch\.float32, and was given torch\.bfloat16"):
        native_rms_norm(x.bfloat16(), x.bfloat16(), 1e-6)
    with pytest.raises(TypeError, match=r"takes torch\.bfloat16, and was given torch\.float32"):
        native_gated(x.bfloat16(), x, "silu")
    with pytest.raises(TypeError, match=r"takes torch\.int64, and was given torch\.int32"):
        causal_attention([x, x, x], 1.0, spans=x[0].int())


@pytest.mark.slow
def test_a_fetched_gradient_within_a_formula_is_kept():
    fetch = "fetch=[grad:model.layers.0.mlp.act_fn]"
    (record,) = small_job(*SMALL, "passes=none", "passes.fuse_gated_mlp.enabled=true", fetch).plan.history
    assert record.changes["gated"] == (0, 1)

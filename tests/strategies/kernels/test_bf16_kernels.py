"""In bfloat16, a C++ kernel gives what it gives in float32, rounded once."""

import platform
import subprocess

import pytest
import torch
from support import layout, op_counts

from meshwright.strategies import torch_private
from meshwright.strategies.kernels.cpu import library, product
from meshwright.strategies.kernels.cpu.causal_attention import causal_attention, causal_attention_backward
from meshwright.strategies.kernels.cpu.cross_entropy import row_loss
from meshwright.strategies.kernels.cpu.gated import native_gated, native_gated_backward
from meshwright.strategies.kernels.cpu.rotary import native_rotary, native_rotary_backward
from meshwright.testing import assert_matches_reference, small_job

pytestmark = pytest.mark.slow

LLAMA = "model=llama_tiny model.args.num_hidden_layers=2 model.args.hidden_size=40 model.args.intermediate_size=53"
# Each token takes both experts, so that no rounding can flip a choice.
MIXTURE = "model._target_=transformers.MixtralForCausalLM model.args.num_local_experts=2"
FAST = "passes=fast", "passes.amp.dtype=bf16"


def assert_rounded_once(kernel, *shapes):
    torch.manual_seed(0)
    narrow = [(2 * torch.randn(shape)).bfloat16() for shape in shapes]
    for got, wide in zip(kernel(*narrow), kernel(*(x.float() for x in narrow)), strict=True):
        half_a_step = 2**-8 if got.dtype == torch.bfloat16 else 1e-6
        torch.testing.assert_close(got.double(), wide.double(), rtol=half_a_step, atol=1e-6)


def test_the_elementwise_kernels(instructions):
    shape, (cos, sin) = (2, 3, 2, 42), torch.randn(2, 1, 3, 1, 42)
    assert_rounded_once(lambda x: [native_rotary(x, cos, sin), native_rotary_backward(x, cos, sin)], shape)
    assert_rounded_once(lambda *x: [native_gated(*x[1:], "silu"), native_gated_backward(*x, "gelu")], *[(3, 301)] * 3)


@pytest.mark.parametrize("tail", [(), (1 / 3, 3)])
def test_cross_entropy(instructions, tail):
    targets, weights = torch.tensor([0, -100, 76]), torch.tensor([0.5, 0, -2]).double()
    assert_rounded_once(lambda logits: row_loss(logits, targets, weights, tail, 0.1), (3, 77))


def test_attention(instructions):
    def both_ways(seed, out, *qkv):
        saved = causal_attention(qkv, 0.2, 30)
        return *saved, *causal_attention_backward(seed, qkv, (out, saved[1]), 0.2, 30)

    assert_rounded_once(both_ways, *((2, heads, 45, 12) for heads in (4, 4, 4, 2, 2)))


def test_ties_round_to_even_and_a_nan_stays(instructions):
    values = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.inf, torch.nan, 0.0])
    values.view(torch.int32)[-1] = 0x7FFFFFFF  # a NaN that adding to its bits would turn into a zero
    cos, ones = values.view(1, 1, 1, -1), torch.ones(1, 1, 1, 6, dtype=torch.bfloat16)
    torch.testing.assert_close(native_rotary(ones, cos, 0 * ones), cos.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_product_of_odd_depth_reads_nothing_beyond_its_rows(instructions):
    x, weight = (torch.ones(70, 36, dtype=torch.bfloat16) for _ in range(2))
    x[:, 35] = weight[:, 35] = x[69] = weight[69] = torch.nan
    x, weight = x[:69, :35], weight[:69, :35]
    assert (product.native_linear(x, weight) == 35).all() and (product.native_weight_gradient(x, weight) == 69).all()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
def test_the_product_builds_with_the_instruction_for_bf16(monkeypatch):
    monkeypatch.setattr(torch_private, "cpu_has_bf16_products", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(library.ctypes, "CDLL", str)  # this processor may not be able to load it
    built = library._library.__wrapped__("product", True)
    assert "vdpbf16ps" in subprocess.run(["objdump", "-d", built], capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    ("model", "kernels"),
    [
        (LLAMA, "native_linear causal_attention native_rotary native_gated"),
        ("model.vocab_size=259", "native_linear joined_attention"),
        (f"{LLAMA} {MIXTURE} parallel.ep=2", "native_sorted_product native_gated"),
        (f"{LLAMA} {MIXTURE}", "native_expert_product"),
    ],
)
def test_a_fast_job_runs_on_them_and_matches(monkeypatch, model, kernels):
    monkeypatch.setattr(torch_private, "cpu_has_matrix_units", lambda: False)
    job = small_job(*FAST, *layout(dp=2), *model.split())
    forward, backward = (op_counts(job.plan, role) for role in ("forward", "backward"))
    assert {*kernels.split()} <= {*forward} and {"row_loss_", "add_native_weight_gradient_"} <= {*backward}
    assert not {"linear", "matmul", "cpu_attention"} & {*forward, *backward}
    assert_matches_reference(job)


def test_products_and_attention_stay_with_torch_where_it_has_matrix_units(monkeypatch):
    monkeypatch.setattr(torch_private, "cpu_has_matrix_units", lambda: True)
    forward = op_counts(small_job(*FAST, *LLAMA.split()).plan, "forward")
    assert {"linear", "cpu_attention", "native_gated"} <= {*forward} and "native_linear" not in forward

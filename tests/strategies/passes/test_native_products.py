import functools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import layout, op_counts

from meshwright.strategies.kernels.cpu import product
from meshwright.testing import check_pass

pytestmark = pytest.mark.slow

SIDES = st.integers(1, 20) | st.integers(60, 200)
VIEWS = {
    "dense": lambda draw, rows, columns: draw(rows, columns),
    "transposed": lambda draw, rows, columns: draw(columns, rows).t(),
    "part": lambda draw, rows, columns: draw(rows, columns + 3)[:, 1:-2],
    "sparse": lambda draw, rows, columns: draw(rows, 2 * columns)[:, ::2],
    "one row": lambda draw, rows, columns: draw(columns).expand(rows, columns),
    "one column": lambda draw, rows, columns: draw(rows, 1).expand(rows, columns),
}
TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def assert_near(found, wanted, scale):
    """As float32 sums are, before they are rounded to their own type."""
    half_a_step = 2**-8 if found.dtype == torch.bfloat16 else 0
    torch.testing.assert_close(found.double(), wanted, rtol=half_a_step, atol=1e-5 * (1 + scale))


def on_threads(count, call):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return call()
    finally:
        torch.set_num_threads(before)


@TYPES
@settings(max_examples=40)
@given(SIDES, SIDES, SIDES, st.lists(st.sampled_from(list(VIEWS)), min_size=3, max_size=3))
@example(401, 790, 1100, ["dense"] * 3)  # several blocks each way
def test_the_three_products_on_any_shapes_strides_and_threads(instructions, dtype, rows, inputs, outputs, views):
    torch.manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    draw = functools.partial(torch.randn, dtype=dtype)
    x, weight, gradient = (VIEWS[view](draw, *shape) for view, shape in zip(views, shapes, strict=True))
    bias, start = draw(outputs), torch.randn(outputs, inputs)

    def products():
        product.add_native_weight_gradient_(total := start.clone(), gradient, x)
        found = product.native_linear(x[None], weight, bias)[0], product.native_matmul(gradient, weight)
        return *found, product.native_weight_gradient(gradient, x), total

    of_weight = gradient.double().t() @ x.double()
    exact = x.double() @ weight.double().t() + bias, gradient.double() @ weight.double(), of_weight, start + of_weight
    for one, three, wanted in zip(on_threads(1, products), on_threads(3, products), exact, strict=True):
        assert torch.equal(one, three)
        assert_near(one, wanted, wanted.abs().max())


@TYPES
@settings(max_examples=20)
@given(st.lists(st.integers(0, 3) | SIDES, min_size=1, max_size=4), SIDES, SIDES, st.booleans())
@example([0, 0], 8, 8, False)
@example([230, 0, 7], 400, 300, True)
def test_experts_of_any_load_get_the_products_of_their_own_rows(
    instructions, dtype, loads, inputs, outputs, transposed
):
    torch.manual_seed(0)
    rows, gradient = (torch.randn(sum(loads), width, dtype=dtype) for width in (inputs, outputs))
    start, ends = torch.randn(len(loads), outputs, inputs), torch.tensor(loads).cumsum(0).int()
    weight = (start.mT.contiguous().mT if transposed else start).to(dtype)

    def products():
        product.add_native_sorted_weight_gradient_(total := start.clone(), gradient, rows, ends)
        return product.native_sorted_product(rows, ends, weight), total

    own_rows, own_gradients = rows.double().split(loads), gradient.double().split(loads)
    of_rows = torch.cat([x @ matrix.t() for x, matrix in zip(own_rows, weight.double(), strict=True)])
    of_weights = start + torch.stack([each.t() @ x for each, x in zip(own_gradients, own_rows, strict=True)])
    for one, three, wanted in zip(on_threads(1, products), on_threads(3, products), (of_rows, of_weights), strict=True):
        assert torch.equal(one, three)
        assert_near(one, wanted, of_weights.abs().max() + inputs**0.5)


def test_every_linear_layer_and_its_gradients_are_bound():
    check = check_pass("native_products", *layout(dp=2, mp=2), "model.vocab_size=301", "passes.recompute.mode=full")
    counts = op_counts(check.plan, "forward", "backward")
    assert counts["native_matmul"] == counts["add_native_weight_gradient_"] == 2 * 6 + 1
    assert not {"linear", "matmul", "add_weight_gradient_"} & set(counts)


@pytest.mark.parametrize("family", ["Mixtral", "GptOss"])
def test_so_are_a_mixtures_products_without_ep(family):
    model = f"model=llama_tiny model._target_=transformers.{family}ForCausalLM model.args.num_hidden_layers=1"
    check = check_pass("native_products", *model.split(), "model.args.num_local_experts=4", *layout(dp=2))
    counts = op_counts(check.plan, "forward", "backward")
    assert (counts["native_expert_product"], counts["add_native_expert_weight_gradient_"]) == (4, 2)


def test_fp16_stays_with_torch():
    assert check_pass("native_products", "parallel=single", "passes.amp.dtype=fp16").record.changes == {}

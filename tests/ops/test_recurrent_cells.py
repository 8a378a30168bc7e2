"""The fused steps of LSTMs and GRUs, against their formulas. Only on a GPU does PyTorch have kernels for them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.engines.test_properties import assert_served, float_dtype, shapes, views
from tests.support import DEVICE, ON_GPU, assert_accurate, examples, randn, served

aten = torch.ops.aten
NAMES = {
    "lstm": ("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl"),
    "gru": ("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward"),
}
GPU_ONLY = {*NAMES["lstm"], *NAMES["gru"]}
ELSEWHERE = dict.fromkeys(sorted(GPU_ONLY), "ops/test_recurrent_cells.py")
GATES = {"lstm": 4, "gru": 3}


def large_calls(empty):
    state, four, three = empty(256, 1024), empty(256, 4096), empty(256, 3072)
    return [
        (aten._thnn_fused_lstm_cell.default, four, four, state, four[0], four[0]),
        (aten._thnn_fused_lstm_cell_backward_impl.default, state, None, state, state, four, True),
        (aten._thnn_fused_gru_cell.default, three, three, state, None, None),
        (aten._thnn_fused_gru_cell_backward.default, state, empty(256, 5120), True),
    ]


def lstm(input_gates, hidden_gates, cell, input_bias, hidden_bias):
    i, f, g, o = (input_gates + hidden_gates + input_bias + hidden_bias).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def gru(input_gates, hidden_gates, state, input_bias, hidden_bias):
    (*inputs, fresh), (*hidden, recurrent) = (
        (input_gates + input_bias).chunk(3, 1),
        (hidden_gates + hidden_bias).chunk(3, 1),
    )
    r, z = ((a + b).sigmoid() for a, b in zip(inputs, hidden))
    n = (fresh + r * recurrent).tanh()
    return (1 - z) * n + z * state, torch.cat([r, z, n, state, recurrent], 1)


@examples(10)
@given(st.data(), shapes(2, 2), st.sampled_from(list(NAMES)), float_dtype, st.booleans())
def test_any_layout_and_dtype(data, shape, kind, dtype, has_bias):
    width, name = GATES[kind] * shape[1], NAMES[kind][0]
    sizes = [[shape[0], width]] * 2 + [shape] + [[width]] * 2 * has_bias
    arguments = [data.draw(views(each, st.just(dtype))) for each in sizes]
    with served(name, real_tiles=True):
        ours = getattr(aten, name)(*arguments)

    def formula(*tensors):
        wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]
        return tuple(y.to(tensors[0].dtype) for y in {"lstm": lstm, "gru": gru}[kind](*wide, *[0] * (5 - len(wide))))

    assert all(y.is_contiguous() for y in ours)
    assert_accurate(tuple(ours), formula, *arguments)
    if ON_GPU:
        assert_served(getattr(aten, name).default, *arguments)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("kind, used", [("lstm", (0, 1)), ("lstm", (0,)), ("lstm", (1,)), ("gru", (0,))], ids=str)
def test_gradients(kind, used, has_bias):
    width = GATES[kind] * 7
    sizes = [(5, width), (5, width), (5, 7), *[(width,)] * 2 * has_bias]
    inputs = [randn(*each, dtype=torch.float64).requires_grad_() for each in sizes]
    grads = [randn(7, 5, dtype=torch.float64).t() for _ in used]
    plain = {"lstm": lstm, "gru": gru}[kind](*inputs, *[0] * (5 - len(inputs)))
    with served(*NAMES[kind]):
        results = getattr(aten, NAMES[kind][0])(*inputs)
        ours = torch.autograd.grad([results[k] for k in used], inputs, grads)
    torch.testing.assert_close(ours, torch.autograd.grad([plain[k] for k in used], inputs, grads))


@pytest.mark.parametrize("kind", NAMES)
def test_the_gates_are_in_the_order_of_pytorchs_modules(kind):
    module = {"lstm": torch.nn.LSTMCell, "gru": torch.nn.GRUCell}[kind](6, 7, device=DEVICE)
    x, state, cell = randn(5, 6), randn(5, 7), randn(5, 7)
    gates, biases = (x @ module.weight_ih.T, state @ module.weight_hh.T), (module.bias_ih, module.bias_hh)
    with served(name := NAMES[kind][0]):
        *ours, _ = getattr(aten, name)(*gates, cell if kind == "lstm" else state, *biases)
    torch.testing.assert_close(ours, list(module(x, (state, cell))) if kind == "lstm" else [module(x, state)])

"""One step of an LSTM or a GRU, after its matrix products. The workspaces are laid out as CUDA's kernels have them."""

from __future__ import annotations

from collections.abc import Sequence

import triton
from triton.language.extra import libdevice

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Operand
from tritops.engines.language import Function, Tile, Tuple
from tritops.engines.reduction import combiners, reduce
from tritops.ops.elementwise.activations import sigmoid, sigmoid_backward, tanh_backward
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import VECTOR_BYTES, Tensor
from tritops.runtime.registry import op

LSTM_GATES, GRU_GATES = 4, 3
HOST_BOUND_STATE = 1 << 19  # Elements. Up to here a cell takes the host's time.
GRU_SAVED = 5  # The gates, the old state, and the state's share of the new gate.


# fmt: off
@triton.jit
def lstm_cell(
    cell: Tile,
    input_i: Tile, input_f: Tile, input_g: Tile, input_o: Tile,
    hidden_i: Tile, hidden_f: Tile, hidden_g: Tile, hidden_o: Tile,
    input_bias_i: Tile, input_bias_f: Tile, input_bias_g: Tile, input_bias_o: Tile,
    hidden_bias_i: Tile, hidden_bias_f: Tile, hidden_bias_g: Tile, hidden_bias_o: Tile,
) -> Tuple:
    """The gates are the input, forget, cell and output gates, under their letters in `torch.nn.LSTM`."""
    i = sigmoid(input_i + hidden_i + input_bias_i + hidden_bias_i)
    f = sigmoid(input_f + hidden_f + input_bias_f + hidden_bias_f)
    g = libdevice.tanh(input_g + hidden_g + input_bias_g + hidden_bias_g)
    o = sigmoid(input_o + hidden_o + input_bias_o + hidden_bias_o)
    new_cell = f * cell + i * g
    return o * libdevice.tanh(new_cell), new_cell, i, f, g, o


@triton.jit
def gru_cell(
    state: Tile,
    input_r: Tile, input_z: Tile, input_n: Tile,
    hidden_r: Tile, hidden_z: Tile, hidden_n: Tile,
    input_bias_r: Tile, input_bias_z: Tile, input_bias_n: Tile,
    hidden_bias_r: Tile, hidden_bias_z: Tile, hidden_bias_n: Tile,
) -> Tuple:
    """The gates are the reset, update and new gates, under their letters in `torch.nn.GRU`."""
    r = sigmoid(input_r + hidden_r + input_bias_r + hidden_bias_r)
    z = sigmoid(input_z + hidden_z + input_bias_z + hidden_bias_z)
    recurrent = hidden_n + hidden_bias_n
    n = libdevice.tanh(input_n + input_bias_n + r * recurrent)
    return n + z * (state - n), r, z, n, state, recurrent
# fmt: on


@triton.jit
def lstm_cell_backward(
    grad_state: Tile, grad_cell: Tile, cell: Tile, new_cell: Tile, i: Tile, f: Tile, g: Tile, o: Tile
) -> Tuple:
    squashed = libdevice.tanh(new_cell)
    total = tanh_backward(grad_state * o, squashed) + grad_cell
    grad_i, grad_f = sigmoid_backward(total * g, i), sigmoid_backward(total * cell, f)
    return total * f, grad_i, grad_f, tanh_backward(total * i, g), sigmoid_backward(grad_state * squashed, o)


@triton.jit
def gru_cell_backward(grad: Tile, r: Tile, z: Tile, n: Tile, state: Tile, recurrent: Tile) -> Tuple:
    """The gradients of the old state, of the input's gates, and of the state's gates."""
    grad_n = tanh_backward(grad * (1 - z), n)
    grad_r, grad_z = sigmoid_backward(grad_n * recurrent, r), sigmoid_backward(grad * (state - n), z)
    return grad * z, grad_r, grad_z, grad_n, grad_r, grad_z, grad_n * r


def _parts(x: Tensor, count: int, like: Tensor) -> list[Tensor]:
    """A matrix or a bias, cut into `count` parts that are as wide as `like`."""
    rows, width = like.shape
    require(x.shape in ((rows, count * width), (count * width,)))
    return [x.narrow(x.ndim - 1, part * width, width) for part in range(count)]


def _check(state: Tensor, *matrices: Tensor | None) -> None:
    require(state.dtype in FLOATS, "unsupported dtype")
    require(all(x.ndim == 2 for x in (state, *matrices) if x))
    require(state.numel, "empty")


def _apply(plan: Builder, formula: Function, outputs: Sequence[Tensor], inputs: Sequence[Operand]) -> None:
    dtype = outputs[0].dtype
    require(all(x.dtype is dtype for x in inputs if isinstance(x, Tensor)), "dtypes differ")
    pointwise.apply(plan, pointwise.typed(formula, len(inputs), opmath(dtype)), outputs, inputs)


def _inputs(
    plan: Builder, state: Tensor, count: int, gates: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> list[Operand]:
    _check(state, *gates)
    if state.dtype.itemsize > 2 and state.numel > HOST_BOUND_STATE:
        plan.slower_if(state.shape[1] * state.dtype.itemsize % VECTOR_BYTES, "unaligned rows")
    require(not any(biases) or all(x and x.ndim == 1 for x in biases))
    return [state, *(part for x in (*gates, *biases) for part in (_parts(x, count, state) if x else [0.0] * count))]


def _gates_like(plan: Builder, state: Tensor, count: int) -> Tensor:
    rows, width = state.shape
    return plan.output((rows, count * width), state.dtype)


def _bias_gradient(plan: Builder, grad_gates: Tensor, has_bias: bool) -> Tensor | None:
    if not has_bias:
        return None
    grad = plan.output(grad_gates.shape[1:], grad_gates.dtype)
    reduce.apply(plan, reduce.Reduction(combiners.SUM, opmath(grad.dtype)), [grad.unsqueeze(0)], [grad_gates], [0])
    return grad


@op("_thnn_fused_lstm_cell")
def plan_lstm(
    plan: Builder, input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *biases: Tensor | None
) -> list[Tensor]:
    inputs = _inputs(plan, cell, LSTM_GATES, (input_gates, hidden_gates), biases)
    state, new_cell = (plan.output(cell.shape, cell.dtype) for _ in range(2))
    saved = _gates_like(plan, cell, LSTM_GATES)
    _apply(plan, lstm_cell, [state, new_cell, *_parts(saved, LSTM_GATES, cell)], inputs)
    return [state, new_cell, saved]


@op("_thnn_fused_lstm_cell_backward_impl")
def plan_lstm_backward(
    plan: Builder,
    grad_state: Tensor | None,
    grad_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    saved: Tensor,
    has_bias: bool,
) -> list[Tensor | None]:
    _check(cell, saved)
    require((grad_state or grad_cell) and all(x.shape == cell.shape for x in (grad_state, grad_cell, new_cell) if x))
    grad_gates, grad_old_cell = _gates_like(plan, cell, LSTM_GATES), plan.output(cell.shape, cell.dtype)
    inputs: list[Operand] = [grad_state or 0.0, grad_cell or 0.0, cell, new_cell, *_parts(saved, LSTM_GATES, cell)]
    _apply(plan, lstm_cell_backward, [grad_old_cell, *_parts(grad_gates, LSTM_GATES, cell)], inputs)
    return [grad_gates, grad_old_cell, _bias_gradient(plan, grad_gates, has_bias)]


@op("_thnn_fused_gru_cell")
def plan_gru(
    plan: Builder, input_gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Tensor | None
) -> list[Tensor]:
    inputs = _inputs(plan, state, GRU_GATES, (input_gates, hidden_gates), biases)
    new_state, saved = plan.output(state.shape, state.dtype), _gates_like(plan, state, GRU_SAVED)
    _apply(plan, gru_cell, [new_state, *_parts(saved, GRU_SAVED, state)], inputs)
    return [new_state, saved]


@op("_thnn_fused_gru_cell_backward")
def plan_gru_backward(plan: Builder, grad: Tensor, saved: Tensor, has_bias: bool) -> list[Tensor | None]:
    _check(grad, saved)
    grad_gates = [_gates_like(plan, grad, GRU_GATES) for _ in range(2)]
    grad_state = plan.output(grad.shape, grad.dtype)
    outputs = [grad_state, *(part for gates in grad_gates for part in _parts(gates, GRU_GATES, grad))]
    _apply(plan, gru_cell_backward, outputs, [grad, *_parts(saved, GRU_SAVED, grad)])
    return [*grad_gates, grad_state, *(_bias_gradient(plan, gates, has_bias) for gates in grad_gates)]

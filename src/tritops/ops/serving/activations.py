"""Gated activations of one tensor, whose last dimension holds the gates and then the values."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Function, Scalar, Tile, Tuple, larger, smaller
from tritops.ops.elementwise.activations import relu, silu
from tritops.ops.fused.gated import gated, gated_backward
from tritops.ops.serving.declaration import AnyTensor, checked_op, expect
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor


@triton.jit
def swiglu(gate: Tile, value: Tile) -> Tile:
    return gated(gate, value, "silu")


@triton.jit
def geglu(gate: Tile, value: Tile) -> Tile:
    return gated(gate, value, "none")


@triton.jit
def geglu_tanh(gate: Tile, value: Tile) -> Tile:
    return gated(gate, value, "tanh")


@triton.jit
def reglu(gate: Tile, value: Tile) -> Tile:
    return relu(gate) * value


@triton.jit
def glu_backward(grad: Tile, gate: Tile, value: Tile, ACTIVATION: tl.constexpr) -> Tuple:
    if ACTIVATION == "relu":
        grads = tl.where(gate <= 0, 0, grad * value), reglu(gate, grad)
    elif ACTIVATION == "silu":
        grads = gated_backward(grad, gate, value, "silu")
    else:
        grads = gated_backward(grad, gate, value, "none" if ACTIVATION == "gelu" else "tanh")
    return grads


@triton.jit
def clamped_swiglu(gate: Tile, value: Tile, limit: Scalar) -> Tile:
    return silu(smaller(gate, limit)) * smaller(larger(value, -limit), limit)


GATES: dict[str, Function] = {"silu": swiglu, "gelu": geglu, "gelu_tanh": geglu_tanh, "relu": reglu}
_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def halves(x: Tensor) -> list[Tensor]:
    half = x.shape[-1] // 2
    return [x.narrow(x.ndim - 1, start, half) for start in (0, half)]


def check_activation(activation: str) -> None:
    if activation not in GATES:
        raise ValueError(f"activation must be one of {', '.join(GATES)}, not {activation!r}")


def check_halves(x: AnyTensor, activation: str) -> None:
    check_activation(activation)
    expect("the input", x, FLOATS, None)
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"the last dimension holds gates and values, so it must be even; found {tuple(x.shape)}")


def _activate(gate: torch.Tensor, activation: str) -> torch.Tensor:
    if activation in _APPROXIMATIONS:
        return torch.ops.aten.gelu(gate, approximate=_APPROXIMATIONS[activation])
    return getattr(torch.ops.aten, activation)(gate)


def _wide_halves(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return x.to(opmath(x.dtype)).unflatten(-1, (2, x.shape[-1] // 2)).unbind(-2)


def glu_in_torch(x: torch.Tensor, activation: str) -> torch.Tensor:
    gate, value = _wide_halves(x)
    return x.new_empty(gate.shape).copy_(_activate(gate, activation) * value)


@checked_op(
    "act_and_mul(Tensor x, str activation) -> Tensor", check_halves, glu_in_torch, differentiable=True, comparable=True
)
def act_and_mul(plan: Builder, x: Tensor, activation: str) -> Tensor:
    gate, value = halves(x)
    result = plan.output(gate.shape, x.dtype)
    pointwise.apply(plan, pointwise.typed(GATES[activation], 2, opmath(x.dtype)), [result], [gate, value])
    return result


def _check_backward(grad: AnyTensor, x: AnyTensor, activation: str) -> None:
    check_halves(x, activation)
    expect("the gradient", grad, [x.dtype], (*x.shape[:-1], x.shape[-1] // 2))


def _backward_in_torch(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    (gate, value), aten = _wide_halves(x), torch.ops.aten
    if activation in _APPROXIMATIONS:
        grad_gate = aten.gelu_backward(grad * value, gate, approximate=_APPROXIMATIONS[activation])
    elif activation == "silu":
        grad_gate = aten.silu_backward(grad * value, gate)
    else:
        grad_gate = aten.threshold_backward(grad * value, gate, 0)
    return x.new_empty(x.shape).copy_(torch.cat([grad_gate, grad * _activate(gate, activation)], -1))


@checked_op(
    "act_and_mul_backward(Tensor grad, Tensor x, str activation) -> Tensor",
    _check_backward,
    _backward_in_torch,
    comparable=True,
)
def act_and_mul_backward(plan: Builder, grad: Tensor, x: Tensor, activation: str) -> Tensor:
    result = plan.output(x.shape, x.dtype)
    functor = pointwise.typed(glu_backward, 3, opmath(x.dtype), activation)
    pointwise.apply(plan, functor, halves(result), [grad, *halves(x)])
    return result


def _check_clamped(out: AnyTensor, gate: AnyTensor, value: AnyTensor, _limit: object) -> None:
    expect("the gate", gate, FLOATS, None)
    expect("the value", value, [gate.dtype], gate.shape)
    expect("out", out, FLOATS, gate.shape)


def _clamped_in_torch(out: torch.Tensor, gate: torch.Tensor, value: torch.Tensor, limit: float) -> None:
    gate, value = gate.to(opmath(gate.dtype)), value.to(opmath(gate.dtype))
    out.copy_(torch.ops.aten.silu(gate.clamp(max=limit)) * value.clamp(-limit, limit))


@checked_op(
    "clamped_swiglu_(Tensor(a!) out, Tensor gate, Tensor value, float limit) -> ()",
    _check_clamped,
    _clamped_in_torch,
    checks_aliases=True,
    comparable=True,
)
def clamped_swiglu_(plan: Builder, out: Tensor, gate: Tensor, value: Tensor, limit: Number) -> None:
    pointwise.check_overlap(out, [gate, value])
    pointwise.apply(plan, pointwise.typed(clamped_swiglu, 3, opmath(gate.dtype)), [out], [gate, value, limit])

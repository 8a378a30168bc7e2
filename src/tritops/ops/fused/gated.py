"""An activation of one tensor times another, as in a gated MLP."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Function, Tile, Tuple
from tritops.engines.layout import strides_like
from tritops.ops.elementwise.activations import gelu, gelu_backward, silu, silu_backward
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import layer_op

ACTIVATIONS = ("silu", "none", "tanh")  # The last two are GELU's approximations.


@triton.jit
def gated(gate: Tile, value: Tile, ACTIVATION: tl.constexpr) -> Tile:
    if ACTIVATION == "silu":
        activated = silu(gate)
    else:
        activated = gelu(gate, ACTIVATION)
    return activated * value


@triton.jit
def gated_backward(grad: Tile, gate: Tile, value: Tile, ACTIVATION: tl.constexpr) -> Tuple:
    """The gradients of the gate and of the value."""
    if ACTIVATION == "silu":
        grad_gate = silu_backward(grad * value, gate)
    else:
        grad_gate = gelu_backward(grad * value, gate, ACTIVATION)
    return grad_gate, gated(gate, grad, ACTIVATION)


def _gated_in_torch(gate: torch.Tensor, value: torch.Tensor, activation: str) -> torch.Tensor:
    if gate.dtype not in FLOATS or (value.dtype, value.shape) != (gate.dtype, gate.shape):
        found = " and ".join(f"{x.dtype} {list(x.shape)}" for x in (gate, value))
        raise TypeError(f"a gated activation takes floating-point tensors of one shape and dtype, not {found}")
    wide, aten = gate.to(opmath(gate.dtype)), torch.ops.aten
    activated = aten.silu(wide) if activation == "silu" else aten.gelu(wide, approximate=activation)
    return torch.empty_like(gate).copy_(activated * value)


def _gated_backward_in_torch(
    grad: torch.Tensor, gate: torch.Tensor, value: torch.Tensor, activation: str
) -> tuple[torch.Tensor, torch.Tensor]:
    grad_activated, wide = grad.to(opmath(gate.dtype)) * value, gate.to(opmath(gate.dtype))
    if activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad_activated, wide)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad_activated, wide, approximate=activation)
    return torch.empty_like(gate).copy_(grad_gate), _gated_in_torch(gate, grad, activation)


def _apply(plan: Builder, formula: Function, outputs: int, inputs: list[Tensor], activation: str) -> list[Tensor]:
    """The inputs end with the gate and the value. The results are laid out like the gate."""
    *_, gate, _ = inputs
    require(gate.dtype in FLOATS and activation in ACTIVATIONS)
    require(all((x.dtype, x.shape) == (gate.dtype, gate.shape) for x in inputs))
    results = [plan.output(gate.shape, gate.dtype, strides_like(gate)) for _ in range(outputs)]
    pointwise.apply(plan, pointwise.typed(formula, len(inputs), opmath(gate.dtype), activation), results, inputs)
    return results


@layer_op("gated(Tensor gate, Tensor value, str activation) -> Tensor", _gated_in_torch, differentiable=True)
def forward(plan: Builder, gate: Tensor, value: Tensor, activation: str) -> Tensor:
    return _apply(plan, gated, 1, [gate, value], activation)[0]


@layer_op(
    "gated_backward(Tensor grad, Tensor gate, Tensor value, str activation) -> (Tensor, Tensor)",
    _gated_backward_in_torch,
)
def backward(plan: Builder, grad: Tensor, gate: Tensor, value: Tensor, activation: str) -> list[Tensor]:
    return _apply(plan, gated_backward, 2, [grad, gate, value], activation)

"""The stand-ins. Each is mixed into a stock class, and so has that one's attributes."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tritops import fused
from tritops.fused.rules import autocast_dtype
from tritops.patching.classes import Patched, can_fuse
from tritops.patching.logits import defer
from tritops.runtime.torch_private import is_observed, is_transforming

LARGE_LOGITS = 1 << 29  # With their gradient, 2 GiB in half precision.
LARGE_NORM = 10**7  # With smaller activations the host bounds a step, and a gradient written in Python slows that.
ROTARY = "apply_rotary_pos_emb"
_gelu_tanh_and_mul = functools.partial(fused.gelu_and_mul, approximate="tanh")
GATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SiLU": fused.silu_and_mul,
    "SiLUActivation": fused.silu_and_mul,
    "GELUActivation": fused.gelu_and_mul,
    "GELUTanh": _gelu_tanh_and_mul,
    "NewGELUActivation": _gelu_tanh_and_mul,
}


class RMSNorm(Patched):
    weight: Tensor
    variance_epsilon: float
    feeds_products = False  # If so, autocast's dtype is all that its result is ever used in.

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = hidden_states, self.weight
        if not can_fuse(x, weight):
            return super().forward(x)
        dtype = (self.feeds_products and autocast_dtype(x)) or torch.promote_types(x.dtype, weight.dtype)
        return fused.rms_norm(x, weight.shape, weight, self.variance_epsilon, out_dtype=dtype)


class InnerRMSNorm(RMSNorm):
    feeds_products = True


class InnerLayerNorm(Patched):
    def forward(self: Any, input: Tensor) -> Tensor:
        """PyTorch's op is one kernel already, so all that there is to save is autocast's cast of the result."""
        weight, bias, worthwhile = self.weight, self.bias, input.numel() >= LARGE_NORM or not torch.is_grad_enabled()
        if not (worthwhile and (dtype := autocast_dtype(input)) and can_fuse(input, weight, bias)):
            return nn.functional.layer_norm(input, self.normalized_shape, weight, bias, self.eps)
        return fused.layer_norm(input, self.normalized_shape, weight, bias, self.eps, out_dtype=dtype)


class TanhGELU(Patched):
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.gelu(input, approximate="tanh")


class GatedMLP(Patched):
    @classmethod
    def refusal(cls, module: nn.Module) -> str | None:
        name = type(module.act_fn).__name__
        return None if name in GATES else f"no kernel gates with {name}"

    def forward(self: Any, x: Tensor) -> Tensor:
        gate, value, activation = self.gate_proj(x), self.up_proj(x), self.act_fn
        gated = can_fuse(gate, value) and not is_observed(activation) and GATES.get(type(activation).__name__)
        return self.down_proj(gated(gate, value) if gated else activation(gate) * value)


def _with_global(function: Any, name: str, value: object) -> Any:
    """A copy of a function, and of the decorators around it, in which one global has another value."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        scope, cells = {**function.__globals__, name: value}, function.__closure__
    else:
        replaced = types.CellType(_with_global(inner, name, value))
        scope = function.__globals__
        cells = tuple(replaced if cell.cell_contents is inner else cell for cell in function.__closure__ or ())
    twin = types.FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


class RotaryAttention(Patched):
    """It runs the stock code, whose handling of caches differs from release to release, around our rotary embedding."""

    def __init_subclass__(cls: Any) -> None:
        forward = cls.stock.forward
        stock = inspect.unwrap(forward).__globals__[ROTARY]

        def rotary(q: Tensor, k: Tensor, *rest: Any, **named: Any) -> Any:
            return (fused.rotary_embedding if can_fuse(q, k) else stock)(q, k, *rest, **named)

        cls._fused_forward = _with_global(forward, ROTARY, rotary)

    @classmethod
    def refusal(cls, module: nn.Module) -> str | None:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        return None if code and ROTARY in code.co_names else f"its forward does not call {ROTARY}"

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (super().forward if is_transforming() else self._fused_forward)(*args, **kwargs)


class DeferringHead(Patched):
    weight: Tensor
    bias: Tensor | None

    def is_worth_deferring(self, tokens: int) -> bool:
        return True

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        learning = self.training and torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad)
        if learning and can_fuse(input, weight, bias) and not is_observed(self):
            if input.ndim > 1 and self.is_worth_deferring(input.shape[:-1].numel()):
                return defer(input, weight, bias)
        return nn.functional.linear(input, weight, bias)


class LargeDeferringHead(DeferringHead):
    def is_worth_deferring(self, tokens: int) -> bool:
        """It costs a fourth matrix product, and a copy of the weight, which the logits must outweigh."""
        words, width = self.weight.shape
        return tokens > width and tokens * words >= LARGE_LOGITS

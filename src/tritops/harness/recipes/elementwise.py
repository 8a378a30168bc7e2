"""Pointwise ops, copies and dropout."""

import functools
import math

import torch
from torch import Tensor

from tritops.harness.cases.recipe import Inputs, NamedArguments, add, recipe
from tritops.harness.conformance.accuracy import epsilon
from tritops.harness.conformance.agreement import MAX_SIGMAS, Arguments, Run, expect, tensors_in
from tritops.runtime.dtypes import opmath

add("bitwise_*", dtypes=(torch.int32,))
add("copy_", "zero_", unread=("self",))
add("fill_", fit=lambda make: {"value": make.single(1, make.dtype)}, unread=("self",))
add("masked_fill", "masked_fill_", fit=lambda make: {"value": make.single(1, make.dtype)})
add("cat", fit=lambda make: {"tensors": [make.values(*make.shape), make.values(*make.shape)]})


def _cancelled_tail(arguments: Arguments, result: Tensor) -> Tensor:
    """PyTorch's gate is `1 + erf` or `1 + tanh`, which in the left tail keeps only the rounding error of the 1."""
    args, _ = arguments
    x, *others = (x.to(result.device, opmath(result.dtype)).abs() for x in tensors_in(args)[::-1])
    return 2 * epsilon(result.dtype) * (others[0] * (1 + x.clamp(max=6) ** 3 / 8) if others else x.clamp(max=9))


def cancelled_gate(arguments: Arguments, result: Tensor) -> Tensor | float:
    """The same tail, times the other operands of a gated activation or of its backward."""
    (*grads, gate, value, activation), _ = arguments
    if activation == "silu":
        return 0
    tail = _cancelled_tail(((gate,), {}), result)
    if not grads:
        return tail * value.abs().to(tail)
    return tail * grads[0].abs().to(tail) + _cancelled_tail(((grads[0] * value, gate), {}), result)


add("gelu", "gelu_", "gelu_backward", slack=_cancelled_tail)
add("gated", "gated_backward", slack=cancelled_gate)


@recipe("_to_copy", entries=("double",))
def cast(make: Inputs) -> NamedArguments:
    return {"dtype": torch.float16 if make.dtype is torch.float32 else torch.float32}


def _cancelled_start(arguments: Arguments, result: Tensor) -> Tensor:
    return 4 * epsilon(result.dtype) * result[:1].abs().to(opmath(result.dtype))


@recipe("arange", slack=_cancelled_start)
def arange(make: Inputs) -> NamedArguments:
    return {"end": math.prod(make.shape), "dtype": make.dtype, "device": torch.device(make.device)}


def _with_our_mask(ours: Run, stock: Run, p_keeps: bool = False) -> Run:
    """PyTorch's dropout as it would be with our mask, once that mask is known to keep its share of the elements."""
    (x, p, *_), _ = stock.arguments
    (result, kept), (_, mask), share = stock.result, ours.result, p if p_keeps else 1 - p
    spread = MAX_SIGMAS * (math.sqrt(mask.numel() * p * (1 - p)) + 1)
    expect(abs(mask.sum().item() - share * mask.numel()) <= spread, f"the mask keeps another share than {share}")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return stock._replace(result=(result.copy_(wide * kept.copy_(mask) / share), kept))


add("native_dropout", reconcile=_with_our_mask)
add("_fused_dropout", fit=lambda make: {"p": 0.9}, reconcile=functools.partial(_with_our_mask, p_keeps=True))
add("native_dropout_backward", entries=("native_dropout_backward",))

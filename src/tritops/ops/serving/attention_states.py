"""Merges two results of attention over different keys into the result over both.

A side that saw no key has a log-sum-exp of minus infinity, or of plus infinity if FlashAttention 2 made it. Its result
then counts for nothing, whatever it holds.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import INFINITY, Tile, Tuple
from tritops.engines.reduction.combiners import shift_of
from tritops.ops.fused.attention import DTYPES
from tritops.ops.serving.checks import AnyTensor, check_devices, check_dtype, check_shape, check_written, require_valid
from tritops.runtime.dtypes import FLOATS
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import custom_op, register_fake


@triton.jit
def _weights(prefix_lse: Tile, suffix_lse: Tile) -> Tuple:
    prefix_lse = tl.where(prefix_lse == INFINITY, -INFINITY, prefix_lse)
    suffix_lse = tl.where(suffix_lse == INFINITY, -INFINITY, suffix_lse)
    shift = shift_of(tl.maximum(prefix_lse, suffix_lse))
    return tl.exp(prefix_lse - shift), tl.exp(suffix_lse - shift), shift


@triton.jit
def merged_output(prefix: Tile, prefix_lse: Tile, suffix: Tile, suffix_lse: Tile) -> Tile:
    prefix_weight, suffix_weight, _ = _weights(prefix_lse, suffix_lse)
    prefix, suffix = tl.where(prefix_weight == 0, 0, prefix), tl.where(suffix_weight == 0, 0, suffix)
    total = prefix_weight + suffix_weight
    return (prefix * prefix_weight + suffix * suffix_weight) * (1 / tl.where(total == 0, 1, total))


@triton.jit
def merged_lse(prefix_lse: Tile, suffix_lse: Tile) -> Tile:
    prefix_weight, suffix_weight, shift = _weights(prefix_lse, suffix_lse)
    return tl.log(prefix_weight + suffix_weight) + shift


def _check(
    output: AnyTensor,
    prefix: AnyTensor,
    prefix_lse: AnyTensor,
    suffix: AnyTensor,
    suffix_lse: AnyTensor,
    output_lse: AnyTensor | None,
) -> None:
    check_dtype("output", output, FLOATS)
    check_shape("output", output, ["tokens", "heads", "width"])
    for name, x in ("prefix_output", prefix), ("suffix_output", suffix):
        check_dtype(name, x, [output.dtype])
        check_shape(name, x, output.shape)
    for name, x in ("prefix_lse", prefix_lse), ("suffix_lse", suffix_lse), ("output_lse", output_lse):
        check_dtype(name, x, [torch.promote_types(output.dtype, torch.float32)])
        check_shape(name, x, output.shape[1::-1])
    check_written("output", output)
    check_written("output_lse", output_lse)


def _fake(*arguments: Any) -> None:
    check_devices(*arguments)
    _check(*arguments)


def _in_torch(*arguments: Any) -> None:
    _fake(*arguments)
    output, prefix, prefix_lse, suffix, suffix_lse, output_lse = arguments
    sides = torch.stack([prefix_lse, suffix_lse])
    sides = sides.where(sides != math.inf, -math.inf)
    lse = sides.logsumexp(0)
    weights = sides.softmax(0).where(lse != -math.inf, 0).mT[..., None]
    output.copy_((torch.stack([prefix, suffix]).where(weights != 0, 0) * weights).sum(0))
    if output_lse is not None:
        output_lse.copy_(lse)


@custom_op(
    "merge_attn_states(Tensor(a!) output, Tensor prefix_output, Tensor prefix_lse, Tensor suffix_output,"
    " Tensor suffix_lse, Tensor(b!)? output_lse) -> ()",
    _in_torch,
    comparable=True,
    checks_aliases=True,
)
def merge_attn_states(plan: Builder, *arguments: Any) -> None:
    """Either output may be one of the inputs, so the log-sum-exp is written last."""
    require_valid(_check, *arguments)
    output, prefix, prefix_lse, suffix, suffix_lse, output_lse = arguments
    require(output.dtype in DTYPES, "unsupported dtype")
    written: list[Tensor] = [x for x in (output, output_lse) if x]
    for x in written:
        pointwise.check_overlap(x, arguments)
    prefix_term, suffix_term = (x.permute([1, 0]).unsqueeze(2) for x in (prefix_lse, suffix_lse))
    inputs = [prefix, prefix_term, suffix, suffix_term]
    pointwise.apply(plan, pointwise.typed(merged_output, 4, torch.float32), [output], inputs)
    if output_lse:
        pointwise.apply(plan, pointwise.typed(merged_lse, 2, torch.float32), [output_lse], [prefix_lse, suffix_lse])
    plan.bump(written)


register_fake("merge_attn_states", _fake)

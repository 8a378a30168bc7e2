"""GradScaler's unscale on a few persistent programs, each of which writes the flag at most once."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.multi_tensor import find_chunk, follow
from tritops.engines.language import TYPES, Mask, Pointer, Scalar, Tile, kernel, store, widen
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder, pointer
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import Planner

PROGRAMS_PER_CORE = 4
EXPONENT_MASKS = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80, torch.float32: 0x7F800000}


@triton.jit
def _unscale(address: Pointer, mask: Mask, factor: Scalar, EXPONENT: tl.constexpr) -> Tile:
    """Unscale in place, and return the inputs' exponent bits, which are all ones only for an infinity or a NaN."""
    if mask is None:
        x = tl.load(address)
    else:
        x = tl.load(address, mask, other=0)
    store(address, widen(x) * factor, mask)
    if x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True)
    else:
        bits = x.to(tl.int16, bitcast=True).to(tl.int32)
    return bits & EXPONENT


@kernel
def unscale_by_exponent(
    layout: Pointer,
    addresses: Pointer,
    members: Scalar,
    chunks: Scalar,
    found_inf: Pointer,
    inverse_scale: Pointer,
    DTYPE: tl.constexpr,
    EXPONENT: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes every n-th chunk of the list, reads it once, and keeps the highest exponent that it has seen."""
    factor, highest = tl.load(inverse_scale), tl.zeros((CHUNK,), tl.int32)
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        member, start, size = find_chunk(layout, members, chunk, CHUNK)
        index = start + tl.arange(0, CHUNK)
        if (start + CHUNK <= size) & (tl.load(addresses + member) % 16 == 0):
            exponents = _unscale(follow(addresses + member, DTYPE, True) + index, None, factor, EXPONENT)
        else:
            exponents = _unscale(follow(addresses + member, DTYPE, False) + index, index < size, factor, EXPONENT)
        highest = tl.maximum(highest, exponents)
    tl.store(found_inf, 1, tl.max(highest) == EXPONENT)


def _launch(plan: Builder, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    dtype, first = grads[0].dtype, multi_tensor.first_chunks(plan, grads)
    require(dtype in EXPONENT_MASKS and all(grad.is_dense() for grad in grads), "not dense fp16, bf16 or fp32")
    if chunks := first[-1]:
        plan.launch(
            unscale_by_exponent,
            min(chunks, plan.device.cores * PROGRAMS_PER_CORE),
            multi_tensor.layout_table(plan, grads, first),
            plan.table(arguments=map(pointer, grads)),
            len(grads),
            chunks,
            found_inf,
            inverse_scale,
            DTYPE=TYPES[dtype],
            EXPONENT=EXPONENT_MASKS[dtype],
            CHUNK=multi_tensor.chunk_size(plan),
        )


def specialist(generic: Planner, plan: Builder, grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    generic(plan, grads, found_inf, inverse_scale, each=_launch)

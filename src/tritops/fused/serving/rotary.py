"""The rotary embedding as inference engines call it, with tables of angles and each token's position."""

from __future__ import annotations

import torch
from torch import Tensor

from tritops.fused.serving.inference import call
from tritops.ops.serving.rotary import check


def _are_neighbours(q: Tensor, k: Tensor) -> bool:
    """Whether the heads of `k` go on from those of `q`."""
    follows = k.storage_offset() == q.storage_offset() + q.shape[-2] * q.stride(-2)
    return follows and q.stride() == k.stride() and q.dtype is k.dtype


def apply_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    rotary_interleaved: bool = False,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """Rotate each pair of features by its angle at the token's position. A position outside the tables gives NaN.

    Args:
        q, k: (..., heads, width), which may differ in their heads.
        cos, sin: (positions, width / 2).
        position_ids: (...). Without them the tensors are (batch, positions, heads, width), and count from 0.
        rotary_interleaved: A pair is two neighbours, as in GPT-J, and not one feature from each half, as in NeoX.
    """
    angles = cos, sin, position_ids, rotary_interleaved
    if not inplace:
        return call("rotary_pos_emb", q, k, *angles)
    is_traced = torch.compiler.is_compiling()
    if not is_traced and q.untyped_storage() is not k.untyped_storage():
        call("rotary_pos_emb_", q, k, *angles)
        return q, k
    # Slices of one projection lie within each other's span, and no plan may write two such arguments.
    check(q, k, *angles)
    if not is_traced and _are_neighbours(q, k):
        heads = [q.as_strided((*q.shape[:-2], q.shape[-2] + k.shape[-2], q.shape[-1]), q.stride())]
    else:
        heads = [q] if q is k else [q, k]
    for x in heads:
        call("rotary_pos_emb_", x, None, *angles)
    return q, k

"""The rotary embedding with tables of angles, which have a row for each position and a column for each pair."""

from __future__ import annotations

from typing import Any

import torch

from tritops.engines.elementwise import rotation
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, AnyTensor, checked_op, expect
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

ANGLES = "Tensor cos, Tensor sin, Tensor? positions, bool interleaved"


def check(
    q: AnyTensor, k: AnyTensor | None, cos: AnyTensor, sin: AnyTensor, positions: AnyTensor | None, _: bool
) -> None:
    if q.ndim < 3 or (positions is None and q.ndim != 4):
        shapes = "(batch, positions, heads, width), or with position_ids (..., heads, width)"
        raise ValueError(f"q must be {shapes}, not {tuple(q.shape)}")
    tokens = q.shape[:-2]
    expect("cos", cos, ACTIVATION_DTYPES, ("positions", "width / 2"))
    expect("sin", sin, ACTIVATION_DTYPES, cos.shape)
    for name, x in ("q", q), ("k", k):
        expect(name, x, ACTIVATION_DTYPES, (*tokens, "heads", 2 * cos.shape[1]))
    expect("position_ids", positions, INDICES, tokens)
    if positions is None and tokens[-1] > cos.shape[0]:
        raise ValueError(f"q has {tokens[-1]} positions, but cos and sin have only {cos.shape[0]}")


def _rotated(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, positions: torch.Tensor | None, interleaved: bool
) -> torch.Tensor:
    length, pairs = cos.shape
    positions = torch.arange(x.shape[1], device=x.device) if positions is None else positions
    rows = positions.where((positions >= 0) & (positions < length), length)
    cos, sin = (torch.nn.functional.pad(t.float(), (0, 0, 0, 1), value=torch.nan)[rows, None] for t in (cos, sin))
    side, sizes = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = x.float().unflatten(-1, sizes).unbind(side)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], side)
    return x.new_empty(x.shape).copy_(rotated.flatten(-2))


def _in_torch(q: torch.Tensor, k: torch.Tensor, *angles: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _rotated(q, *angles), _rotated(k, *angles)


def _in_place_in_torch(q: torch.Tensor, k: torch.Tensor | None, *angles: Any) -> None:
    for x, rotated in [(x, _rotated(x, *angles)) for x in (q, k) if x is not None]:
        x.copy_(rotated)


@checked_op(f"rotary_pos_emb(Tensor q, Tensor k, {ANGLES}) -> (Tensor, Tensor)", check, _in_torch)
def rotary_pos_emb(plan: Builder, q: Tensor, k: Tensor, *angles: Any) -> list[Tensor]:
    results = [plan.output(x.shape, x.dtype) for x in (q, k)]
    rotation.rotate(plan, results, [q, k], *angles)
    return results


@checked_op(f"rotary_pos_emb_(Tensor(a!) q, Tensor(b!)? k, {ANGLES}) -> ()", check, _in_place_in_torch)
def rotary_pos_emb_(plan: Builder, q: Tensor, k: Tensor | None, *angles: Any) -> None:
    heads = [q, k] if k else [q]
    rotation.rotate(plan, heads, heads, *angles)

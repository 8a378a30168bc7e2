"""From logits to tokens: repetition penalties, top-k and top-p masks, and a draw."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import INFINITY, Mask, Tile, divide
from tritops.engines.sort import nucleus
from tritops.ops.fused.routing import INDICES
from tritops.ops.serving.declaration import ACTIVATION_DTYPES, AnyTensor, checked_op, expect
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor


@triton.jit
def penalize(logit: Tile, in_prompt: Mask, in_output: Mask, penalty: Tile) -> Tile:
    return tl.where(in_prompt | in_output, tl.where(logit > 0, divide(logit, penalty), logit * penalty), logit)


@triton.jit
def keep_from(logit: Tile, floor: Tile) -> Tile:
    return tl.where(logit >= floor, logit, -INFINITY)


def _check_penalties(logits: AnyTensor, in_prompt: AnyTensor, in_output: AnyTensor, penalties: AnyTensor) -> None:
    expect("logits", logits, ACTIVATION_DTYPES, ("sequences", "vocabulary"))
    expect("prompt_mask", in_prompt, [torch.bool], logits.shape)
    expect("output_mask", in_output, [torch.bool], logits.shape)
    expect("repetition_penalties", penalties, ACTIVATION_DTYPES, logits.shape[:1])


def _penalize_in_torch(
    logits: torch.Tensor, in_prompt: torch.Tensor, in_output: torch.Tensor, penalties: torch.Tensor
) -> None:
    x, factors = logits.float(), penalties.float()[:, None].where(in_prompt | in_output, 1)
    logits.copy_(torch.where(x > 0, x / factors, x * factors))


@checked_op(
    "repetition_penalties_(Tensor(a!) logits, Tensor in_prompt, Tensor in_output, Tensor penalties) -> ()",
    _check_penalties,
    _penalize_in_torch,
)
def repetition_penalties_(
    plan: Builder, logits: Tensor, in_prompt: Tensor, in_output: Tensor, penalties: Tensor
) -> None:
    dtypes = torch.float32, torch.bool, torch.bool, torch.float32
    inputs = [logits, in_prompt, in_output, penalties.unsqueeze(1)]
    pointwise.apply(plan, pointwise.Functor(penalize, dtypes, dtypes), [logits], inputs)


def _check(logits: AnyTensor, k: AnyTensor | None, p: AnyTensor | None, uniform: AnyTensor | None = None) -> None:
    expect("logits", logits, ACTIVATION_DTYPES, ("sequences", "vocabulary"))
    expect("k", k, INDICES, logits.shape[:1])
    expect("p", p, ACTIVATION_DTYPES, logits.shape[:1])
    expect("uniform", uniform, [torch.float32], logits.shape[:1])
    if not logits.shape[1]:
        raise ValueError("the vocabulary cannot be empty")


def _mass(x: torch.Tensor) -> torch.Tensor:
    largest = x.amax(1, keepdim=True)
    return (x - largest).where(x != largest, 0).exp().where(x > -torch.inf, 0)


def _masked(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> torch.Tensor:
    x, width = logits.float().nan_to_num(-torch.inf, torch.inf, -torch.inf), logits.shape[1]
    ordered = x.sort(1, descending=True).values
    floor = ordered[:, -1:]
    if k is not None:
        floor = ordered.gather(1, k.long().where((k > 0) & (k < width), width)[:, None] - 1)
    if p is not None:
        reached = _mass(ordered.where(ordered >= floor, -torch.inf)).cumsum(1)
        last = (reached < p.float()[:, None] * reached[:, -1:]).sum(1, keepdim=True).clamp(max=width - 1)
        floor = ordered.gather(1, last).where(p[:, None] < 1, floor)
    return x.where(x >= floor, -torch.inf)


def _mask_in_torch(logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None) -> None:
    logits.copy_(_masked(logits, k, p))


@checked_op("top_k_top_p_(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()", _check, _mask_in_torch)
def top_k_top_p_(plan: Builder, logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    floors, dtypes = plan.empty(logits.shape[:1], torch.float32), (torch.float32, torch.float32)
    nucleus.apply(plan, floors, logits, k, p, None)
    pointwise.apply(plan, pointwise.Functor(keep_from, dtypes, dtypes), [logits], [logits, floors.unsqueeze(1)])


def _sample_in_torch(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None, uniform: torch.Tensor
) -> torch.Tensor:
    mass = _mass(_masked(logits, k, p))
    reached = mass.cumsum(1)
    eligible = (mass > 0) & (reached - mass <= uniform[:, None] * reached[:, -1:])
    return (eligible * torch.arange(logits.shape[1], device=logits.device)).amax(1)


@checked_op(
    "top_k_top_p_sample(Tensor logits, Tensor? k, Tensor? p, Tensor uniform) -> Tensor", _check, _sample_in_torch
)
def top_k_top_p_sample(plan: Builder, logits: Tensor, k: Tensor | None, p: Tensor | None, uniform: Tensor) -> Tensor:
    tokens = plan.output(logits.shape[:1], torch.int64)
    nucleus.apply(plan, tokens, logits, k, p, uniform)
    return tokens

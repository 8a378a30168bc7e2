"""Muon: momentum, orthogonalised by Newton-Schulz, with matrices of one shape taken together."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritops.optim import shards
from tritops.optim.base import Fused
from tritops.optim.checkpoints import Group, State, are_numbers
from tritops.optim.optimizers import newton_schulz
from tritops.optim.stepping import Lists, StepInputs
from tritops.runtime import torch_private

BATCH_ELEMENTS = 1 << 26  # 128 MiB in bf16. A step holds at most five buffers of a batch's size.

_MOMENTUM_BUFFER = "momentum_buffer"


class Batch(NamedTuple):
    """Matrices of one shape, followed by those of its transpose."""

    members: list[int]  # Their places in the bucket.
    ratios: list[float]  # Of each one's learning rate to the group's.

    def pick(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return list(map(tensors.__getitem__, self.members)) if len(tensors) else []


def _lr_ratio(shape: torch.Size, adjust_lr_fn: str | None) -> float:
    rows, columns = shape
    if adjust_lr_fn in (None, "original"):
        return math.sqrt(max(1, rows / columns))
    return 0.2 * math.sqrt(max(rows, columns)) if adjust_lr_fn == "match_rms_adamw" else 1.0


@functools.lru_cache(256)
def _batches(shapes: tuple[torch.Size, ...], adjust_lr_fn: str | None, limit: int) -> list[Batch]:
    """Each has at most `limit` elements, or one matrix. Empty matrices are left out."""
    by_sides: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index in sorted(range(len(shapes)), key=shapes.__getitem__):
        if shapes[index].numel():
            by_sides[min(shapes[index]), max(shapes[index])].append(index)
    batches = []
    for (short, long), alike in by_sides.items():
        parts = math.ceil(len(alike) / max(limit // (short * long), 1))
        for part in range(parts):  # Of equal lengths, so that the last fills the chip too.
            members = alike[part * len(alike) // parts : (part + 1) * len(alike) // parts]
            batches.append(Batch(members, [_lr_ratio(shapes[index], adjust_lr_fn) for index in members]))
    return batches


def _gathered(stacks: list[Tensor], owners: list[Any]) -> list[Tensor]:
    """From this rank's parts of the directions, the whole ones in stacks like those of plain parameters."""
    by_shape = defaultdict(list)
    for part, param in zip(chain.from_iterable(stacks), owners, strict=True):
        layout = {"shape": param.shape, "stride": (param.shape[1], 1)}
        direction = type(param).from_local(part, param.device_mesh, param.placements, **layout)
        by_shape[param.shape].append(direction.full_tensor())
    return [torch.stack(wholes) for wholes in by_shape.values()]


def _sharded(stacks: list[Tensor], owners: list[Any]) -> list[Tensor]:
    """This rank's part of each whole direction, as a stack of one. It takes no communication."""
    return [
        shards.local(type(param).from_local(whole, param.device_mesh), param).unsqueeze(0)
        for whole, param in zip(chain.from_iterable(stacks), owners, strict=True)
    ]


def _check_settings(group: Group) -> None:
    if not isinstance(steps := group["ns_steps"], int) or steps >= 100:
        raise ValueError(f"ns_steps must be an integer less than 100, not {steps!r}")
    if not are_numbers(coefficients := group["ns_coefficients"], 3):
        raise ValueError(f"ns_coefficients must be exactly 3 values, not {coefficients!r}")


class Muon(Fused, torch.optim.Muon):
    """`torch.optim.Muon` with `max_grad_norm`, `master_weights` and `moment_dtype`."""

    _required = ("lr", "weight_decay", "momentum", "nesterov", "ns_coefficients", "eps", "ns_steps", "adjust_lr_fn")

    def _moment_keys(self, group: Group) -> tuple[str, ...]:
        _check_settings(group)  # A step asks this of every group before it writes any.
        return (_MOMENTUM_BUFFER,)

    def _steps_taken(self, state: State, group: Group) -> Tensor | float | None:
        return state.get("step", 0)  # torch.optim's Muon counts no steps. Ours only seed stochastic rounding.

    def _saved_moments(self, saved: State, group: Group) -> tuple[str, ...]:
        return (_MOMENTUM_BUFFER,) if _MOMENTUM_BUFFER in saved else ()

    def _restore_group(self, saved: Group) -> Group:
        _check_settings(saved)
        return super()._restore_group(saved)

    def _check_param(self, param: Tensor, group: Group) -> None:
        if param.ndim != 2:
            raise ValueError(f"Muon only supports 2D parameters, not one of shape {tuple(param.shape)}")

    def _update(self, ops: ModuleType, group: Group, lists: Lists, inputs: StepInputs) -> tuple[Tensor, ...]:
        """The workspace is bounded because each batch goes through the whole update before the next begins."""
        iteration = [*map(float, group["ns_coefficients"])], group["ns_steps"], float(group["eps"])
        momentum, weight_decay = float(group["momentum"]), float(group["weight_decay"])
        owners = lists.bucket.params if lists.bucket.placement.mesh is not None else None
        shapes = tuple(map(attrgetter("shape"), lists.bucket.params))
        batches = _batches(shapes, group["adjust_lr_fn"], BATCH_ELEMENTS)
        checks = inputs.measured, inputs.scale, inputs.found_inf, inputs.check, inputs.max_norm
        tensors = lists.params, lists.grads, lists.masters, lists.steps, *lists.moments
        norm, skipped, overflow, factor = ops.optim_muon_begin_.default(*tensors, *checks)
        seeds = lists.steps if self.moment_dtype is torch.bfloat16 else []
        with torch_private.as_traced():  # Autocast must not take the iteration out of bf16.
            for batch in batches:
                read = map(batch.pick, (lists.grads, *lists.moments, seeds))
                stacks = ops.optim_muon_momentum_.default(*read, factor, skipped, momentum, bool(group["nesterov"]))
                if owners:
                    stacks = _gathered(stacks, batch.pick(owners))
                stacks = newton_schulz.orthogonalise(ops, stacks, *iteration)
                if owners:
                    stacks = _sharded(stacks, batch.pick(owners))
                rates = batch.ratios, skipped, inputs.lr_tensor, inputs.lr, weight_decay
                ops.optim_muon_descend_.default(batch.pick(lists.params), batch.pick(lists.masters), stacks, *rates)
        return norm, skipped, overflow

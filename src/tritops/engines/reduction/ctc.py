"""Connectionist temporal classification (Graves et al., 2006), by the forward-backward algorithm in log space.

A sequence's states are its labels with a blank before, between and after them. Alpha sums the paths that reach a
state at a time, and beta those that go on from there. Both count the state's own probability.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tritops.engines.indexing.gather import assert_in_bounds
from tritops.engines.language import INFINITY, Mask, Pointer, Scalar, Tile, Tuple, kernel, larger, program_id, unravel
from tritops.engines.layout import ceil_div, power_of_two
from tritops.engines.reduction.combiners import shift_of
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

MAX_STATES = 4096  # One program holds them all in registers.
MIN_BLOCK = 128
WORDS = tl.constexpr(3)


class Batch(NamedTuple):
    """The tensors are contiguous."""

    log_probs: Pointer  # By time, sequence and class.
    labels: Pointer
    table: Pointer  # WORDS for each sequence: its steps, its number of labels, and where those start.
    size: Scalar
    steps: Scalar  # This and the next are the sides of each sequence's alphas.
    states: Scalar
    classes: Scalar
    blank: Scalar


@triton.jit
def _lengths(batch: Batch, sequence: Scalar) -> Tuple:
    """A sequence's steps and states."""
    steps, labels = tl.load(batch.table + WORDS * sequence), tl.load(batch.table + WORDS * sequence + 1)
    return steps.to(tl.int32), 2 * labels.to(tl.int32) + 1


@triton.jit
def _class_of(batch: Batch, sequence: Scalar, state: Tile, mask: Mask) -> Tile:
    labels, is_label = batch.labels + tl.load(batch.table + WORDS * sequence + 2), mask & (state % 2 == 1)
    return tl.where(is_label, tl.load(labels + state // 2, is_label), batch.blank).to(tl.int64)


@triton.jit
def _row(batch: Batch, sequence: Scalar, time: Scalar) -> Scalar:
    """The offset of one time's log probabilities."""
    return (time * batch.size.to(tl.int64) + sequence) * batch.classes


@triton.jit
def _log_sum(a: Tile, b: Tile, c: Tile) -> Tile:
    shift = shift_of(larger(larger(a, b), c))
    return libdevice.log(libdevice.exp(a - shift) + libdevice.exp(b - shift) + libdevice.exp(c - shift)) + shift


@kernel
def sum_paths(
    pid: Scalar, sums: Pointer, losses: Pointer, batch: Batch, BACKWARD: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A program takes one sequence, with a lane for each state, and writes its alphas and its loss.

    Its betas are the alphas of its mirror image, and are written only where the sequence has steps and states.
    """
    sequence, lane = program_id(pid).to(tl.int64), tl.arange(0, BLOCK)
    steps, states = _lengths(batch, sequence)
    state, toward = (states - 1 - lane, 2) if BACKWARD else (lane, -2)
    label = _class_of(batch, sequence, state, lane < states)
    skips = (lane >= 2) & (label != _class_of(batch, sequence, state + toward, (lane >= 2) & (lane < states)))
    exists = (lane < states) & (label >= 0) & (label < batch.classes)
    sums += sequence * batch.steps * batch.states + state
    total = tl.where(lane == 0, 0, -INFINITY).to(sums.dtype.element_ty)  # Its first step reaches the first two states.
    coming = tl.load(batch.log_probs + _row(batch, sequence, steps - 1 if BACKWARD else 0) + label, exists)
    for step in range(steps):
        time, own = steps - 1 - step if BACKWARD else step, coming
        following = _row(batch, sequence, time - 1 if BACKWARD else time + 1)
        coming = tl.load(batch.log_probs + following + label, exists & (step + 1 < steps))  # No step waits for memory.
        previous = tl.where(lane >= 1, tl.gather(total, tl.maximum(lane - 1, 0), 0), -INFINITY)
        skipped = tl.where(skips, tl.gather(total, tl.maximum(lane - 2, 0), 0), -INFINITY)
        total = tl.where(exists, _log_sum(total, previous, skipped) + own, -INFINITY)
        tl.store(sums + time * batch.states.to(tl.int64), total, lane < (states if BACKWARD else batch.states))
    if not BACKWARD:
        for padding in range(steps, batch.steps):
            tl.store(sums + padding * batch.states.to(tl.int64), -INFINITY, lane < batch.states)
        last = tl.where(lane >= states - 2, total, -INFINITY)
        shift = shift_of(tl.reduce(last, 0, larger))
        tl.store(losses + sequence, -(libdevice.log(tl.sum(libdevice.exp(last - shift))) + shift))
    assert_in_bounds(exists, lane < states)


@kernel
def path_gradients(
    pid: Scalar,
    result: Pointer,
    grad: Pointer,
    losses: Pointer,
    alphas: Pointer,
    betas: Pointer,
    batch: Batch,
    ZERO_INFINITY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one time of one sequence. It writes each class's probability, and subtracts the states' shares.

    As in PyTorch, that is the gradient of the scores that a log-softmax turned into these log probabilities.
    """
    sequence, time = unravel(program_id(pid).to(tl.int64), (batch.size,))
    steps, states = _lengths(batch, sequence)
    loss, scale, row = tl.load(losses + sequence), tl.load(grad + sequence), _row(batch, sequence, time)
    counts = time < steps
    if ZERO_INFINITY:
        counts &= loss != INFINITY
    for start in range(0, batch.classes, BLOCK):
        column = start + tl.arange(0, BLOCK)
        probability = libdevice.exp(tl.load(batch.log_probs + row + column, counts & (column < batch.classes)))
        # A loss that is not finite makes it NaN.
        tl.store(
            result + row + column, tl.where(counts, (probability + (loss - loss)) * scale, 0), column < batch.classes
        )
    tl.debug_barrier()
    blanks = tl.zeros((BLOCK,), loss.dtype)
    for first in range(0, tl.where(counts, states, 0), BLOCK):
        state = first + tl.arange(0, BLOCK)
        label, place = (
            _class_of(batch, sequence, state, state < states),
            (sequence * batch.steps + time) * batch.states + state,
        )
        exists = (state < states) & (label >= 0) & (label < batch.classes)
        paths = tl.load(alphas + place, exists) + tl.load(betas + place, exists)
        share = libdevice.exp(paths + loss - tl.load(batch.log_probs + row + label, exists)) * scale
        tl.atomic_add(result + row + label, -share, exists & (state % 2 == 1), sem="relaxed")
        blanks += tl.where(exists & (state % 2 == 0), share, 0)
    tl.atomic_add(result + row + batch.blank, -tl.sum(blanks), counts, sem="relaxed")


def batch_of(
    plan: Builder, log_probs: Tensor, labels: Tensor, rows: Sequence[tuple[int, int, int]], states: int, blank: int
) -> Batch:
    """`rows` are those of the table."""
    require(plan.device.pointer_tables, "the device cannot use tables")
    require(states <= min(MAX_STATES, plan.device.max_block), "long targets")
    plan.needs(torch.int64)
    (steps, size, classes), table = log_probs.shape, plan.table([word for row in rows for word in row])
    return Batch(log_probs, labels, table, size, steps, states, classes, blank)


def _sum_paths(plan: Builder, sums: Tensor, losses: Tensor | None, batch: Batch) -> None:
    """Each step waits for the last, so a thread takes as few states as it can."""
    block = max(power_of_two(batch.states), MIN_BLOCK)
    warps = min(ceil_div(block, plan.device.lanes), 16)
    plan.launch(sum_paths, batch.size, sums, losses, batch, warps=warps, BACKWARD=losses is None, BLOCK=block)


def forward(plan: Builder, losses: Tensor, alphas: Tensor, batch: Batch) -> None:
    _sum_paths(plan, alphas, losses, batch)


def backward(
    plan: Builder, result: Tensor, grad: Tensor, losses: Tensor, alphas: Tensor, batch: Batch, zero_infinity: bool
) -> None:
    """All are contiguous."""
    betas = plan.empty(alphas.shape, alphas.dtype)
    _sum_paths(plan, betas, None, batch)
    arguments, block = (result, grad, losses, alphas, betas, batch), plan.device.block(2, 2)
    plan.launch(path_gradients, batch.steps * batch.size, *arguments, warps=2, ZERO_INFINITY=zero_infinity, BLOCK=block)

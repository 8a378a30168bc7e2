"""The multi-label hinge loss, which compares each of a row's labels with each class that is not one of them.

A row lists its labels first, and a negative one ends the list. All tensors are contiguous matrices of one shape.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.indexing.gather import assert_in_bounds
from tritops.engines.language import Pointer, Scalar, Tuple, kernel, program_id, store, unravel, widen
from tritops.engines.layout import SMALL, ceil_div, power_of_two
from tritops.runtime.dtypes import opmath
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor

PER_THREAD = 8  # Of one warp, whose sum for each label so needs no barrier.


@triton.jit
def _part_of_row(pid: Scalar, classes: Scalar, BLOCK: tl.constexpr) -> Tuple:
    """Where this program's row starts, and its columns."""
    part, row = unravel(program_id(pid), (tl.cdiv(classes, BLOCK),))
    return row.to(tl.int64) * classes, part * BLOCK + tl.arange(0, BLOCK)


@kernel
def label_margins(
    pid: Scalar, partials: Pointer, is_label: Pointer, x: Pointer, labels: Pointer, classes: Scalar, BLOCK: tl.constexpr
) -> None:
    """A program reads some classes of one row once, and then the score of each label. It writes their loss."""
    start, column = _part_of_row(pid, classes, BLOCK)
    score = widen(tl.load(x + start + column, column < classes, other=0))
    losses, listed = tl.zeros_like(score), column < 0
    label, done = tl.load(labels + start), 1
    while (label >= 0) & (label < classes):
        margin = 1 - widen(tl.load(x + start + label)) + score
        losses, listed = losses + tl.where(margin > 0, margin, 0), listed | (column == label)
        label, done = tl.load(labels + start + done, done < classes, other=-1), done + 1
    tl.store(partials + program_id(pid), tl.sum(tl.where(listed | (column >= classes), 0, losses)))
    store(is_label + start + column, listed, column < classes)
    assert_in_bounds(label < classes, label >= 0)


@kernel
def count_violations(
    pid: Scalar, counts: Pointer, is_label: Pointer, x: Pointer, labels: Pointer, classes: Scalar, BLOCK: tl.constexpr
) -> None:
    """As `label_margins`. Each pair within the margin adds one to its class's count, and takes one from its label's."""
    start, column = _part_of_row(pid, classes, BLOCK)
    score = widen(tl.load(x + start + column, column < classes, other=0))
    is_other = widen(tl.load(is_label + start + column, column < classes, other=1)) == 0
    violations = tl.zeros((BLOCK,), tl.int32)
    label, done = tl.load(labels + start), 1
    while (label >= 0) & (label < classes):
        violated = (is_other & (1 - widen(tl.load(x + start + label)) + score > 0)).to(tl.int32)
        tl.atomic_add(counts + start + label, -tl.sum(violated), sem="relaxed")
        violations += violated
        label, done = tl.load(labels + start + done, done < classes, other=-1), done + 1
    tl.atomic_add(counts + start + column, violations, violations > 0, sem="relaxed")
    assert_in_bounds(label < classes, label >= 0)


def _block(plan: Builder, x: Tensor) -> int:
    most = plan.device.block(1, PER_THREAD)
    return most if x.numel <= SMALL else min(power_of_two(x.shape[1]), most)


def forward(plan: Builder, is_label: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    """Returns parts of each row's sum of margins."""
    (rows, classes), block = x.shape, _block(plan, x)
    plan.needs(torch.int64)
    partials = plan.empty((rows, ceil_div(classes, block)), opmath(x.dtype))
    plan.launch(label_margins, partials.numel, partials, is_label, x, labels, classes, warps=1, BLOCK=block)
    return partials


def backward(plan: Builder, counts: Tensor, is_label: Tensor, x: Tensor, labels: Tensor) -> None:
    """Add to `counts` the gradient of each row's sum of margins, which is a whole number."""
    (rows, classes), block = x.shape, _block(plan, x)
    programs = rows * ceil_div(classes, block)
    plan.launch(count_violations, programs, counts, is_label, x, labels, classes, warps=1, BLOCK=block)

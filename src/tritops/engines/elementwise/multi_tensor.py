"""Applies a formula to whole lists of tensors in one launch, however long they are.

A member is one tensor from each list. Members are cut into chunks, and a program takes one chunk. It finds its work in
two tables on the device: one that depends on sizes alone, and one of addresses and numbers, with a row for each member.
A device that cannot follow addresses from a table gets a launch for each member instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import Functor, Operand, evaluate
from tritops.engines.language import TYPES, Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, store
from tritops.engines.layout import ceil_div, needs_wide
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, integer, pointer
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.triton_private import parse_type

# How a kernel finds an operand.
TILES = tl.constexpr(0)  # The member's row has the address of a tensor.
SINGLE = tl.constexpr(1)  # The row has the address of one element.
NUMBER = tl.constexpr(2)  # The row has the value.
SHARED = tl.constexpr(3)  # A kernel argument, the same for all members.
POSITION = tl.constexpr(4)  # Each element's index within its tensor's memory.
UNUSED = tl.constexpr(5)


@dataclass(frozen=True)
class Each:
    """One scalar for each member: numbers, or tensors of one element."""

    values: Sequence[Operand]


class Sink(NamedTuple):
    """Takes the formula's last result for a whole chunk: `function(targets, result, mask, chunk)`."""

    function: Any
    targets: tuple[Any, ...]


@triton.jit
def follow(entry: Pointer, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> Pointer:
    """The address that an entry of a row holds."""
    address = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def _address(row: Pointer, place: Tuple, ALIGNED: tl.constexpr) -> Pointer:
    """Without a row, the place has the address itself."""
    if row is None:
        address = place[1]
    else:
        address = follow(row + place[1], place[2], ALIGNED)
    return address


@triton.jit
def _read(row: Pointer, place: Tuple, index: Tile, mask: Mask) -> Tile:
    if place[0] == TILES:
        value = tl.load(_address(row, place, mask is None) + index, mask)
    elif place[0] == SINGLE:
        value = tl.load(_address(row, place, False))
    elif place[0] == NUMBER:
        value = tl.load((row + place[1]).to(tl.pointer_type(place[2])))
    elif place[0] == POSITION:
        value = index
    elif place[1].dtype.is_ptr():
        value = tl.load(place[1])
    else:
        value = place[1]
    return value


@triton.jit
def _apply(
    row: Pointer,
    chunk: Scalar,
    index: Tile,
    mask: Mask,
    outputs: Tuple,
    inputs: Tuple,
    types: Tuple,
    targets: Tuple,
    FORMULA: tl.constexpr,
    SINK: tl.constexpr,
) -> None:
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        values = values + (_read(row, inputs[k], index, mask),)
    if len(outputs) + (SINK is not None) == 1:
        results = (evaluate(values, types, FORMULA),)
    else:
        results = evaluate(values, types, FORMULA)
    for k in tl.static_range(len(outputs)):
        if outputs[k][0] == TILES:
            store(_address(row, outputs[k], mask is None) + index, results[k], mask)
    if SINK is not None:
        SINK(targets, results[len(outputs)], mask, chunk)


@triton.jit
def _misalignment(row: Pointer, places: Tuple) -> Scalar:
    bits = tl.zeros((), tl.int64)
    for k in tl.static_range(len(places)):
        if places[k][0] == TILES:
            bits |= tl.load(row + places[k][1])
    return bits & 15


@triton.jit
def find_chunk(layout: Pointer, members: Scalar, chunk: Scalar, CHUNK: tl.constexpr) -> Tuple:
    """A chunk's member, where in it the chunk starts, and its size. `layout` comes from `layout_table`."""
    member = tl.load((layout + 2 * members).to(tl.pointer_type(tl.int32)) + chunk)
    size = tl.load(layout + 2 * member)
    return member, (chunk - tl.load(layout + 2 * member + 1)) * CHUNK, size


@triton.jit
def _runs(skip: Pointer) -> Mask:
    if skip is None:
        runs = tl.full((), 1, tl.int1)
    else:
        runs = tl.load(skip) != 1
    return runs


@kernel
def lists(
    pid: Scalar,
    layout: Pointer,
    rows: Pointer,
    members: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    types: Tuple,
    targets: Tuple,
    skip: Pointer,
    FORMULA: tl.constexpr,
    SINK: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    if _runs(skip):
        chunk = program_id(pid)
        member, start, size = find_chunk(layout, members, chunk, CHUNK)
        row = rows + member * COLUMNS
        index = start + tl.arange(0, CHUNK)
        if (start + CHUNK <= size) & ((_misalignment(row, outputs) | _misalignment(row, inputs)) == 0):
            _apply(row, chunk, index, None, outputs, inputs, types, targets, FORMULA, SINK)
        else:
            _apply(row, chunk, index, index < size, outputs, inputs, types, targets, FORMULA, SINK)


@kernel
def one_member(
    pid: Scalar,
    first: Scalar,
    size: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    types: Tuple,
    targets: Tuple,
    skip: Pointer,
    FORMULA: tl.constexpr,
    SINK: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """The member's chunks count on from `first`, as they would in the whole list."""
    if _runs(skip):
        index = program_id(pid, WIDE) * CHUNK + tl.arange(0, CHUNK)
        _apply(None, first + program_id(pid), index, index < size, outputs, inputs, types, targets, FORMULA, SINK)


WRITING = Tunable("lists", lists, warps=(4, 2, 8))
READING = Tunable("reading lists", lists, warps=(2, 1, 4))  # With nothing to write, twice the loads must be in flight.


def chunk_size(plan: Builder) -> int:
    """1,024 for warps of 32: long enough to hide the two table reads, and short enough for small members."""
    return plan.device.block(4, 8)


def first_chunks(plan: Builder, tensors: Sequence[Tensor]) -> list[int]:
    """Where each member's chunks begin, and last of all how many chunks there are."""
    chunk = chunk_size(plan)
    return [0, *itertools.accumulate(ceil_div(tensor.numel, chunk) for tensor in tensors)]


def chunk_counts(first: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(first)]


def layout_table(plan: Builder, tensors: Sequence[Tensor], first: Sequence[int]) -> Argument:
    """Each member's size and first chunk, then each chunk's member as int32."""
    spans = [word for tensor, start in zip(tensors, first) for word in (tensor.numel, start)]
    return plan.table(spans, runs=chunk_counts(first))


def group_by_dtype(*lists: Sequence[Tensor]) -> list[list[int]]:
    groups: dict[tuple[torch.dtype, ...], list[int]] = {}
    for index, member in enumerate(zip(*lists)):
        groups.setdefault(tuple([tensor.dtype for tensor in member]), []).append(index)
    return list(groups.values())


def is_regular(member: Sequence[Tensor]) -> bool:
    """Whether a member's tensors can be walked together as flat memory."""
    return member[0].is_dense() and all(_laid_out_like(tensor, member[0]) for tensor in member)


def _laid_out_like(tensor: Tensor, model: Tensor) -> bool:
    return tensor.shape == model.shape and (tensor.strides == model.strides or tensor.is_contiguous(model.order()))


def check_lists(*lists: Sequence[Any]) -> None:
    """The lists are equally long, and no memory that is written belongs to two members."""
    require(lists[0] and all(len(tensors) == len(lists[0]) for tensors in lists))
    owners: dict[int, int] = {}
    for tensors in lists:
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor) and tensor.alias_group is not None:
                require(owners.setdefault(tensor.alias_group, index) == index, "operands overlap")


def _stage(plan: Builder, columns: list[list[Tensor]], written: set[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Replace the tensors that break a member's layout by copies, and return the (original, copy) pairs to restore."""
    restore = []
    for index, member in enumerate(zip(*columns)):
        if is_regular(member):
            continue
        require(all(tensor.shape == member[0].shape for tensor in member))
        model = next((tensor for tensor in member if tensor.is_dense()), member[0].view(member[0].shape))
        for column, tensor in zip(columns, member):
            if not _laid_out_like(tensor, model):
                column[index] = pointwise.copy(plan, plan.empty(model.shape, tensor.dtype, model.strides), tensor)
                if tensor in written:
                    pointwise.check_overlap(tensor, member)
                    restore.append((tensor, column[index]))
    return restore


Column = list[Tensor] | Each | Operand | None


def apply(
    plan: Builder,
    functor: Functor,
    outputs: Sequence[list[Tensor] | None],
    inputs: Sequence[list[Tensor] | Each | Operand],
    sink: Sink | None = None,
    skip: Tensor | None = None,
) -> None:
    """One launch for lists of one dtype each. An output of None drops that result; nothing runs if `skip` holds 1."""
    tiles = {id(x): list(x) for x in (*inputs, *outputs) if isinstance(x, list)}
    restore = _stage(plan, list(tiles.values()), {tensor for output in outputs for tensor in output or ()})
    members, chunk = next(iter(tiles.values())), chunk_size(plan)
    first = first_chunks(plan, members)
    [warps] = plan.choose(WRITING if outputs else READING, members[0].dtype, first[-1] * chunk)
    rest = functor.constants, sink.targets if sink else (), skip
    named = {"warps": warps, "FORMULA": functor.formula, "SINK": sink.function if sink else None}
    columns: list[list[Argument]] = []

    def place(index: int, x: Column, member: int | None) -> tuple[Any, ...]:
        """How the kernel finds an operand: directly for one member, or through the columns of a table for all."""
        if x is None or x is POSITION:
            return (const((UNUSED if x is None else POSITION).value),)
        if isinstance(x, list):
            if member is not None:
                return const(TILES.value), tiles[id(x)][member]
            return const(TILES.value), const(list(tiles).index(id(x))), TYPES[x[0].dtype]
        if not isinstance(x, Each):
            return const(SHARED.value), x if isinstance(x, Tensor) else functor.scalar(index, x)
        if member is not None:
            return place(index, x.values[member], member)
        columns.append([pointer(v) if isinstance(v, Tensor) else functor.scalar(index, v) for v in x.values])
        kind = columns[-1][0].word.type
        return const((SINGLE if "*" in kind else NUMBER).value), const(len(columns) - 1), parse_type(kind.strip("*"))

    def places(member: int | None = None) -> tuple[Any, Any]:
        return [place(0, x, member) for x in outputs], [place(index, x, member) for index, x in enumerate(inputs)]

    if not plan.device.pointer_tables:
        for index, tensor in enumerate(members):
            arguments = first[index], integer(tensor.numel, 16), *places(index), *rest
            chunks = ceil_div(tensor.numel, chunk)
            plan.launch(one_member, chunks, *arguments, **named, CHUNK=chunk, WIDE=needs_wide(tensor))
    elif first[-1]:
        columns += [[pointer(tensor) for tensor in tensors] for tensors in tiles.values()]
        found, layout = places(), layout_table(plan, members, first)
        rows = plan.table(arguments=[word for row in zip(*columns) for word in row])
        tables = layout, rows, len(members)
        plan.launch(lists, first[-1], *tables, *found, *rest, **named, COLUMNS=len(columns), CHUNK=chunk)
    for original, staged in restore:
        pointwise.copy(plan, original, staged)

"""Applies a formula to whole lists of tensors in one launch, however long they are.

A member is the k-th tensor of each list. Members are cut into chunks, and a program takes one chunk. It finds its work
in two tables on the device. The layout table depends on sizes alone. The operand table has a row of addresses and
numbers for each member. A device that cannot follow addresses from a table gets a launch for each member instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.elementwise.pointwise import FormulaTypes, Functor, Operand, evaluate
from tritops.engines.language import TYPES, Function, Mask, Pointer, Scalar, Tile, Tuple, kernel, program_id, store
from tritops.engines.layout import ceil_div, needs_wide
from tritops.runtime.compilation.tuning import Tunable
from tritops.runtime.compilation.variants import const
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Argument, Builder, integer, pointer
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.triton_private import parse_type

# The kinds of operand. They are numbers because Triton 3.6 cannot take the length of a tuple that holds a string.
TENSORS = tl.constexpr(0)  # A tensor for each member.
ELEMENTS = tl.constexpr(1)  # The address of one element for each member.
NUMBERS = tl.constexpr(2)  # A number for each member.
SHARED = tl.constexpr(3)  # A number, or the address of one element, for the whole launch.
POSITION = tl.constexpr(4)  # Each element's index within its tensor's memory.
ABSENT = tl.constexpr(5)


class ListView(NamedTuple):
    """An operand as a kernel gets it: either its `data`, or the column of the operand table that holds that."""

    KIND: tl.constexpr
    data: Pointer = ()  # Or the value itself, for a number.
    COLUMN: tl.constexpr = ()
    DTYPE: tl.constexpr = ()  # Of the column's numbers, or of what its addresses point to.


@dataclass(frozen=True)
class ScalarList:
    """One scalar for each member: numbers, or tensors of one element."""

    scalars: Sequence[Operand]


class Epilogue(NamedTuple):
    """Takes the formula's last result for a whole chunk, as `function(result, mask, chunk, *arguments)`."""

    function: Function
    arguments: tuple[Tensor | Argument | str, ...]


Output: TypeAlias = list[Tensor] | None
Input: TypeAlias = list[Tensor] | ScalarList | Operand | None  # Or `POSITION`.


@triton.jit
def follow(entry: Pointer, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> Pointer:
    """The address that an entry of a table holds."""
    address = tl.load(entry).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


@triton.jit
def _address(row: Pointer, view: ListView, ALIGNED: tl.constexpr) -> Pointer:
    """`row` is the member's row of the operand table, or None if there is no table."""
    if row is None:
        address = view.data
    else:
        address = follow(row + view.COLUMN, view.DTYPE, ALIGNED)
    return address


@triton.jit
def _load(row: Pointer, view: ListView, index: Tile, mask: Mask) -> Tile:
    if view.KIND == TENSORS:
        value = tl.load(_address(row, view, ALIGNED=mask is None) + index, mask)
    elif view.KIND == ELEMENTS:
        value = tl.load(_address(row, view, ALIGNED=False))
    elif view.KIND == NUMBERS:
        value = tl.load((row + view.COLUMN).to(tl.pointer_type(view.DTYPE)))
    elif view.KIND == POSITION:
        value = index
    elif view.KIND == ABSENT:
        value = tl.full((), 1, tl.int32)
    elif view.data.dtype.is_ptr():
        value = tl.load(view.data)
    else:
        value = view.data
    return value


@triton.jit
def _map_chunk(
    row: Pointer,
    chunk: Scalar,
    index: Tile,
    mask: Mask,
    outputs: Tuple,
    inputs: Tuple,
    types: FormulaTypes,
    arguments: Tuple,
    FORMULA: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """A `mask` of None says that the chunk is whole and that all its tensors are aligned to 16 bytes."""
    values: Tuple = ()
    for k in tl.static_range(len(inputs)):
        values = values + (_load(row, inputs[k], index, mask),)
    if len(outputs) + (EPILOGUE is not None) == 1:  # A formula with one result returns it bare.
        results = (evaluate(values, types, FORMULA),)
    else:
        results = evaluate(values, types, FORMULA)
    for k in tl.static_range(len(outputs)):
        if outputs[k].KIND == TENSORS:
            store(_address(row, outputs[k], ALIGNED=mask is None) + index, results[k], mask)
    if EPILOGUE is not None:
        EPILOGUE(results[len(outputs)], mask, chunk, *arguments)


@triton.jit
def _misalignment(row: Pointer, views: Tuple) -> Scalar:
    """Zero if each of the member's tensors starts at a multiple of 16 bytes."""
    bits = tl.zeros((), tl.int64)
    for k in tl.static_range(len(views)):
        if views[k].KIND == TENSORS:
            bits |= tl.load(row + views[k].COLUMN)
    return bits & 15


@triton.jit
def find_chunk(layout: Pointer, members: Scalar, chunk: Scalar, CHUNK: tl.constexpr) -> Tuple:
    """A chunk's member, the element at which the chunk starts, and the member's size, from a `layout_table`."""
    member = tl.load((layout + 2 * members).to(tl.pointer_type(tl.int32)) + chunk)
    size = tl.load(layout + 2 * member)
    first_chunk = layout + 2 * member + 1
    return member, (chunk - tl.load(first_chunk)) * CHUNK, size


@triton.jit
def _should_run(skip: Pointer) -> Mask:
    if skip is None:
        runs = tl.full((), 1, tl.int1)
    else:
        runs = tl.load(skip) != 1
    return runs


@kernel
def lists(
    pid: Scalar,
    layout: Pointer,
    operands: Pointer,
    members: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    types: FormulaTypes,
    arguments: Tuple,
    skip: Pointer,
    FORMULA: tl.constexpr,
    EPILOGUE: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A program takes one chunk of one member, and reads and writes each of its elements once.

    `outputs` and `inputs` hold a `ListView` for each operand, and `arguments` are the epilogue's.
    """
    if _should_run(skip):
        chunk = program_id(pid)
        member, start, size = find_chunk(layout, members, chunk, CHUNK)
        row = operands + member * COLUMNS
        index = start + tl.arange(0, CHUNK)
        # Only a whole, aligned chunk can be moved in vectors.
        if (start + CHUNK <= size) & ((_misalignment(row, outputs) | _misalignment(row, inputs)) == 0):
            _map_chunk(row, chunk, index, None, outputs, inputs, types, arguments, FORMULA, EPILOGUE)
        else:
            _map_chunk(row, chunk, index, index < size, outputs, inputs, types, arguments, FORMULA, EPILOGUE)


@kernel
def one_member(
    pid: Scalar,
    first_chunk: Scalar,
    size: Scalar,
    outputs: Tuple,
    inputs: Tuple,
    types: FormulaTypes,
    arguments: Tuple,
    skip: Pointer,
    FORMULA: tl.constexpr,
    EPILOGUE: tl.constexpr,
    CHUNK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """As `lists`, for one member and without tables. Its chunks have the numbers that they have in the whole list."""
    if _should_run(skip):
        index = program_id(pid, WIDE) * CHUNK + tl.arange(0, CHUNK)
        chunk = first_chunk + program_id(pid)
        _map_chunk(None, chunk, index, index < size, outputs, inputs, types, arguments, FORMULA, EPILOGUE)


WRITING = Tunable("lists", lists, warps=(4, 2, 8))
READING = Tunable("reading lists", lists, warps=(2, 1, 4))  # With nothing to write, twice the loads must be in flight.


def chunk_size(plan: Builder) -> int:
    """1,024 for warps of 32: long enough to hide the two table reads, and short enough for small members."""
    return plan.device.block(4, 8)


def first_chunks(plan: Builder, tensors: Sequence[Tensor]) -> list[int]:
    """The number of each member's first chunk, followed by the count of all chunks."""
    chunk = chunk_size(plan)
    return [0, *itertools.accumulate(ceil_div(tensor.numel, chunk) for tensor in tensors)]


def chunk_counts(first: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in itertools.pairwise(first)]


def layout_table(plan: Builder, tensors: Sequence[Tensor], first: Sequence[int]) -> Argument:
    """Each member's size and first chunk as int64, then each chunk's member as int32."""
    spans = [word for tensor, start in zip(tensors, first) for word in (tensor.numel, start)]
    return plan.table(spans, runs=chunk_counts(first))


def group_by_dtype(*lists: Sequence[Tensor]) -> list[list[int]]:
    """The members' indices, in groups within which each list has one dtype."""
    groups: dict[tuple[torch.dtype, ...], list[int]] = {}
    for index, member in enumerate(zip(*lists)):
        groups.setdefault(tuple([tensor.dtype for tensor in member]), []).append(index)
    return list(groups.values())


def is_regular(member: Sequence[Tensor]) -> bool:
    """Whether a member's tensors are dense and laid out alike, so that one flat index serves them all."""
    return member[0].is_dense() and all(_laid_out_like(tensor, member[0]) for tensor in member)


def _laid_out_like(tensor: Tensor, model: Tensor) -> bool:
    return tensor.shape == model.shape and (tensor.strides == model.strides or tensor.is_contiguous(model.order()))


def check_lists(*lists: Sequence[object]) -> None:
    """The lists must be equally long, and no memory that is written may belong to two members."""
    require(lists[0] and all(len(tensors) == len(lists[0]) for tensors in lists))
    owners: dict[int, int] = {}
    for tensors in lists:
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, Tensor) and tensor.alias_group is not None:
                require(owners.setdefault(tensor.alias_group, index) == index, "operands overlap")


def _make_regular(plan: Builder, lists: list[list[Tensor]], written: set[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Replace the tensors that break a member's layout by copies. Returns the (original, copy) pairs to write back."""
    write_back = []
    for index, member in enumerate(zip(*lists)):
        if is_regular(member):
            continue
        require(all(tensor.shape == member[0].shape for tensor in member))
        model = next((tensor for tensor in member if tensor.is_dense()), member[0].view(member[0].shape))
        for tensors, tensor in zip(lists, member):
            if not _laid_out_like(tensor, model):
                tensors[index] = pointwise.copy(plan, plan.empty(model.shape, tensor.dtype, model.strides), tensor)
                if tensor in written:
                    pointwise.check_overlap(tensor, member)
                    write_back.append((tensor, tensors[index]))
    return write_back


def _view(kind: tl.constexpr, data: Tensor | Argument | tuple[()] = ()) -> ListView:
    return ListView(const(kind.value), data)


def _column_view(kind: tl.constexpr, column: int, dtype: tl.dtype) -> ListView:
    return ListView(const(kind.value), COLUMN=const(column), DTYPE=dtype)


class _Operands:
    """Makes the views of a launch. A list that is both an input and an output is one operand, found by its `id`."""

    def __init__(self, functor: Functor, outputs: Sequence[Output], inputs: Sequence[Input]) -> None:
        self.functor, self.outputs, self.inputs = functor, outputs, inputs
        self.lists = {id(x): list(x) for x in (*inputs, *outputs) if isinstance(x, list)}

    def _argument(self, index: int, x: Operand) -> Argument:
        return pointer(x) if isinstance(x, Tensor) else self.functor.scalar(index, x)

    def _views(self, by_member: Callable[[int, list[Tensor] | ScalarList], ListView]) -> list[list[ListView]]:
        """The outputs and the inputs. `by_member` makes the view of an operand that differs between members."""

        def view(index: int, x: Input) -> ListView:
            if x is None or x is POSITION:
                return _view(ABSENT if x is None else POSITION)
            if isinstance(x, list | ScalarList):
                return by_member(index, x)
            return _view(SHARED, self._argument(index, x))

        return [[view(index, x) for index, x in enumerate(operands)] for operands in (self.outputs, self.inputs)]

    def of_member(self, member: int) -> list[list[ListView]]:
        def direct(index: int, x: list[Tensor] | ScalarList) -> ListView:
            if isinstance(x, list):
                return _view(TENSORS, self.lists[id(x)][member])
            return _view(SHARED, self._argument(index, x.scalars[member]))

        return self._views(direct)

    def in_table(self) -> tuple[list[list[ListView]], list[list[Argument]]]:
        """The views, and the columns of the operand table: those of tensors, then those of scalars."""
        columns = [[pointer(tensor) for tensor in tensors] for tensors in self.lists.values()]

        def in_column(index: int, x: list[Tensor] | ScalarList) -> ListView:
            if isinstance(x, list):
                return _column_view(TENSORS, list(self.lists).index(id(x)), TYPES[x[0].dtype])
            columns.append([self._argument(index, scalar) for scalar in x.scalars])
            kind = ELEMENTS if isinstance(x.scalars[0], Tensor) else NUMBERS
            return _column_view(kind, len(columns) - 1, parse_type(columns[-1][0].word.type.strip("*")))

        return self._views(in_column), columns


def apply(
    plan: Builder,
    functor: Functor,
    outputs: Sequence[Output],
    inputs: Sequence[Input],
    epilogue: Epilogue | None = None,
    skip: Tensor | None = None,
) -> None:
    """Write the formula's results for lists of one dtype each. Nothing runs if `skip` holds 1.

    An output of None drops that result. An input of None is a compile-time 1, which takes no kernel argument.
    """
    operands = _Operands(functor, outputs, inputs)
    tensor_lists = list(operands.lists.values())
    write_back = _make_regular(plan, tensor_lists, {tensor for output in outputs for tensor in output or ()})
    members, chunk = tensor_lists[0], chunk_size(plan)
    first = first_chunks(plan, members)
    [warps] = plan.choose(WRITING if outputs else READING, members[0].dtype, first[-1] * chunk)
    common = functor.constants, epilogue.arguments if epilogue else (), skip
    named = {"warps": warps, "FORMULA": functor.formula, "EPILOGUE": epilogue.function if epilogue else None}
    if not plan.device.pointer_tables:
        for member, tensor in enumerate(members):
            arguments = first[member], integer(tensor.numel, 16), *operands.of_member(member), *common
            chunks = ceil_div(tensor.numel, chunk)
            plan.launch(one_member, chunks, *arguments, **named, CHUNK=chunk, WIDE=needs_wide(tensor))
    elif first[-1]:
        views, columns = operands.in_table()
        tables = layout_table(plan, members, first), plan.table(arguments=itertools.chain(*zip(*columns)))
        plan.launch(
            lists, first[-1], *tables, len(members), *views, *common, **named, COLUMNS=len(columns), CHUNK=chunk
        )
    for original, copy in write_back:
        pointwise.copy(plan, original, copy)

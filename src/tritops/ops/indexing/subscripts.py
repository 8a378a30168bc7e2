"""`x[indices]` and `x[indices] = values`, where the indices are tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.indexing import gather, scatter
from tritops.engines.indexing.gather import INDEX_DTYPES, Selection
from tritops.engines.language import Mask, Tile
from tritops.engines.layout import broadcast, result_strides, strides_like
from tritops.ops.indexing import masks
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Shape, Tensor
from tritops.runtime.registry import op


def _index_tensors(x: Tensor, indices: Sequence[Tensor | None]) -> dict[int, Tensor]:
    """The indices that are not None, by their dimension."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(all(isinstance(tensor, Tensor) for tensor in (x, *given.values())), "scalar on the host")
    require(given and len(indices) <= x.ndim)
    require(x.numel, "empty")
    return given


def _padded(index: Tensor, before: int, after: int) -> Tensor:
    """Pad the shape with ones. Every dimension of size one gets `reshape`'s stride, which can affect the result's."""
    shape, strides = (1,) * before + index.shape + (1,) * after, [0] * before + [*index.strides] + [0] * after
    step = index.strides[-1] if index.ndim else 1
    for dim in reversed(range(len(shape))):
        strides[dim] = step if shape[dim] == 1 else strides[dim]
        step = strides[dim] * shape[dim]
    return index.view(shape, strides)


class Subscript:
    """NumPy's rule: the indices' common shape replaces their dimensions, or comes first if those are not adjacent."""

    def __init__(self, x: Tensor, given: dict[int, Tensor]) -> None:
        require(all(index.dtype in INDEX_DTYPES for index in given.values()))
        common, rest = broadcast([*given.values()]), [dim for dim in range(x.ndim) if dim not in given]
        before = min(given) if max(given) - min(given) < len(given) else 0
        self._padding = before, len(rest) - before
        self._indices = [index.view(common, index.broadcast_strides(common)) for index in given.values()]
        sizes = [x.shape[dim] for dim in rest]
        self.selection = Selection(
            (*sizes[:before], *common, *sizes[before:]),
            [*rest[:before], *[None] * len(common), *rest[before:]],
            {dim: _padded(index, *self._padding) for dim, index in zip(given, self._indices)},
            wrap_negative=True,
        )

    def result_strides(self, x: Tensor, is_cpu: bool) -> Shape:
        """ATen takes the layout from `x`, and then from the indices.

        It first copies the int32 indices and, on a GPU, makes all contiguous if their layouts differ.
        """
        widened = [i.view(i.shape, strides_like(i)) if i.dtype is torch.int32 else i for i in self._indices]
        indices = [_padded(index, *self._padding) for index in widened]
        if not is_cpu and any(index.strides != indices[0].strides for index in indices):
            indices = [index if index.is_contiguous() else index.view(index.shape) for index in indices]
        return result_strides(self.selection.shape, [self.selection.restride(x), *indices])


@op("index.Tensor", rewrite=masks.as_indices)
def index(plan: Builder, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    given = _index_tensors(x, indices)
    masks.rewrite_if_any(x, indices)
    subscript = Subscript(x, given)
    result = plan.output(subscript.selection.shape, x.dtype, subscript.result_strides(x, plan.device.is_cpu))
    if result.numel:
        gather.read(plan, result, x, subscript.selection)
    return result


def _expand(values: Tensor, shape: Shape) -> Tensor:
    require(broadcast([values, values.view(shape)]) == shape)
    return values.view(shape, values.broadcast_strides(shape))


@triton.jit
def put_where(x: Tile, value: Tile, mask: Mask, ACCUMULATE: tl.constexpr) -> Tile:
    if ACCUMULATE:
        value += x
    return tl.where(mask, value, x)


def _is_same_for_all(x: Tensor, dim: int, mask: Tensor, values: Tensor | Number) -> bool:
    """Whether the values broadcast along the mask's true elements."""
    after = max(x.ndim - dim - mask.ndim, 0)
    return isinstance(values, Number) or values.ndim <= after or values.shape[-after - 1] == 1


def _put_masked(
    plan: Builder, result: Tensor, x: Tensor, dim: int, mask: Tensor, values: Tensor | Number, accumulate: bool
) -> None:
    """A `where`, for values that are the same for every true element, so that the number of those does not matter."""
    before, after = x.shape[:dim], x.shape[dim + mask.ndim :]
    require(mask.ndim and x.shape == before + mask.shape + after)
    if isinstance(values, Tensor):
        strides = _expand(values, (*before, 1, *after)).strides
        values = values.view(x.shape, (*strides[:dim], *[0] * mask.ndim, *strides[dim + 1 :]))
    pointwise.check_overlap(result, [])
    types = opmath(x.dtype), opmath(x.dtype), torch.bool
    functor = pointwise.Functor(put_where, types, types, (accumulate,))
    pointwise.apply(plan, functor, [result], [x, values, _padded(mask, 0, len(after))])


def index_put(
    in_place: bool,
    plan: Builder,
    x: Tensor,
    indices: list[Tensor | None],
    values: Tensor | Number,
    accumulate: bool,
    unsafe: bool = False,
) -> Tensor:
    """Accumulation is deterministic whatever the flag says, as on CUDA. Even an `unsafe` call's indices are checked."""
    given = _index_tensors(x, indices)
    require(values.dtype is x.dtype, "dtypes differ")
    result = x if in_place else plan.output(x.shape, x.dtype, strides_like(x))
    [(dim, first), *others] = given.items()
    if first.dtype is torch.bool and not others and _is_same_for_all(x, dim, first, values):
        _put_masked(plan, result, x, dim, first, values, accumulate)
        return result
    # PyTorch gives one value on the host to `masked_fill_`, which refuses a mask of bytes.
    is_host_value = isinstance(values, Number) or (plan.device.is_cpu and values.numel == 1)
    require(first.dtype is not torch.uint8 or others or accumulate or not is_host_value)
    masks.rewrite_if_any(x, indices)
    selection = Subscript(x, given).selection
    values = _expand(values, selection.shape) if isinstance(values, Tensor) else values
    if selection.numel:
        scatter.write(plan, result, x, selection, values, "sum" if accumulate else "assign", deterministic=accumulate)
    elif in_place:
        pointwise.check_overlap(x, [])
    else:
        pointwise.copy(plan, result, x)
    return result


op("index_put", host_scalars=True, rewrite=masks.as_indices)(functools.partial(index_put, False))
op("index_put_", "_index_put_impl_", host_scalars=True, rewrite=masks.as_indices)(functools.partial(index_put, True))

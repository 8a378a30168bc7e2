"""A norm or the maximum of every tensor in a list."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from tritops.engines.elementwise import multi_tensor
from tritops.engines.elementwise.multi_tensor import Epilogue
from tritops.engines.elementwise.pointwise import typed
from tritops.engines.reduction import list_norms
from tritops.engines.reduction.list_norms import Order, norm_term, store_partial
from tritops.runtime.dtypes import FLOATS, opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op

ORDERS: dict[float, Order] = {1: "1", 2: "2", math.inf: "inf"}


def reduce_each(
    plan: Builder, tensors: Sequence[Tensor], order: Order, dtype: torch.dtype | None, finish: Order | None = None
) -> list[Tensor]:
    """The results of one dtype share a new buffer, since thousands of allocations would cost more than the kernels.

    `finish` is the norm to take of each member's partial results, if not that of `order`.
    """
    require(tensors and all(tensor.dtype in FLOATS for tensor in tensors), "unsupported dtype")
    require(order in ("1", "2") or all(tensor.numel for tensor in tensors))
    plan.slower_if(not all(tensor.is_dense() for tensor in tensors), "members with gaps")
    results: dict[int, Tensor] = {}
    for group in multi_tensor.group_by_dtype(tensors):
        members = [tensors[index] for index in group]
        norms = plan.empty((len(group),), dtype or members[0].dtype)
        require(torch.promote_types(members[0].dtype, norms.dtype) is norms.dtype)
        first = multi_tensor.first_chunks(plan, members)
        partials = plan.empty((first[-1],), opmath(norms.dtype))
        epilogue = Epilogue(store_partial, (partials, order))
        multi_tensor.apply(plan, typed(norm_term, 2, partials.dtype, order), [], [members, 1.0], epilogue)
        list_norms.finish(plan, norms, partials, first, finish or order)
        results |= {index: plan.detach(norms.view((), (), position)) for position, index in enumerate(group)}
    return [results[index] for index in range(len(tensors))]


@op("_foreach_norm.Scalar")
def foreach_norm(plan: Builder, tensors: list[Tensor], order: Number, dtype: torch.dtype | None) -> list[Tensor]:
    names = [name for value, name in ORDERS.items() if order.equals(value)]
    require(names and order.kind is not bool, "unsupported order")
    return reduce_each(plan, tensors, names[0], dtype)


@op("_foreach_max")
def foreach_max(plan: Builder, tensors: list[Tensor]) -> list[Tensor]:
    return reduce_each(plan, tensors, "max", None)

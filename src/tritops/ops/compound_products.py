"""Products with a further step: a sum over the batch, or an activation."""

from __future__ import annotations

import functools

from tritops.engines.elementwise import pointwise
from tritops.ops.elementwise.activations import gelu, relu
from tritops.ops.products import add_product, add_product_in_place
from tritops.runtime.dtypes import opmath
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import Planner, op


def addbmm(addmm: Planner, plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number) -> Tensor:
    """One product, whose sum runs along the batch too."""
    require(a.ndim == b.ndim == 3 and (a.shape[0], a.shape[2]) == b.shape[:2])
    (batch, m, k), n = a.shape, b.shape[2]
    a, b = pointwise.contiguous(plan, a.permute((1, 0, 2))), pointwise.contiguous(plan, b)
    return addmm((2, 2), plan, addend, a.view((m, batch * k)), b.view((batch * k, n)), beta, alpha)


op("addbmm")(functools.partial(addbmm, add_product))
op("addbmm_")(functools.partial(addbmm, add_product_in_place))


@op("_addmm_activation")
def addmm_activation(
    plan: Builder, addend: Tensor, a: Tensor, b: Tensor, beta: Number, alpha: Number, use_gelu: bool
) -> Tensor:
    """A GPU's GELU here is the approximation with tanh."""
    result, approximate = add_product((2, 2), plan, addend, a, b, beta, alpha), "none" if plan.device.is_cpu else "tanh"
    formula, *options = (gelu, approximate) if use_gelu else (relu,)
    pointwise.apply(plan, pointwise.typed(formula, 1, opmath(a.dtype), *options), [result], [result])
    return result

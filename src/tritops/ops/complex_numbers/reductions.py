"""Sums, means and norms of complex tensors."""

from __future__ import annotations

import torch
import triton
from triton.language.extra import libdevice

from tritops.engines.elementwise.complex_formulas import complex_op
from tritops.engines.elementwise.complex_parts import as_real, is_complex, leave_wide_parts, planes
from tritops.engines.language import Tile, Tuple
from tritops.engines.reduction import combiners, reduce
from tritops.engines.reduction.reduce import Reduction
from tritops.ops.reduction.reductions import Dims, NormOptions, Over, average, norm_reduction, norm_term
from tritops.runtime.dtypes import PARTS
from tritops.runtime.errors import HandBack, require
from tritops.runtime.planning.builder import Builder, number
from tritops.runtime.planning.specs import ComplexNumber, Number, Tensor


class OverComplex(Over):
    def add_up(self, dtype: torch.dtype, averages: bool) -> Tensor:
        """The two parts are one more dimension, which is kept."""
        require(is_complex(self._x) and dtype in PARTS, "unsupported dtype")
        leave_wide_parts(self._plan, self._x)
        result, part = self._plan.output(self._shape, dtype), PARTS[dtype]
        reduction = Reduction(combiners.SUM, part, average if averages else reduce.as_is)
        outputs, extras = [as_real(result.view(self._kept))], [number(self.count, part)] * averages
        reduce.apply(self._plan, reduction, outputs, [as_real(self._x)], self._dims, extras)
        return result

    def norm(self, order: Number, part: torch.dtype) -> Tensor:
        leave_wide_parts(self._plan, self._x)
        result, extras = self._plan.output(self._shape, part), [number(order, part)]
        reduction = norm_reduction(order, part, self.count == 1)._replace(term=_term_of_magnitude)
        reduce.apply(self._plan, reduction, [result.view(self._kept)], planes(self._x), self._dims, extras)
        return result


@complex_op("sum")
def sum_of_all(plan: Builder, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return sum_(plan, x, None, False, dtype)


@complex_op("sum.dim_IntList")
def sum_(plan: Builder, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    return OverComplex(plan, x, dims, keepdim).add_up(dtype or x.dtype, averages=False)


@complex_op("mean")
def mean_of_all(plan: Builder, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    return mean(plan, x, None, False, dtype)


@complex_op("mean.dim")
def mean(plan: Builder, x: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    return OverComplex(plan, x, dims, keepdim).add_up(dtype or x.dtype, averages=True)


@triton.jit
def _term_of_magnitude(values: Tuple, extras: Tuple, options: NormOptions) -> Tile:
    real, imag = values
    return norm_term((libdevice.hypot(real, imag),), extras, options)


@complex_op("linalg_vector_norm")
def vector_norm(
    plan: Builder, x: Tensor, order: Number | ComplexNumber, dims: Dims, keepdim: bool, dtype: torch.dtype | None
) -> Tensor:
    dtype = dtype or x.dtype
    require(is_complex(x) and torch.promote_types(x.dtype, dtype) is dtype)
    if not isinstance(order, Number) or order.is_nan:
        raise HandBack("invalid arguments")
    return OverComplex(plan, x, dims, keepdim).norm(order, PARTS[dtype])

"""Assertions that the device makes, so that the host need not wait for it."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritops.engines.elementwise import pointwise
from tritops.engines.language import Mask
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Tensor
from tritops.runtime.registry import op


@triton.jit
def asserted(holds: Mask, MESSAGE: tl.constexpr) -> Mask:
    tl.device_assert(holds, MESSAGE)
    return holds


@op("_assert_async", "_assert_async.msg")
def assert_async(
    plan: Builder, x: Tensor, message: str = "Expected Tensor with single nonzero value, but got zero"
) -> None:
    """With another shape than the output's, the input is loaded as a scalar, and no masked lane asserts."""
    require(x.numel == 1)
    functor = pointwise.typed(asserted, 1, torch.bool, message or "Assertion is failed")
    pointwise.apply(plan, functor, [plan.empty((1,), torch.bool)], [x.view(())])

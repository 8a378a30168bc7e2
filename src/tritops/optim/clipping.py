"""Gradient clipping in at most two passes, and one when nothing needs clipping."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from tritops.dispatch import custom_ops
from tritops.runtime.dtypes import FLOATS


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, which still does the work for other norms, DTensors and several devices."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    grads = [grad for parameter in parameters if (grad := parameter.grad) is not None]
    kinds = {(type(grad), grad.layout, grad.device, grad.dtype) for grad in grads}
    dtypes = {dtype for *_, dtype in kinds}
    storages = {(tensor_class, layout, device) for tensor_class, layout, device, _ in kinds}
    plain = grads and storages == {(Tensor, torch.strided, grads[0].device)} and dtypes <= FLOATS
    if not plain or float(norm_type) != 2 or error_if_nonfinite:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    ops = custom_ops.ops()
    norm = ops.optim_clip_.default(grads, ops.optim_measure.default(grads, None), float(max_norm))
    return norm.to(functools.reduce(torch.promote_types, dtypes))

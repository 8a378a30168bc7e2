"""The op that `torch.optim.Adagrad` calls with `fused=True`."""

from __future__ import annotations

from tritops.engines.elementwise.multi_tensor import ScalarList
from tritops.ops.optim.amp import is_single
from tritops.ops.optim.formulas import adagrad
from tritops.ops.optim.update import aten_update
from tritops.runtime.errors import require
from tritops.runtime.planning.builder import Builder
from tritops.runtime.planning.specs import Number, Tensor
from tritops.runtime.registry import op


@op("_fused_adagrad_", "_fused_adagrad_.tensor_lr", host_scalars=True)
def fused_adagrad(
    plan: Builder,
    params: list[Tensor],
    grads: list[Tensor],
    totals: list[Tensor],
    steps: list[Tensor],
    lr: Tensor | Number,
    lr_decay: Number,
    weight_decay: Number,
    eps: Number,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    require(len(steps) == len(params) and all(map(is_single, steps)))
    update = aten_update([params, grads, totals], lr, weight_decay, maximize, grad_scale, found_inf, ScalarList(steps))
    adagrad.apply(plan, update, totals, eps, lr_decay)

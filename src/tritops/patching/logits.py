"""Logits that are computed only if somebody reads them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from tritops.fused.rules import for_product
from tritops.runtime import torch_private
from tritops.runtime.torch_private import pytree

Operands = tuple[Tensor, Tensor, Tensor | None]


class DeferredLogits(Tensor):
    """`linear(*operands)`. Autograd sees an ordinary result, and the first op that reaches its data computes that."""

    operands: Operands

    @staticmethod
    def __new__(cls: Any, operands: Operands, dtype: torch.dtype) -> DeferredLogits:
        x, weight, _ = operands
        logits = torch_private.without_memory(cls, (*x.shape[:-1], len(weight)), dtype, x.device)
        logits.operands = operands
        return logits

    @property
    def is_deferred(self) -> bool:
        return "_computed" not in vars(self)

    @functools.cached_property
    def _computed(self) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            return nn.functional.linear(*self.operands).to(self.dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and set(kwargs) == {"dtype"} and args[0].is_deferred:
            if kwargs["dtype"] is torch.float32:  # Accelerate does this to every output under mixed precision.
                return cls(args[0].operands, torch.float32)
        if torch.Tag.inplace_view in op.tags:
            raise RuntimeError(f"deferred logits cannot change shape in place, as {op} would; clone them first")
        args, kwargs = pytree.tree_map_only(cls, lambda logits: logits._computed, (args, kwargs))
        return op(*args, **kwargs)

    # These read memory without going through the dispatcher.

    def data_ptr(self) -> int:
        return self._computed.data_ptr()

    def tolist(self) -> Any:
        return self._computed.tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._computed.detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._computed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return DeferredLogits((x, weight, bias), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (x, weight), rows, wanted = ctx.saved_tensors, grad.flatten(0, -2), ctx.needs_input_grad
        return (
            grad @ weight if wanted[0] else None,
            rows.t() @ x.flatten(0, -2) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


def defer(*operands: Tensor | None) -> Tensor:
    """They are copied, as autocast would do anyway, so that logits read after the optimizer's step are still right."""
    return _Linear.apply(*(None if x is None else for_product(x, copy=True) for x in operands))

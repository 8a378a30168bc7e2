"""The next-token loss, which stands in for a model's `loss_function`."""

from __future__ import annotations

import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tritops import fused
from tritops.patching import notices
from tritops.patching.classes import as_in_forward, can_fuse, needs_stock_code
from tritops.patching.logits import DeferredLogits, deferred_cross_entropy
from tritops.patching.originals import Original, functional, replacement

SLOT = "_loss_function"  # Where transformers keeps a loss that was assigned.


@functools.cache
def _originals() -> list[Original]:
    names = "ForCausalLMLoss", "fixed_cross_entropy"
    return [*(Original("transformers.loss.loss_utils", name, name) for name in names), functional("cross_entropy")]


def _refusal(function: object) -> str | None:
    loss, *inner = _originals()
    return replacement(inner) if loss.matches(function) else "it is not the usual one"


def _can_fuse(logits: Tensor, labels: Tensor, vocab_size: int) -> bool:
    """Arguments that do not fit are left to the stock loss, and to its errors."""
    if not (can_fuse(labels) if isinstance(logits, DeferredLogits) else can_fuse(logits, labels)):
        return False
    return (
        labels.dtype is torch.int64 and logits.shape[-1] == vocab_size and labels.numel() == logits.shape[:-1].numel()
    )


def _next_token_loss(
    stock: Callable[..., Tensor],
    /,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """The Trainer gives `num_items_in_batch`, the labels in all the batches whose gradients it accumulates."""
    target = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    if not _can_fuse(logits, target := target.to(logits.device), vocab_size):
        return stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    target, reduction = target.reshape(logits.shape[:-1]), "mean" if num_items_in_batch is None else "sum"
    if isinstance(logits, DeferredLogits) and logits.is_deferred and logits.head:
        loss = deferred_cross_entropy(logits, target, ignore_index, reduction)
    else:
        # The backward pass reads the logits, and the caller is free to overwrite those that the model returns.
        kept = logits.clone() if logits.requires_grad and torch.is_grad_enabled() else logits.detach()
        loss = fused.cross_entropy(kept, target, ignore_index=ignore_index, reduction=reduction, class_dim=-1)
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return (loss if num_items_in_batch is None else loss / num_items_in_batch).float()


class NextTokenLoss:
    def __init__(self, model: nn.Module, assigned: Callable[..., Tensor] | None) -> None:
        self.model, self.assigned = weakref.ref(model), assigned  # A cycle would keep a dropped model on the device.

    def stock(self) -> Callable[..., Tensor]:
        """The loss that the model would have now, had it not been patched."""
        losses = sys.modules["transformers.modeling_utils"].LOSS_MAPPING
        return self.assigned or losses.get(getattr(self.model(), "loss_type", None)) or losses["ForCausalLM"]

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        stock = self.stock()
        if not needs_stock_code(self):
            notices.count_loss()
            if (reason := as_in_forward(self, _refusal(stock))) is None:
                return _next_token_loss(stock, *args, **kwargs)
            notices.left_alone(self, "loss_function", reason)
        return stock(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, nn.Module]) -> NextTokenLoss:
        copied_model = memo.get(id(self.model()))
        return self if copied_model is None else NextTokenLoss(copied_model, self.assigned)

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the stock loss, so that it opens without tritops."""
        return operator.getitem, ((self.stock(),), 0)


def swap_in(model: nn.Module) -> str | None:
    """Give the model the fused loss, or else return why not."""
    if reason := _refusal(model.loss_function):
        return reason
    setattr(model, SLOT, NextTokenLoss(model, vars(model).get(SLOT)))
    return None


def swap_out(module: nn.Module) -> None:
    if isinstance(loss := vars(module).get(SLOT), NextTokenLoss):
        delattr(module, SLOT)
        if loss.assigned:
            setattr(module, SLOT, loss.assigned)

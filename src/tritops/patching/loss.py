"""The next-token loss, which stands in for a model's `loss_function`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tritops import fused
from tritops.patching.classes import can_fuse
from tritops.patching.logits import DeferredLogits

SLOT = "_loss_function"  # Where transformers keeps a loss that was assigned.


@dataclass(frozen=True)
class NextTokenLoss:
    stock: Callable[..., Tensor]

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """The Trainer gives `num_items_in_batch`, the labels in all the batches whose gradients it accumulates."""
        if not (isinstance(logits, DeferredLogits) or can_fuse(logits)) or logits.shape[-1] != vocab_size:
            return self.stock(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        if shift_labels.numel() == logits.shape[:-1].numel():
            shift_labels = shift_labels.reshape(logits.shape[:-1])
        target = shift_labels.to(logits.device)
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "reduction": "mean" if num_items_in_batch is None else "sum",
        }
        if isinstance(logits, DeferredLogits) and logits.is_deferred and logits.requires_grad:
            x, weight, bias = logits.operands
            loss = fused.linear_cross_entropy(x, weight, target, bias, **options)
        else:
            loss = fused.cross_entropy(logits, target, **options)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(loss.device)
        return (loss if num_items_in_batch is None else loss / num_items_in_batch).float()

    def __deepcopy__(self, memo: object) -> NextTokenLoss:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the stock loss, so that it opens without tritops."""
        return operator.getitem, ((self.stock,), 0)


def is_stock(model: Any) -> bool:
    return model.can_generate() and getattr(model.loss_function, "__name__", None) == "ForCausalLMLoss"


def swap_in(model: Any) -> None:
    model.loss_function = NextTokenLoss(model.loss_function)


def swap_out(module: nn.Module) -> None:
    if isinstance(vars(module).get(SLOT), NextTokenLoss):
        delattr(module, SLOT)

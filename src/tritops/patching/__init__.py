"""Swaps the fused layers into a transformers model."""

from __future__ import annotations

import collections
import logging
import warnings
from typing import TypeVar

from torch import nn

from tritops.patching import families, loss
from tritops.patching.classes import Patched, mix_in, stock_class
from tritops.patching.layers import DeferringHead, LargeDeferringHead
from tritops.runtime.errors import TritopsWarning

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("tritops")


def patch(model: Model, *, defer_logits: bool | None = None) -> Model:
    """Make this Llama, Mistral, Qwen2, Qwen3 or GPT-2, or those that it wraps, use the fused layers. Returns `model`.

    Args:
        defer_logits: In training, compute the logits only if they are read, which saves memory and costs a little
            time. By default only those of a gigabyte or more are deferred.
    """
    unpatch(model)
    found = list(families.models_in(model))
    swapped: collections.Counter[str] = collections.Counter()
    refused = [] if found else [f"all of it (the families that it knows are {', '.join(families.FAMILIES)})"]
    for root, family in found:
        for name, module, swap in families.places(root, family):
            if swap.layer is LargeDeferringHead and defer_logits is not None:
                if not defer_logits:
                    continue
                swap = swap._replace(layer=DeferringHead)
            if reason := swap.refusal(module):
                refused.append(f"{name} ({reason})")
            else:
                mix_in(swap.layer, module)
                swapped[name] += 1
        if loss.is_stock(root):
            loss.swap_in(root)
            swapped["loss_function"] += 1
        elif root.can_generate():
            refused.append("loss_function (it is not the usual one)")
    if swapped:
        log.info("patched %s: %s", type(model).__name__, ", ".join(f"{n} {name}" for name, n in swapped.items()))
    if refused:
        message = f"tritops.patch leaves alone in {type(model).__name__}: {', '.join(dict.fromkeys(refused))}"
        warnings.warn(message, TritopsWarning, stacklevel=2)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`. Returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, Patched):
            module.__class__ = stock_class(type(module))
        loss.swap_out(module)
    return model

"""Says, once for each module, that a patched model is doing less than it could."""

from __future__ import annotations

import logging
import warnings
import weakref

from torch import Tensor, nn

from tritops.runtime.errors import TritopsWarning

log = logging.getLogger("tritops")

_warned: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
last_norms: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # Of the models whose loss is fused.
_losses = 0


def left_alone(owner: object, name: str, reason: str) -> None:
    if _warned.get(owner) != reason:
        _warned[owner] = reason
        warnings.warn(f"tritops.patch now leaves alone {name} ({reason})", TritopsWarning, stacklevel=2)


def count_loss() -> None:
    global _losses
    _losses += 1


def expect_loss(norm: nn.Module, result: Tensor) -> Tensor:
    """Log it if a gradient reaches the last norm's result, and the model's loss has not been called since."""
    if (node := result.grad_fn) is not None and norm in last_norms:
        before = _losses

        def check(_: object) -> None:
            if _losses == before and norm in last_norms:
                last_norms.discard(norm)
                log.warning(
                    "the fused loss was not used: the patched model's loss_function was not called with labels. The "
                    "Trainer with label smoothing, TRL and others compute a loss of their own, at PyTorch's speed."
                )

        node.register_prehook(check)
    return result

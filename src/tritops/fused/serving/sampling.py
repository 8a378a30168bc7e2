"""From (sequences, vocabulary) logits to the next tokens, with settings for each sequence."""

from __future__ import annotations

from numbers import Integral, Real

import torch
from torch import Tensor

from tritops.fused.serving.inference import call


def apply_repetition_penalties(
    logits: Tensor, prompt_mask: Tensor, output_mask: Tensor, repetition_penalties: Tensor
) -> None:
    """In place, where either mask is true: divide a positive logit by its row's penalty, and multiply any other."""
    call("repetition_penalties_", logits, prompt_mask, output_mask, repetition_penalties)


def _limits(logits: Tensor, k: Tensor | int | None, p: Tensor | float | None) -> list[Tensor | None]:
    if not isinstance(k, (Tensor, Integral, type(None))):
        raise TypeError(f"k must be an int, a tensor or None, not {k!r}")
    if not isinstance(p, Tensor | None) and not (isinstance(p, Real) and 0 <= p <= 1):
        raise ValueError(f"p must be from 0 to 1, a tensor or None, not {p!r}")
    return [
        limit if isinstance(limit, Tensor | None) else logits.new_full(logits.shape[:1], limit, dtype=dtype)
        for limit, dtype in ((k, torch.int64), (p, torch.float32))
    ]


def apply_top_k_top_p(logits: Tensor, k: Tensor | int | None, p: Tensor | float | None) -> Tensor:
    """Keep the `k` largest logits, and of those the fewest whose probabilities reach `p`. Returns `logits`, in which
    the others have become minus infinity, as has NaN.

    The largest logit is always kept, and so is any that equals a kept one. None, a `k` below 1 and a `p` of 1 set no
    limit.
    """
    call("top_k_top_p_", logits, *_limits(logits, k, p))
    return logits


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An int64 token for each sequence, drawn from the softmax of what `apply_top_k_top_p` would keep.

    The logits stay as they are. A row that has nothing above minus infinity gives token 0.
    """
    uniform = torch.rand(logits.shape[:1], generator=generator, dtype=torch.float32, device=logits.device)
    return call("top_k_top_p_sample", logits, *_limits(logits, top_k, top_p), uniform)

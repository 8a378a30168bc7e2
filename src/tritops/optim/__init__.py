"""Optimizers that unscale, check, clip and update in two passes over the gradients. They need no `enable()`."""

from tritops.optim.clipping import clip_grad_norm_
from tritops.optim.optimizers import SGD, Adam, AdamW
from tritops.optim.scaler import GradScaler

__all__ = ["SGD", "Adam", "AdamW", "GradScaler", "clip_grad_norm_"]

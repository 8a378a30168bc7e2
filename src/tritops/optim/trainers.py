"""How a step that unscales and skips by itself works with Accelerate and Lightning, which assume that none does.

Neither has a public way to be told. tests/optim/test_trainers.py fails if a release moves what this relies on.
"""

from __future__ import annotations

import sys

import torch
from torch import Tensor

_LIGHTNING = {"lightning", "lightning_fabric", "pytorch_lightning"}


class Unscaling(torch.optim.Optimizer):
    """An optimizer to which a GradScaler leaves unscaling and skipping, if `takes_scale` is set."""

    takes_scale = False

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Lightning reads True as "the gradients must stay scaled", and refuses to clip. So it alone is told False.

        It then calls `unscale_`, which these steps allow for, and which takes anything but fp16 gradients.
        """
        if self.takes_scale and sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] in _LIGHTNING:
            params = (param for group in self.param_groups for param in group["params"])
            return any(param.grad is not None and param.grad.dtype is torch.float16 for param in params)
        return self.takes_scale

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: bool) -> None:
        self.takes_scale = value

    def _report_skip(self, skipped: Tensor) -> None:
        """Accelerate wraps `step`, and takes a call of it for an update. Correct that, which waits for the device."""
        step = vars(self).get("step")
        if step is None or getattr(step, "__module__", None) != "accelerate.optimizer":
            return
        if skipped.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        for cell in step.__closure__:
            if hasattr(cell.cell_contents, "_accelerate_step_called"):
                cell.cell_contents._accelerate_step_called = not skipped

"""What our optimizers add to torch.optim's: the fused step, master weights, narrow moments and their checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tritops.dispatch import own
from tritops.ops.step_fallback import check_dense
from tritops.optim import checkpoints, shards
from tritops.optim.buckets import Bucket, Sorting
from tritops.optim.shards import Placement
from tritops.runtime.dtypes import HALVES

_MASTER = "master_param"
_OPTIONS = ("max_grad_norm", "master_weights", "moment_dtype")

Group = dict[str, Any]
Work = list[tuple[Bucket, list[list[Tensor]]]]


class Fused(torch.optim.Optimizer):
    """Goes before a torch.optim class, whose arguments, parameter groups and state keys it keeps.

    Attributes:
        grad_norm: The last step's global norm of the unscaled gradients before clipping, on the device. None if the
            step neither clipped nor had a scaler.
        step_skipped: Whether the last step was skipped for overflow, as a bool on the device.
        overflow: The same as an fp32 0 or 1, which is how a GradScaler takes it.
    """

    grad_norm: Tensor | None = None
    step_skipped: Tensor | None = None
    overflow: Tensor | None = None
    _step_supports_amp_scaling = True  # Any GradScaler then leaves unscaling and skipping to `step`.
    _sorting: Sorting | None = None
    _required: tuple[str, ...] = ()  # Settings that tell this optimizer's checkpoints from another's.

    def __init__(
        self,
        params: Any,
        *args: Any,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        moment_dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {max_grad_norm}")
        if moment_dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"moment_dtype must be None, torch.float32 or torch.bfloat16, not {moment_dtype}")
        if kwargs.get("differentiable"):
            raise ValueError("tritops.optim does not support differentiable=True")
        self.max_grad_norm, self.master_weights, self.moment_dtype = max_grad_norm, master_weights, moment_dtype
        super().__init__(params, *args, **kwargs)

    def _moment_keys(self, group: Group) -> tuple[str, ...]:
        """The state tensors that a group's parameters need, each shaped like its parameter."""
        raise NotImplementedError

    def _update(self, ops: Any, group: Group, lists: list[list[Tensor]], begin: list[Any]) -> tuple[Tensor, ...]:
        """Call the op, on the parameters, gradients, masters, steps and moments of one bucket."""
        raise NotImplementedError

    def _dtypes(self, param: Tensor, group: Group) -> dict[str, torch.dtype]:
        master = {_MASTER: torch.float32} if self.master_weights and param.dtype in HALVES else {}
        return dict.fromkeys(self._moment_keys(group), self.moment_dtype or master.get(_MASTER, param.dtype)) | master

    def _sort(self) -> Sorting:
        """Sort the parameters, which raises if they are not supported, and only then make the state that they lack."""
        sorting = Sorting(self)
        for bucket in sorting.buckets:
            for param in bucket.owners:
                state = self.state[param]
                if "step" not in state:
                    state["step"] = torch.zeros((), dtype=torch.float32, device=bucket.placement.device)
                for key, dtype in self._dtypes(param, self.param_groups[bucket.group]).items():
                    if key not in state:
                        state[key] = (
                            param.detach().to(dtype) if key == _MASTER else torch.zeros_like(param, dtype=dtype)
                        )
        sorting.adopt_state(self)
        return sorting

    def _gather(self, sorting: Sorting | None) -> Work | None:
        """Each bucket with its lists, or None if the sorting no longer holds."""
        if sorting is None or (grads := sorting.current_grads(self)) is None:
            return None
        work = []
        for bucket in sorting.buckets:
            dtypes = self._dtypes(bucket.owners[0], self.param_groups[bucket.group])
            try:
                masters = bucket.state(self, _MASTER) if dtypes.pop(_MASTER, None) else []
                state = [bucket.state(self, key) for key in ("step", *dtypes)]
            except KeyError:  # A setting that needs more state was switched on.
                return None
            work.append((bucket, [bucket.params(), bucket.grads(grads), masters, *state]))
        if len(work) > 1:  # One bucket's op refuses for itself, before it writes.
            check_dense(chain.from_iterable(lists[1] for _, lists in work))
        return work

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Unscale, check, clip and update. The gradients themselves are left as they were."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    def _step(self, scale: Tensor | None, found_inf: Tensor | None) -> None:
        ops, work = own.ops(), self._gather(self._sorting)
        if work is None:
            self._sorting = self._sort()
            work = self._gather(self._sorting) or []
        check = scale is not None or found_inf is not None
        self.grad_norm = self.step_skipped = self.overflow = measured = None
        if work and (check or self.max_grad_norm is not None):
            placed: dict[Placement, list[Tensor]] = {}
            for bucket, lists in work:
                placed.setdefault(bucket.placement, []).extend(lists[1])
            measured = shards.total(
                (place, ops.optim_measure.default(grads, _on(place.device, scale))) for place, grads in placed.items()
            )
        for bucket, lists in work:
            group, device = self.param_groups[bucket.group], bucket.placement.device
            lr = group["lr"]
            rate = (_on(device, lr), 0.0) if isinstance(lr, Tensor) and not lr.is_cpu else (None, float(lr))
            begin = [
                _on(device, measured),
                _on(device, scale),
                _on(device, found_inf),
                check,
                self.max_grad_norm,
                *rate,
            ]
            norm, self.step_skipped, self.overflow = self._update(ops, group, lists, begin)
            self.grad_norm = None if measured is None else norm

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _OPTIONS}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {checkpoints.VERSION_KEY: checkpoints.VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes torch.optim's checkpoints too. State keeps its precision, whatever the parameter's."""
        with checkpoints.restoring(self, self._required, self._restore):
            super().load_state_dict(state_dict)
        self._sorting = None  # It holds the old state.

    def _restore(self, saved: dict[str, Any], param: Tensor, group: Group) -> dict[str, Any]:
        dtypes, has_velocity = self._dtypes(param, group), saved.get("momentum_buffer") is not None
        if getattr(saved.get(_MASTER), "dtype", None) is not torch.float32:
            dtypes.pop(_MASTER, None)  # torch.optim made this checkpoint, so the parameter is the best there is.
        if not has_velocity:
            dtypes.pop("momentum_buffer", None)
        step = torch.as_tensor(saved.get("step", has_velocity))  # torch.optim's SGD counts no steps.
        state = {key: checkpoints.fitted(saved, key, param, dtype) for key, dtype in dtypes.items()}
        return {"step": step.to(shards.placement_of(param).device, torch.float32, copy=True), **state}


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)

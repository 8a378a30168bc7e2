"""What our optimizers add to torch.optim's: the fused step, master weights, narrow moments and their checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tritops.dispatch import own
from tritops.optim import buckets, shards
from tritops.optim.buckets import Bucket
from tritops.optim.shards import Placement
from tritops.runtime.dtypes import FLOATS, HALVES

CHECKPOINT_VERSION = 1
_VERSION_KEY = "tritops_version"
_MASTER = "master_param"
_OPTIONS = ("max_grad_norm", "master_weights", "moment_dtype")

Group = dict[str, Any]


class Fused(torch.optim.Optimizer):
    """Goes before a torch.optim class, whose arguments, parameter groups and state keys it keeps.

    Attributes:
        grad_norm: The last step's global norm of the unscaled gradients before clipping, on the device. None if the
            step neither clipped nor had a scaler.
        step_skipped: Whether the last step was skipped for overflow, as a bool on the device.
    """

    grad_norm: Tensor | None = None
    step_skipped: Tensor | None = None
    _step_supports_amp_scaling = True  # Any GradScaler then leaves unscaling and skipping to `step`.
    _sorted: tuple[list[object], list[Bucket]] = ([], [])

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

    def _update(self, ops: Any, group: Group, lists: list[list[Tensor]], begin: list[Any]) -> tuple[Tensor, Tensor]:
        """Call the op, on the parameters, gradients, masters, steps and moments of one bucket."""
        raise NotImplementedError

    def _dtypes(self, param: Tensor, group: Group) -> dict[str, torch.dtype]:
        master = {_MASTER: torch.float32} if self.master_weights and param.dtype in HALVES else {}
        return dict.fromkeys(self._moment_keys(group), self.moment_dtype or master.get(_MASTER, param.dtype)) | master

    def _complete(self, bucket: Bucket) -> None:
        for param in bucket.owners:
            state = self.state[param]
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=bucket.placement.device)
            for key, dtype in self._dtypes(param, self.param_groups[bucket.group]).items():
                if state.get(key) is None:
                    state[key] = param.detach().to(dtype) if key == _MASTER else torch.zeros_like(param, dtype=dtype)
        bucket.states = [self.state[param] for param in bucket.owners]

    def _gather(self) -> list[tuple[Bucket, list[list[Tensor]]]]:
        """Each bucket with its lists. Whatever is wrong with the gradients is raised before any state is made."""
        seen, sorted_buckets = self._sorted
        is_stale = not buckets.same(seen, buckets.witnesses(self))
        if is_stale:
            sorted_buckets = buckets.sort(self)
        grads = [bucket.grads() for bucket in sorted_buckets]
        if unsupported := {first.dtype for first, *_ in grads if first.dtype not in FLOATS}:
            raise RuntimeError(f"tritops.optim supports real floating-point parameters, not {unsupported.pop()}")
        work = []
        for bucket, gradients in zip(sorted_buckets, grads):
            dtypes = self._dtypes(bucket.owners[0], self.param_groups[bucket.group])
            if is_stale or not dtypes.keys() <= bucket.states[0].keys():
                self._complete(bucket)
            masters = bucket.state(_MASTER) if dtypes.pop(_MASTER, None) else []
            work.append((bucket, [bucket.params(), gradients, masters, bucket.steps(), *map(bucket.state, dtypes)]))
        if is_stale:
            self._sorted = buckets.witnesses(self), sorted_buckets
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
        ops, work = own.ops(), self._gather()
        check = scale is not None or found_inf is not None
        self.grad_norm = self.step_skipped = measured = None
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
            norm, self.step_skipped = self._update(ops, group, lists, begin)
            self.grad_norm = None if measured is None else norm

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _OPTIONS}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {_VERSION_KEY: CHECKPOINT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes torch.optim's checkpoints too. State keeps its precision, which torch.optim would cut to the parameter's."""
        restored = self._restore(state_dict)
        super().load_state_dict(state_dict | {"state": {}})
        self.state.update(restored)

    def _restore(self, checkpoint: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        if (version := checkpoint.get(_VERSION_KEY, 0)) > CHECKPOINT_VERSION:
            raise ValueError(f"the checkpoint has format {version}, and this tritops reads up to {CHECKPOINT_VERSION}")
        if not {"state", "param_groups"} <= checkpoint.keys():
            raise ValueError("this is not an optimizer checkpoint: it lacks 'state' or 'param_groups'")
        groups = checkpoint["param_groups"]
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"the checkpoint's groups have {sizes[0]} parameters, and the optimizer's {sizes[1]}")
        if missing := {key for group in groups for key in self._required if key not in group}:
            raise ValueError(f"the checkpoint is of another optimizer: it lacks {sorted(missing)}")
        params = chain.from_iterable(group["params"] for group in self.param_groups)
        names = [(name, group) for group in groups for name in group["params"]]
        return {
            param: self._restore_one(name, saved, param, group)
            for (name, group), param in zip(names, params)
            if (saved := checkpoint["state"].get(name))
        }

    _required: tuple[str, ...] = ()  # Settings that tell this optimizer's checkpoints from another's.

    def _restore_one(self, name: object, saved: dict[str, Any], param: Tensor, group: Group) -> dict[str, Any]:
        # torch.optim's SGD counts no steps, but has taken one if it has a buffer.
        step = saved.get("step", float(saved.get("momentum_buffer") is not None))
        state = {"step": torch.as_tensor(step).to(shards.placement_of(param).device, torch.float32, copy=True)}
        for key, dtype in self._dtypes(param, group).items():
            value = saved.get(key)
            if key == _MASTER and (value is None or value.dtype is not dtype):
                continue  # torch.optim made this checkpoint, so the parameter is the best there is.
            if value is None and key == "momentum_buffer":
                continue
            if not isinstance(value, Tensor) or value.shape != param.shape:
                found = tuple(value.shape) if isinstance(value, Tensor) else value
                raise ValueError(f"parameter {name} has shape {tuple(param.shape)}, but its saved {key} is {found}")
            state[key] = torch.empty_like(param, dtype=dtype).copy_(value)
        return state


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)

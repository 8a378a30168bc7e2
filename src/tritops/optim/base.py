"""What our optimizers add to torch.optim's: the fused step, master weights, bf16 moments and their checkpoints."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import chain
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tritops.dispatch import custom_ops
from tritops.ops.optim.step_fallback import check_dense
from tritops.optim import checkpoints, shards
from tritops.optim.buckets import Bucket, Bucketing, Keys
from tritops.optim.checkpoints import Checkpoint, Group, State
from tritops.optim.shards import Placement
from tritops.optim.state_cache import CachedState
from tritops.optim.trainers import Unscaling
from tritops.runtime.dtypes import FLOATS, HALVES, opmath

_MASTER = "master_param"
_OPTIONS = ("max_grad_norm", "master_weights", "moment_dtype")

Closure = Callable[[], Any] | None  # It may return anything, which `step` passes on.


class Lists(NamedTuple):
    """One bucket's tensors. `masters` is empty for parameters that have none."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    masters: Sequence[Tensor]
    steps: Sequence[Tensor]
    moments: list[Sequence[Tensor]]  # In the order of `_moment_keys`.

    def arguments(self, moments: int) -> list[Sequence[Tensor]]:
        """The first arguments of an op that takes this many lists of moments. Those that are not used are empty."""
        unused: list[Sequence[Tensor]] = [[]] * (moments - len(self.moments))
        return [self.params, self.grads, self.masters, self.steps, *self.moments, *unused]


class StepInputs(NamedTuple):
    """The arguments that follow the lists in every optimizer's op."""

    measured: Tensor | None  # The result of `optim_measure`, summed over all buckets and ranks.
    scale: Tensor | None
    found_inf: Tensor | None
    check: bool  # Whether to skip the step if a gradient is not finite.
    max_norm: float | None
    lr_tensor: Tensor | None  # If given, it takes the place of `lr`.
    lr: float


class Fused(Unscaling, CachedState):
    """A mixin that goes before a torch.optim class, whose arguments, parameter groups and state keys it keeps.

    Attributes:
        grad_norm: The last step's global norm of the unscaled gradients before clipping, on the device. None if the
            step neither clipped nor had a scaler.
        step_skipped: Whether the last step was skipped for overflow, as a bool on the device.
        overflow: The same as an fp32 0 or 1, which is how a GradScaler takes it.
    """

    grad_norm: Tensor | None = None
    step_skipped: Tensor | None = None
    overflow: Tensor | None = None
    takes_scale = True
    _bucketing: Bucketing | None = None
    _required: tuple[str, ...] = ()  # Settings that tell this optimizer's checkpoints from another's.

    def __init__(
        self,
        params: ParamsT,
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

    def _update(self, ops: ModuleType, group: Group, lists: Lists, inputs: StepInputs) -> tuple[Tensor, ...]:
        """Call this optimizer's op in `ops` on one bucket. Returns `grad_norm`, `step_skipped` and `overflow`."""
        raise NotImplementedError

    def _steps_taken(self, state: State, group: Group) -> Tensor | float | None:
        """How many steps a parameter with this state has taken, going by a checkpoint or the user's own entries."""
        raise NotImplementedError

    def _has_master(self, param: Tensor) -> bool:
        return self.master_weights and param.dtype in HALVES

    def _keys(self, param: Tensor, group: Group) -> Keys:
        return _MASTER if self._has_master(param) else None, "step", *self._moment_keys(group)

    def _moment_dtype(self, param: Tensor, saved: object = None) -> torch.dtype:
        """Unless a dtype was asked for, a saved moment is not narrowed below what the step computes in."""
        is_wide = self._has_master(param) or getattr(saved, "dtype", param.dtype) is not param.dtype
        return self.moment_dtype or (opmath(param.dtype) if is_wide else param.dtype)

    def _make_state(self) -> None:
        """Raise if a parameter is not supported, and only then make the state that they lack."""
        active = [(param, group) for group in self.param_groups for param in group["params"] if param.grad is not None]
        check_dense(param.grad for param, _ in active)
        if unsupported := {param.dtype for param, _ in active} - FLOATS:
            raise RuntimeError(f"tritops.optim supports real floating-point parameters, not {unsupported.pop()}")
        for param, group in active:
            self._init_state(self.state[param], param, group)

    def _init_state(self, state: State, param: Tensor, group: Group) -> None:
        step = state.get("step")
        if (
            not isinstance(step, Tensor)
            or step.dtype is not torch.float32
            or step.device != shards.unwrap(param).device
        ):
            state["step"] = _step_tensor(self._steps_taken(state, group) or 0, param)
        for key in self._moment_keys(group):
            if state.get(key) is None:
                state[key] = torch.zeros_like(param, dtype=self._moment_dtype(param))
        if self._has_master(param) and state.get(_MASTER) is None:
            state[_MASTER] = param.detach().float()

    def _collect_lists(self, bucketing: Bucketing | None) -> list[tuple[Bucket, Lists]] | None:
        """Each bucket with its lists, or None if the buckets are out of date."""
        if bucketing is None or (grads := bucketing.current_grads(self)) is None:
            return None
        keys = [self._keys(bucket.params[0], self.param_groups[bucket.group]) for bucket in bucketing.buckets]
        try:
            states = self._state_lists((bucketing, keys), functools.partial(bucketing.state_lists, keys))
        except KeyError:  # State was deleted, or a setting that needs more was switched on.
            return None
        work = []
        for bucket, (masters, steps, *moments) in zip(bucketing.buckets, states):
            params, bucket_grads = bucket.params_and_grads(grads)
            work.append((bucket, Lists(params, bucket_grads, masters, steps, moments)))
        return work

    @torch.compiler.disable
    def step(self, closure: Closure = None) -> Any:
        """Unscale, check, clip and update. The gradients themselves are left as they were."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    def _step(self, scale: Tensor | None, found_inf: Tensor | None) -> None:
        ops, work = custom_ops.ops(), self._collect_lists(self._bucketing)
        if work is None:
            self._make_state()
            self._bucketing = Bucketing(self, self._keys)
            work = self._collect_lists(self._bucketing) or []
        check = scale is not None or found_inf is not None
        self.grad_norm = self.step_skipped = self.overflow = measured = None
        if work and (check or self.max_grad_norm is not None):
            by_placement: dict[Placement, list[Tensor]] = {}
            for bucket, lists in work:
                by_placement.setdefault(bucket.placement, []).extend(lists.grads)
            measured = shards.total(
                (place, ops.optim_measure.default(grads, _on(place.device, scale)))
                for place, grads in by_placement.items()
            )
        elif len(work) > 1:  # Otherwise the first op sees every gradient, and refuses before anything is written.
            check_dense(chain.from_iterable(lists.grads for _, lists in work))
        for bucket, lists in work:
            group, device = self.param_groups[bucket.group], bucket.placement.device
            lr = group["lr"]
            is_on_device = isinstance(lr, Tensor) and not lr.is_cpu
            inputs = StepInputs(
                measured=_on(device, measured),
                scale=_on(device, scale),
                found_inf=_on(device, found_inf),
                check=check,
                max_norm=self.max_grad_norm,
                lr_tensor=_on(device, lr) if is_on_device else None,
                lr=0.0 if is_on_device else float(lr),
            )
            norm, self.step_skipped, self.overflow = self._update(ops, group, lists, inputs)
            self.grad_norm = None if measured is None else norm
        if check and self.step_skipped is not None:
            self._report_skip(self.step_skipped)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _OPTIONS}

    def state_dict(self) -> Checkpoint:
        return super().state_dict() | {checkpoints.VERSION_KEY: checkpoints.VERSION}

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        """Takes torch.optim's checkpoints too. Every key is kept, and fp32 state of a half parameter stays fp32."""
        with checkpoints.restoring(self, self._required, self._restore, self._restore_group):
            super().load_state_dict(state_dict)
        self._bucketing = None  # The state may have other dtypes now.

    def _restore_group(self, saved: Group) -> Group:
        """The settings with which to go on from a saved group."""
        return saved

    def _saved_moments(self, saved: State, group: Group) -> tuple[str, ...]:
        """The moments that a parameter's saved state must have. Raises if this optimizer cannot go on from it."""
        raise NotImplementedError

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        moments = self._saved_moments(saved, group)
        dtypes = {key: self._moment_dtype(param, saved.get(key)) for key in moments}
        if self._has_master(param) and saved.get(_MASTER) is not None:
            dtypes[_MASTER] = torch.float32
        state = checkpoints.copied(saved, param, dtypes)
        if moments or "step" in saved:
            state["step"] = _step_tensor(checkpoints.step_count(self._steps_taken(saved, group)), param)
        return state


def _step_tensor(count: Tensor | float, param: Tensor) -> Tensor:
    return torch.full((), float(count), dtype=torch.float32, device=shards.placement_of(param).device)


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)

"""The optimizers that subclass their torch.optim namesakes, with their arguments and state keys."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from tritops.optim.checkpoints import DECOUPLED, Group, State
from tritops.optim.optimizers import codes
from tritops.optim.optimizers.codes import NON_NEGATIVE, SIGNED
from tritops.optim.optimizers.elementwise import Elementwise

_MOMENTUM_BUFFER = "momentum_buffer"


class _FusedAdam(Elementwise):
    _op = "optim_adam_"
    _moments: ClassVar = {"exp_avg": SIGNED, "exp_avg_sq": NON_NEGATIVE, "max_exp_avg_sq": NON_NEGATIVE}
    _required = ("lr", "betas", "eps", "weight_decay")
    _foreign = ("always_adapt", "grad_averaging")

    def _moment_keys(self, group: Group) -> tuple[str, ...]:
        return tuple(self._moments)[: 3 if group.get("amsgrad") else 2]

    def _steps_taken(self, state: State, group: Group) -> Tensor | float | None:
        return state.get("step", group.get("step") if "exp_avg" in state else None)  # FusedAdam counts by the group.

    def _restore_group(self, saved: Group) -> Group:
        """Apex's FusedAdam does not save its kind of weight decay, which by default is decoupled."""
        saved = super()._restore_group(saved)
        if "bias_correction" not in saved:
            return saved
        decoupled = saved.get(DECOUPLED, self.defaults[DECOUPLED])
        if saved["weight_decay"] and not decoupled:
            if DECOUPLED not in saved:
                raise ValueError(
                    "the checkpoint is of a FusedAdam and does not say how its weights decay; load it into AdamW, or "
                    f"if it had adam_w_mode=False, set {DECOUPLED!r} to False in its groups"
                )
            if isinstance(self, torch.optim.AdamW):
                raise ValueError("the checkpoint is of a FusedAdam with adam_w_mode=False; load it into Adam")
        return saved | {DECOUPLED: decoupled}

    def _saved_moments(self, saved: State, group: Group) -> tuple[str, ...]:
        if not group.get("bias_correction", True):
            raise ValueError("the checkpoint is of a FusedAdam with bias_correction=False, which Adam lacks")
        return super()._saved_moments(saved, group)

    def _settings(self, group: Group) -> tuple[object, ...]:
        return *map(float, group["betas"]), group["weight_decay"], group["eps"], group[DECOUPLED]


class Adam(_FusedAdam, torch.optim.Adam):
    """`torch.optim.Adam` with the options of `tritops.optim`."""


class AdamW(_FusedAdam, torch.optim.AdamW):
    """`torch.optim.AdamW` with the options of `tritops.optim`."""


class SGD(Elementwise, torch.optim.SGD):
    """`torch.optim.SGD` with the options of `tritops.optim`."""

    _op = "optim_sgd_"
    _moments: ClassVar = {_MOMENTUM_BUFFER: SIGNED}
    _required = ("lr", "momentum", "dampening", "weight_decay")

    def _moment_keys(self, group: Group) -> tuple[str, ...]:
        return (_MOMENTUM_BUFFER,) if group["momentum"] else ()

    def _steps_taken(self, state: State, group: Group) -> Tensor | float | None:
        return state.get("step", codes.holds(state, _MOMENTUM_BUFFER))  # torch.optim's SGD counts no steps.

    def _saved_moments(self, saved: State, group: Group) -> tuple[str, ...]:
        return () if saved.get(_MOMENTUM_BUFFER) is None else (_MOMENTUM_BUFFER,)

    def _init_state(self, state: State, param: Tensor, group: Group) -> None:
        if group["momentum"] and not codes.holds(state, _MOMENTUM_BUFFER):
            state.pop("step", None)  # The kernel starts a buffer from the gradient at step 1.
        super()._init_state(state, param, group)

    def _settings(self, group: Group) -> tuple[object, ...]:
        return group["momentum"], group["dampening"], float(group["weight_decay"]), group["nesterov"]


class Adagrad(Elementwise, torch.optim.Adagrad):
    """`torch.optim.Adagrad` with the options of `tritops.optim`."""

    _op = "optim_adagrad_"
    _moments: ClassVar = {"sum": NON_NEGATIVE}
    _required = ("lr", "lr_decay", "eps", "weight_decay")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """torch.optim makes its state here, and torch.distributed.checkpoint takes that to be all. So ours is too."""
        super().__init__(*args, **kwargs)
        for group in self.param_groups:
            for param in filter(torch.is_floating_point, group["params"]):
                self._check_param(param, group)
                self.state[param].clear()
                self._init_state(self.state[param], param, group)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """torch.optim would look for a step count in state that belongs to no parameter."""
        super().__setstate__(attributes | {"state": {}})
        self.state = attributes["state"]

    def share_memory(self) -> None:
        """All of the state, since master weights and 8-bit moments have keys that torch.optim does not know."""
        for state in self.state.values():
            for value in state.values() if isinstance(state, dict) else ():
                if isinstance(value, Tensor):
                    value.share_memory_()

    def _new_moment(self, param: Tensor) -> Tensor:
        return torch.full_like(param, self.defaults["initial_accumulator_value"], dtype=self._moment_dtype(param))

    def _settings(self, group: Group) -> tuple[object, ...]:
        return group["lr_decay"], group["weight_decay"], group["eps"]


class RMSprop(Elementwise, torch.optim.RMSprop):
    """`torch.optim.RMSprop` with the options of `tritops.optim`."""

    _op = "optim_rmsprop_"
    _moments: ClassVar = {"square_avg": NON_NEGATIVE, _MOMENTUM_BUFFER: SIGNED, "grad_avg": SIGNED}
    _required = ("lr", "alpha", "eps", "weight_decay", "momentum")

    def _moment_keys(self, group: Group) -> tuple[str, ...]:
        return "square_avg", *[_MOMENTUM_BUFFER] * (group["momentum"] > 0), *["grad_avg"] * bool(group.get("centered"))

    def _check_param(self, param: Tensor, group: Group) -> None:
        super()._check_param(param, group)
        if self._has_codes and group.get("centered"):
            raise ValueError("centered RMSprop subtracts one moment from another, for which 8 bits are too few")

    def _settings(self, group: Group) -> tuple[object, ...]:
        return group["alpha"], group["weight_decay"], group["eps"], group["momentum"]

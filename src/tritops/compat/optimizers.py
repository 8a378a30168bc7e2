"""What the FusedAdam and FusedSGD of Apex and TransformerEngine have in common."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from tritops.compat import multi_tensor
from tritops.optim import checkpoints, shards
from tritops.runtime import torch_private
from tritops.runtime.dtypes import HALVES

Group = dict[str, Any]
Closure = Callable[[], Any] | None


class Base(torch.optim.Optimizer):
    set_grad_none: bool | None = None
    use_decoupled_grad = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            key: value for key, value in vars(self).items() if not key.startswith("_") and key != "step"
        }

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        to_none = set_to_none if set_to_none is not None else self.set_grad_none is not False
        if not self.use_decoupled_grad:
            return super().zero_grad(to_none)
        for param in chain.from_iterable(group["params"] for group in self.param_groups):
            if (grad := getattr(param, "decoupled_grad", None)) is not None:
                param.decoupled_grad = None if to_none else grad.zero_()

    def _begin(self, closure: Closure) -> tuple[Any, list[list[tuple[Tensor, Tensor]]]]:
        """The closure's loss, and each group's parameters with their gradients."""
        with torch.enable_grad():
            loss = closure() if closure else None
        name = "decoupled_grad" if self.use_decoupled_grad else "grad"
        groups = [
            [(param, grad) for param in group["params"] if (grad := getattr(param, name, None)) is not None]
            for group in self.param_groups
        ]
        if any(grad.is_sparse for pairs in groups for _, grad in pairs):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
        return loss, groups


def _columns(members: list[list[Tensor]]) -> list[list[Tensor]]:
    return [list(map(shards.unwrap, column)) for column in zip(*members)]


def _clear_flag(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


class Adam(Base):
    """The step count belongs to a group. The state keys are `exp_avg`, `exp_avg_sq` and `master_param`."""

    moment_dtype = torch.float32
    store_param_remainders = False

    def __init__(
        self, params: Any, defaults: Group, amsgrad: bool, adam_w_mode: bool, capturable: bool, master_weights: bool
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support amsgrad")
        super().__init__(params, defaults)
        self.adam_w_mode, self.capturable, self.master_weights = int(adam_w_mode), capturable, master_weights
        self._step_supports_amp_scaling = capturable
        for group in self.param_groups:
            if capturable and group["params"]:
                group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32).to(group["params"][0].device, copy=True)

    def _dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        dtypes = dict.fromkeys(("exp_avg", "exp_avg_sq"), self.moment_dtype)
        if self.master_weights and param.dtype in HALVES:
            split = self.store_param_remainders and param.dtype is torch.bfloat16
            dtypes["master_param"] = torch.int16 if split else torch.float32
        return dtypes

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Make whatever state the parameter lacks. The constructor's `store_param_remainders` decides its form."""
        state = self.state[param]
        for key, dtype in self._dtypes(param).items():
            if key not in state:
                is_copy = key == "master_param" and dtype is torch.float32
                state[key] = param.detach().float() if is_copy else torch.zeros_like(param, dtype=dtype)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def restore(saved: dict[str, Any], param: Tensor, group: Group) -> dict[str, Any]:
            dtypes = {key: dtype for key, dtype in self._dtypes(param).items() if key in saved}
            return {key: checkpoints.fitted(saved, key, param, dtype) for key, dtype in dtypes.items()}

        with checkpoints.restoring(self, self.defaults.keys() - {"differentiable"}, restore):
            super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Closure = None, grad_scaler: Any = None) -> Any:
        loss, groups = self._begin(closure)
        for group, pairs in zip(self.param_groups, groups):
            if not pairs:
                continue
            by_master: dict[torch.dtype | None, list[list[Tensor]]] = {}
            for param, grad in pairs:
                self.initialize_state(param)
                dtypes, state = self._dtypes(param), self.state[param]
                by_master.setdefault(dtypes.get("master_param"), []).append([grad, param, *map(state.get, dtypes)])
            flag, *extra = self._advance(group, pairs[0][0].device, grad_scaler)
            decay = group["bias_correction"], group["weight_decay"]
            settings = group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode, *decay, *extra
            for master, members in by_master.items():
                self._kernel(master)(0, flag, _columns(members), *settings)
        return loss

    def _advance(self, group: Group, device: torch.device, scaler: Any) -> tuple[Tensor, ...]:
        """Count a step, and return the overflow flag. A capturable step also needs the inverse scale."""
        flag = _clear_flag(device)
        if not self.capturable:
            group["step"] = group.get("step", 0) + 1
            return (flag,)
        inverse = torch.ones(1, device=device)
        if scaler is not None:
            flag += torch_private.find_overflow(scaler, self).to(device).reshape(1) != 0
            if (scale := torch_private.pending_scale(scaler, self)) is not None:
                inverse /= scale.to(device)
        for key, dtype, default in (("step", torch.int32, [0]), ("lr", torch.float32, None)):
            group[key] = torch.as_tensor(group.get(key, default), dtype=dtype, device=device)
        group["step"] += 1 - flag
        return flag, inverse

    def _kernel(self, master: torch.dtype | None) -> Callable[..., None]:
        if self.capturable:
            return (
                multi_tensor.multi_tensor_adam_capturable_master
                if master
                else multi_tensor.multi_tensor_adam_capturable
            )
        return (
            multi_tensor.multi_tensor_adam_param_remainder if master is torch.int16 else multi_tensor.multi_tensor_adam
        )


class FusedSGD(Base):
    """`materialize_master_grads` concerns only Apex's own AMP, so it has no effect."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = False,
    ) -> None:
        for name, value in {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}.items():
            if value < 0:
                raise ValueError(f"{name} must not be negative, but is {value}")
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov needs momentum and no dampening")
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss, groups = self._begin(closure)
        for group, pairs in zip(self.param_groups, groups):
            by_age: dict[bool, list[list[Tensor]]] = {}
            for param, grad in pairs:
                state = self.state[param]
                if is_first := "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(param)
                by_age.setdefault(is_first, []).append([grad, param, state["momentum_buffer"]])
            settings = [group[key] for key in ("weight_decay", "momentum", "dampening", "lr", "nesterov")]
            for is_first, members in by_age.items():
                arguments: tuple[Any, ...] = *settings, is_first, self.wd_after_momentum, 1.0
                multi_tensor.multi_tensor_sgd(0, _clear_flag(members[0][0].device), _columns(members), *arguments)
        return loss

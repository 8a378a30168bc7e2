"""The optimizers that only Apex has. Each keeps its original's state keys, so that their checkpoints agree."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from tritops.compat import amp_c, multi_tensor
from tritops.compat.optimizers import MASTER, MOMENTS, Base, Pairs, new_flag, scaling
from tritops.optim import checkpoints, shards
from tritops.optim.checkpoints import Checkpoint, Group, State
from tritops.optim.stepping import Closure
from tritops.optim.trainers import Unscaling


class _Optimizer(Base):
    _moments: tuple[str, ...]

    def __init__(self, params: ParamsT, defaults: Group, set_grad_none: bool, amsgrad: bool = False) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support amsgrad")
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return param.dtype

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        if saved and "betas" in self.defaults:
            checkpoints.step_count(group.get("step"))
        return checkpoints.copied(saved, param, dict.fromkeys(self._moments if saved else (), self._state_dtype(param)))

    def _restore_group(self, group: Group) -> Group:
        if "step" in group:
            checkpoints.step_count(group["step"])
        return super()._restore_group(group)

    def _check_groups(self, groups: list[Pairs]) -> None:
        pairs = list(chain.from_iterable(groups))
        self._check_pairs(pairs, "all its parameters")
        if any(shards.is_distributed(param) for param, _ in pairs):
            raise RuntimeError(f"{type(self).__name__} does not support DTensors: use tritops.optim")

    def _lists(self, pairs: Pairs) -> list[list[Tensor]]:
        """The gradients, the parameters and each moment, which starts as zeros."""
        params, grads = zip(*pairs)
        states = [self.state[param] for param in params]
        for param, state in zip(params, states):
            for key in self._moments:
                if key not in state:
                    state[key] = torch.zeros_like(param, dtype=self._state_dtype(param))
        moments = [[state[key] for state in states] for key in self._moments]
        return [list(grads), list(params), *moments]


def _settings(group: Group, *rest: object) -> tuple[Any, ...]:
    """The arguments that LAMB's and NovoGrad's functions both begin with, and then the `rest`."""
    settings = ("eps", "step", "bias_correction", "weight_decay", "grad_averaging")
    return group["lr"], *group["betas"], *(group[key] for key in settings), *rest


class FusedAdagrad(_Optimizer):
    _moments = ("sum",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay}, set_grad_none)
        self.adagrad_w_mode = int(adagrad_w_mode)

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss, groups = self._begin_step(closure)
        for group, pairs in zip(self.param_groups, groups):
            if pairs:
                settings = group["lr"], group["eps"], self.adagrad_w_mode, group["weight_decay"]
                amp_c.multi_tensor_adagrad(0, new_flag(pairs[0][0].device), self._lists(pairs), *settings)
        return loss


class FusedLAMB(_Optimizer):
    """It clips all groups together, and as in Apex a step overwrites each gradient with its update."""

    _moments = MOMENTS

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, set_grad_none, amsgrad)
        self.adam_w_mode, self.use_nvlamb = int(adam_w_mode), use_nvlamb

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss, groups = self._begin_step(closure)
        if grads := [grad for _, grad in chain.from_iterable(groups)]:
            flag = new_flag(grads[0].device)
            norm, _ = multi_tensor.multi_tensor_l2norm(0, flag, [grads])
        for group, pairs in zip(self.param_groups, groups):
            group["step"] = group.get("step", 0) + 1
            if pairs:
                settings = _settings(group, self.adam_w_mode, norm, self.defaults["max_grad_norm"], self.use_nvlamb)
                amp_c.multi_tensor_lamb(0, flag, self._lists(pairs), *settings)
        return loss


class FusedMixedPrecisionLamb(FusedLAMB, Unscaling):
    """It unscales, skips and counts steps on the device. Parameters of `reduced_precision_dtype` get fp32 masters."""

    takes_scale = True

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        lr, step = float(lr), int(step)  # If they were tensors, all groups would share them.
        settings = lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging
        super().__init__(params, *settings, max_grad_norm=max_grad_norm, use_nvlamb=use_nvlamb)
        self.reduced_precision_dtype, self.defaults["step"] = reduced_precision_dtype, step
        for group in self.param_groups:
            group.setdefault("step", step)
        self._move_settings()

    def _move_settings(self) -> None:
        """Each group's rate and count are tensors on the device, whatever a schedule or a checkpoint has put there."""
        device = next(param.device for group in self.param_groups for param in group["params"])
        for group in self.param_groups:
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device)
            group["step"] = torch.as_tensor(group["step"], dtype=torch.int32, device=device).view(1)

    def _state_dtype(self, param: Tensor) -> torch.dtype:
        return torch.float32 if param.dtype is self.reduced_precision_dtype else param.dtype

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        master = saved.pop(MASTER, None)
        state = super()._restore(saved, param, group)
        if master is not None and param.dtype is self.reduced_precision_dtype:  # Any other would go stale.
            state |= checkpoints.copied({MASTER: master}, param, {MASTER: torch.float32})
        return state

    def _with_masters(self, pairs: Pairs) -> list[list[Tensor]]:
        grads, params, *moments = self._lists(pairs)
        for param in params:
            if MASTER not in self.state[param]:
                self.state[param][MASTER] = param.detach().to(torch.float32, copy=True)
        return [grads, [self.state[param][MASTER] for param in params], *moments, params]

    @torch.no_grad()
    def step(self, closure: Closure = None, grad_scaler: torch.amp.GradScaler | None = None) -> Any:
        loss, groups = self._begin_step(closure)
        if not (grads := [grad for _, grad in chain.from_iterable(groups)]):
            return loss
        self._move_settings()
        found, scale = scaling(self, grad_scaler)
        flag = new_flag(grads[0].device)
        one = torch.ones_like(flag, dtype=torch.float32)
        if found is not None:
            flag += found.to(flag.device).reshape(1) != 0
        scale = one if scale is None else scale.to(flag.device)
        norm, _ = amp_c.multi_tensor_l2norm_mp(0, flag, [grads])
        rest = norm, self.defaults["max_grad_norm"] * scale, self.use_nvlamb, found, one / scale
        for group, pairs in zip(self.param_groups, groups):
            group["step"] += 1 - flag
            for has_master in (False, True):
                if part := [pair for pair in pairs if (pair[0].dtype is self.reduced_precision_dtype) == has_master]:
                    lists = self._with_masters(part) if has_master else self._lists(part)
                    amp_c.multi_tensor_lamb_mp(0, flag, lists, *_settings(group, self.adam_w_mode, *rest))
        self._report_skip(flag)
        return loss


def _by_precision(pairs: Pairs) -> list[Pairs]:
    """The half-precision ones, then the fp32 ones."""
    return [[pair for pair in pairs if (pair[0].dtype is torch.float32) == is_single] for is_single in (False, True)]


class FusedNovoGrad(_Optimizer):
    """A group's `exp_avg_sq` holds two vectors of gradient norms: of its half-precision tensors, and its fp32 ones."""

    _moments = ("exp_avg",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(params, defaults, set_grad_none, amsgrad)
        self.moment_mode = 0 if reg_inside_moment else 1

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        if saved and "exp_avg_sq" not in group:
            raise ValueError("a group's saved exp_avg_sq is missing")
        return super()._restore(saved, param, group)

    def _restore_group(self, group: Group) -> Group:
        if "exp_avg_sq" in group:
            is_pair = isinstance(norms := group["exp_avg_sq"], list | tuple) and len(norms) == 2
            if not (is_pair and all(isinstance(x, Tensor) and x.ndim == 1 for x in norms)):
                raise ValueError(f"a group's saved exp_avg_sq is {norms!r}, not two vectors of norms")
        return super()._restore_group(group)

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            if group["params"] and "exp_avg_sq" in group:
                group["exp_avg_sq"] = [x.to(group["params"][0].device, torch.float32) for x in group["exp_avg_sq"]]

    @staticmethod
    def _check_norms(group: Group, parts: list[Pairs]) -> None:
        if group["norm_type"] not in (0, 2):
            raise RuntimeError(f"norm_type must be 0 (infinity) or 2, not {group['norm_type']}")
        if "exp_avg_sq" in group and (kept := list(map(len, group["exp_avg_sq"]))) != (given := list(map(len, parts))):
            raise RuntimeError(f"a group has {given} half and fp32 gradients, but its first step had {kept}")

    @staticmethod
    def _first_norms(group: Group, pairs: Pairs) -> Tensor:
        """Starting from the first gradients' own norms makes the first average leave them as they are."""
        grads = [grad if grad.numel() else grad.new_zeros(1) for _, grad in pairs]
        if group["init_zero"] or not grads:
            device = group["params"][0].device if group["params"] else None
            return torch.zeros(len(grads), dtype=torch.float32, device=device)
        order = group["norm_type"] or math.inf
        return torch.stack([torch.linalg.vector_norm(grad, order, dtype=torch.float32) for grad in grads])

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss, groups = self._begin_step(closure)
        split = list(map(_by_precision, groups))
        for group, parts in zip(self.param_groups, split):
            self._check_norms(group, parts)
        for group, parts in zip(self.param_groups, split):
            group["step"] = group.get("step", 0) + 1
            settings = _settings(group, self.moment_mode, group["norm_type"])
            if "exp_avg_sq" not in group:
                group["exp_avg_sq"] = [self._first_norms(group, pairs) for pairs in parts]
            for pairs, norms in zip(parts, group["exp_avg_sq"]):
                if pairs:
                    amp_c.multi_tensor_novograd(0, new_flag(norms.device), self._lists(pairs), norms, *settings)
        return loss

"""What the FusedAdam and FusedSGD of Apex and TransformerEngine have in common."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import ParamsT, required

from tritops.compat import multi_tensor
from tritops.ops.optim.apex import ListError
from tritops.ops.optim.apex.lists import DTYPES
from tritops.optim import checkpoints, shards
from tritops.optim.checkpoints import Checkpoint, Group, State
from tritops.optim.stepping import Closure
from tritops.optim.trainers import Unscaling
from tritops.runtime import torch_private
from tritops.runtime.dtypes import HALVES

MASTER = "master_param"
MOMENTS = ("exp_avg", "exp_avg_sq")

Pairs = list[tuple[Tensor, Tensor]]  # Parameters with their gradients.


class Base(torch.optim.Optimizer):
    set_grad_none: bool | None = None
    use_decoupled_grad = False

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            key: value for key, value in vars(self).items() if not key.startswith("_") and key != "step"
        }

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """`set_grad_none=False` changes nothing: Apex then calls torch.optim's, which also sets gradients to None."""
        to_none = set_to_none is None or set_to_none
        if not self.use_decoupled_grad:
            return super().zero_grad(to_none)
        for param in chain.from_iterable(group["params"] for group in self.param_groups):
            if (grad := getattr(param, "decoupled_grad", None)) is not None:
                param.decoupled_grad = None if to_none else grad.zero_()

    def load_state_dict(self, state_dict: Checkpoint) -> None:
        with checkpoints.restoring(self, self.defaults.keys() - {"differentiable"}, self._restore, self._restore_group):
            super().load_state_dict(state_dict)

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        raise NotImplementedError

    def _restore_group(self, group: Group) -> Group:
        return dict(group)

    def _begin_step(self, closure: Closure) -> tuple[Any, list[Pairs]]:
        """The closure's loss, and each group's parameters with their gradients, once all have been checked."""
        with torch.enable_grad():
            loss = closure() if closure else None
        name = "decoupled_grad" if self.use_decoupled_grad else "grad"
        groups = [
            [(param, grad) for param in group["params"] if (grad := getattr(param, name, None)) is not None]
            for group in self.param_groups
        ]
        self._check_groups(groups)
        return loss, groups

    def _check_groups(self, groups: list[Pairs]) -> None:
        """The ops would refuse the same, but only after earlier groups had been written."""
        for pairs in groups:
            self._check_pairs(pairs, "a group's parameters")

    def _check_pairs(self, pairs: Pairs, what: str) -> None:
        name, tensors = type(self).__name__, list(chain.from_iterable(pairs))
        if any(grad.layout is not torch.strided for _, grad in pairs):
            raise RuntimeError(f"{name} does not support sparse gradients")
        if unsupported := {tensor.dtype for tensor in tensors} - DTYPES:
            raise ListError(f"{name} supports float32, float16 and bfloat16, not {unsupported.pop()}")
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            raise ListError(f"{name} needs {what} on one device, not on {sorted(map(str, devices))}")
        if len({id(param) for param, _ in pairs}) < len(pairs):
            raise ListError(f"{name} was given a parameter twice")
        for param, grad in pairs if self.use_decoupled_grad else ():  # PyTorch checks the size of a `grad`.
            if (size := shards.unwrap(param).numel()) != (given := shards.unwrap(grad).numel()):
                raise ListError(f"a parameter has {size} elements, but its decoupled_grad has {given}")


def _columns(members: list[list[Tensor]]) -> list[list[Tensor]]:
    return [list(map(shards.unwrap, column)) for column in zip(*members)]


def new_flag(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int32, device=device)


def scaling(optimizer: torch.optim.Optimizer, scaler: GradScaler | None) -> tuple[Tensor | None, Tensor | None]:
    """The overflow flag and the scale. A GradScaler leaves them as attributes if a wrapper hides our signature."""
    if scaler is None or not scaler.is_enabled():
        return getattr(optimizer, "found_inf", None), getattr(optimizer, "grad_scale", None)
    return torch_private.find_overflow(scaler, optimizer), torch_private.pending_scale(scaler, optimizer)


class Adam(Base, Unscaling):
    """The step count belongs to a group. The state keys are `exp_avg`, `exp_avg_sq` and `master_param`."""

    moment_dtype = torch.float32
    store_param_remainders = False
    _master_dtypes = HALVES  # The dtypes of the parameters that get a master.

    def __init__(
        self, params: ParamsT, defaults: Group, amsgrad: bool, adam_w_mode: bool, capturable: bool, master_weights: bool
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam does not support amsgrad")
        super().__init__(params, defaults)
        self.adam_w_mode, self.capturable, self.master_weights = int(adam_w_mode), capturable, master_weights
        self.takes_scale = capturable
        for group in self.param_groups:
            if capturable and group["params"]:
                group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32).to(group["params"][0].device, copy=True)

    def _dtypes(self, param: Tensor) -> dict[str, torch.dtype]:
        dtypes = dict.fromkeys(MOMENTS, self.moment_dtype)
        if self.master_weights and param.dtype in self._master_dtypes:
            split = self.store_param_remainders and param.dtype is torch.bfloat16
            dtypes[MASTER] = torch.int16 if split else torch.float32
        return dtypes

    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Make whatever state the parameter lacks. The constructor's `store_param_remainders` decides its form."""
        self._init_state(param)

    def _init_state(self, param: Tensor) -> dict[str, torch.dtype]:
        state, dtypes = self.state[param], self._dtypes(param)
        for key, dtype in dtypes.items():
            if state.get(key) is None:
                is_copy = key == MASTER and dtype is torch.float32
                state[key] = param.detach().to(dtype, copy=True) if is_copy else torch.zeros_like(param, dtype=dtype)
        return dtypes

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        present = {key for key, value in saved.items() if value is not None}
        if present.intersection(MOMENTS):
            present.update(MOMENTS)
        dtypes = {key: dtype for key, dtype in self._dtypes(param).items() if key in present}
        if MASTER in dtypes and param.dtype is torch.float32 and isinstance(saved[MASTER], Tensor):
            saved[MASTER] = saved[MASTER].float()  # Megatron-LM's placeholder is int16 for every parameter.
        state = checkpoints.copied(saved, param, dtypes)
        if "step" in group or any(state[key].any() for key in present.intersection(MOMENTS)):  # Blank ones need none.
            checkpoints.step_count(group.get("step"))
        return state

    def state_dict(self) -> Checkpoint:
        """Groups also say how their weights decay, so that Adam can go on from them, and count from 0."""
        checkpoint = super().state_dict()
        for group in checkpoint["param_groups"]:
            group[checkpoints.DECOUPLED] = bool(self.adam_w_mode)
            if self._counts_steps_of(group):
                group.setdefault("step", 0)  # Megatron-LM loads a new optimizer's groups with unwritten moments.
        return checkpoint

    def _counts_steps_of(self, group: Group) -> bool:
        """Whether a step advances this group's count. It does even if no parameter has a gradient."""
        return bool(group["params"])

    def _step(self, closure: Closure, scaler: GradScaler | None) -> Any:
        loss, groups = self._begin_step(closure)
        found, scale = scaling(self, scaler) if self.capturable and any(groups) else (None, None)
        first = next(chain.from_iterable(group["params"] for group in self.param_groups), torch.empty(0))
        for group, pairs in zip(self.param_groups, groups):
            if not self._counts_steps_of(group):
                continue
            by_master: dict[torch.dtype | None, list[list[Tensor]]] = {}
            for param, grad in pairs:
                dtypes, state = self._init_state(param), self.state[param]
                by_master.setdefault(dtypes.get(MASTER), []).append([grad, param, *map(state.get, dtypes)])
            device = next(chain((param for param, _ in pairs), group["params"]), first).device
            flag, inverse = self._advance(group, device, found, scale)
            decay = group["bias_correction"], group["weight_decay"]
            settings = group["lr"], *group["betas"], group["eps"], group["step"], self.adam_w_mode, *decay
            for master, members in by_master.items():
                *lists, masters = multi_tensor.checked(_columns(members), 4, 5)
                lists += [[], masters] if master is torch.int16 else [masters, []]  # int16 ones are remainders.
                multi_tensor.adam(flag, lists, inverse, *settings, follow=True)
        if found is not None:
            self._report_skip(found)
        return loss

    def _advance(
        self, group: Group, device: torch.device, found: Tensor | None, scale: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Count a step, and return the overflow flag. A capturable step also needs the inverse scale."""
        flag = new_flag(device)
        if not self.capturable:
            group["step"] = group.get("step", 0) + 1
            return flag, None
        inverse = torch.ones(1, dtype=torch.float32, device=device)
        if found is not None:
            flag += found.to(device).reshape(1) != 0
        if scale is not None:
            inverse /= scale.to(device)
        for key, dtype, default in (("step", torch.int32, [0]), ("lr", torch.float32, None)):
            group[key] = torch.as_tensor(group.get(key, default), dtype=dtype, device=device)
        group["step"] += 1 - flag.view_as(group["step"])
        return flag, inverse


class FusedSGD(Base):
    """`materialize_master_grads` concerns only Apex's own AMP, so it has no effect."""

    most_recent_scale = 1.0  # The next step divides the gradients by it.
    scale_set_by_backward = False

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = False,
    ) -> None:
        for name, value in {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}.items():
            if value is not required and value < 0:
                raise ValueError(f"{name} must not be negative, but is {value}")
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("nesterov needs momentum and no dampening")
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, **settings})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads

    def _restore(self, saved: State, param: Tensor, group: Group) -> State:
        dtypes = {} if saved.get("momentum_buffer") is None else {"momentum_buffer": param.dtype}
        return checkpoints.copied(saved, param, dtypes)

    def get_momentums(self, params: Iterable[Tensor]) -> tuple[list[Tensor], bool]:
        """The parameters' momentum buffers, made if need be, and whether the last one is new."""
        buffers, is_first = [], True
        for param in params:
            state = self.state[param]
            if is_first := state.get("momentum_buffer") is None:
                state["momentum_buffer"] = torch.zeros_like(param)
            buffers.append(state["momentum_buffer"])
        return buffers, is_first

    @torch.no_grad()
    def step(self, closure: Closure = None) -> Any:
        loss, groups = self._begin_step(closure)
        for group, pairs in zip(self.param_groups, groups):
            by_first_run: dict[bool, list[list[Tensor]]] = {}
            for param, grad in pairs:
                buffers, is_first = self.get_momentums([param])
                by_first_run.setdefault(is_first, []).append([grad, param, *buffers])
            settings = [group[key] for key in ("weight_decay", "momentum", "dampening", "lr", "nesterov")]
            for is_first, members in by_first_run.items():
                arguments: tuple[Any, ...] = *settings, is_first, self.wd_after_momentum, 1 / self.most_recent_scale
                first_grad, *_ = members[0]
                multi_tensor.multi_tensor_sgd(0, new_flag(first_grad.device), _columns(members), *arguments)
        self.most_recent_scale, self.scale_set_by_backward = 1.0, False
        return loss

"""Loading an optimizer's state at its saved precision, where torch.optim would cast it to each parameter's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tritops.runtime.torch_private import pytree

VERSION = 1
CODES_VERSION = 2  # Only a checkpoint with 8-bit moments has it, so that older releases read all that they can.
VERSION_KEY = "tritops_version"
DECOUPLED = "decoupled_weight_decay"
_MINIMUMS = {
    **dict.fromkeys(("eps", "weight_decay", "momentum", "alpha", "lr_decay"), 0.0),
    **dict.fromkeys(("lr", "dampening"), -math.inf),  # A linear OneCycleLR ends on a negative rate.
}

State = dict[str, Any]  # One parameter's entry in `optimizer.state`.
Group = dict[str, Any]  # One of `optimizer.param_groups`.
Checkpoint = dict[str, Any]  # What `state_dict` returns.


def _copy_like_param(saved: State, key: str, param: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a saved tensor, placed and laid out like its parameter."""
    value = saved.get(key)
    if not isinstance(value, Tensor) or value.shape != param.shape:
        found = tuple(value.shape) if isinstance(value, Tensor) else repr(value) if key in saved else "missing"
        raise ValueError(f"a parameter has shape {tuple(param.shape)}, but its saved {key} is {found}")
    if value.is_floating_point() != dtype.is_floating_point:
        raise ValueError(f"the saved {key} is {value.dtype}, but this optimizer keeps it as {dtype}")
    return torch.empty_like(param, dtype=dtype).copy_(value)


def copied(saved: State, param: Tensor, dtypes: Mapping[str, torch.dtype]) -> State:
    """A copy of all of a parameter's saved state, on its device.

    The keys of `dtypes` must be there, shaped like the parameter, and are laid out like it. Others keep their dtypes.
    """
    others = {key: value for key, value in saved.items() if key not in dtypes}
    others = pytree.tree_map_only(Tensor, lambda value: value.detach().to(param.device, copy=True), others)
    return saved | others | {key: _copy_like_param(saved, key, param, dtype) for key, dtype in dtypes.items()}


def _number(saved: Any, name: str, least: float = 0, most: float = math.inf) -> float:
    value = saved.item() if isinstance(saved, Tensor) and saved.numel() == 1 else saved
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if least <= value <= most:
            return float(value)
    raise ValueError(f"a saved {name} is {'missing' if saved is None else repr(saved)}")


def step_count(saved: object) -> float:
    return _number(saved, "step count")


def are_numbers(values: Any, count: int) -> bool:
    return hasattr(values, "__len__") and len(values) == count and all(hasattr(x, "__float__") for x in values)


def check_numbers(group: Group, settings: Collection[str]) -> None:
    """For a live group, so it reads no value, which may be on the device."""
    for key in _MINIMUMS.keys() & settings:
        if not hasattr(group[key], "__float__"):
            raise TypeError(f"a group's {key} must be a number, not {group[key]!r}")
    if "betas" in settings and not are_numbers(group["betas"], 2):
        raise TypeError(f"a group's betas must be two numbers, not {group['betas']!r}")


def _check_settings(group: Group, settings: Collection[str]) -> None:
    for key in _MINIMUMS.keys() & settings:
        _number(group[key], key, _MINIMUMS[key])
    if "betas" in settings:
        if not isinstance(betas := group["betas"], Collection) or len(betas) != 2:
            raise ValueError(f"the saved betas are {betas!r}, not a pair")
        for beta in betas:
            _number(beta, "beta", most=1)


def _check(optimizer: torch.optim.Optimizer, checkpoint: Checkpoint, settings: Collection[str], latest: int) -> None:
    if (version := checkpoint.get(VERSION_KEY, 0)) not in range(latest + 1):
        raise ValueError(f"the checkpoint has format {version!r}, and this optimizer reads up to {latest}")
    groups = checkpoint.get("param_groups")
    if not isinstance(checkpoint.get("state"), Mapping) or not groups or any("params" not in group for group in groups):
        raise ValueError("this is not an optimizer checkpoint: it lacks 'state', 'param_groups' or a group's 'params'")
    saved, live_sizes = ([len(group["params"]) for group in side] for side in (groups, optimizer.param_groups))
    if saved != live_sizes:
        raise ValueError(f"the checkpoint's groups have {saved} parameters, and the optimizer's {live_sizes}")
    if missing := {key for group in groups for key in settings if key not in group}:
        raise ValueError(f"the checkpoint is of another optimizer: it lacks {sorted(missing)}")
    state = checkpoint["state"]
    owners: dict[object, Tensor] = {}
    if any(isinstance(x, Tensor) and x.is_meta for x in pytree.tree_leaves([dict(state), groups])):
        if not any(param.is_meta for group in optimizer.param_groups for param in group["params"]):
            raise ValueError("the checkpoint has a tensor on the meta device, which holds no values")
    for group, live in zip(groups, optimizer.param_groups):
        _check_settings(group, settings)
        for name, param in zip(group["params"], live["params"]):
            if owners.setdefault(name, param) is not param:
                raise ValueError(f"the checkpoint's groups list parameter {name} twice")
            if name not in state and str(name) in state:
                raise ValueError(f"the checkpoint's groups list parameter {name}, but its state is under {str(name)!r}")


@contextlib.contextmanager
def restoring(
    optimizer: torch.optim.Optimizer,
    settings: Collection[str],
    restore: Callable[[State, Tensor, Group], State],
    restore_group: Callable[[Group], Group] = dict,
    latest_version: int = VERSION,
) -> Iterator[None]:
    """Within this, `load_state_dict` takes each parameter's state from `restore(saved, param, group)`.

    All of it is made before the optimizer changes, and the user's own hooks see a normal load. Each saved group must
    have the `settings`. State that belongs to no parameter is left to torch.optim, which keeps it.
    """
    restored: dict[Tensor, State] = {}

    def take_state(optimizer: torch.optim.Optimizer, checkpoint: Checkpoint) -> Checkpoint:
        _check(optimizer, checkpoint, settings, latest_version)
        rest = dict(checkpoint["state"])
        for group, live in zip(checkpoint["param_groups"], optimizer.param_groups):
            for name, param in zip(group["params"], live["params"]):
                if name not in rest:
                    continue
                if not isinstance(saved := rest.pop(name), Mapping):
                    raise ValueError(f"the saved state of parameter {name} is a {type(saved).__name__}, not a dict")
                with torch.no_grad():
                    restored[param] = restore(dict(saved), param, group)
        return checkpoint | {"state": rest, "param_groups": list(map(restore_group, checkpoint["param_groups"]))}

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda optimizer: optimizer.state.update(restored), prepend=True),
    ):
        yield

"""Loading an optimizer's state at its own precision, where torch.optim would cast it to each parameter's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

VERSION = 1
VERSION_KEY = "tritops_version"

State = dict[str, Any]


def fitted(state: State, key: str, param: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of a saved tensor, placed and laid out like its parameter."""
    value = state.get(key)
    if not isinstance(value, Tensor) or value.shape != param.shape:
        found = tuple(value.shape) if isinstance(value, Tensor) else value
        raise ValueError(f"a parameter has shape {tuple(param.shape)}, but its saved {key} is {found}")
    if value.is_floating_point() != dtype.is_floating_point:
        raise ValueError(f"the saved {key} is {value.dtype}, but this optimizer keeps it as {dtype}")
    return torch.empty_like(param, dtype=dtype).copy_(value)


def _check(optimizer: torch.optim.Optimizer, checkpoint: State, settings: Collection[str]) -> None:
    if (version := checkpoint.get(VERSION_KEY, 0)) > VERSION:
        raise ValueError(f"the checkpoint has format {version}, and this tritops reads up to {VERSION}")
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError("this is not an optimizer checkpoint: it lacks 'state' or 'param_groups'")
    groups = checkpoint["param_groups"]
    saved, own = ([len(group["params"]) for group in side] for side in (groups, optimizer.param_groups))
    if saved != own:
        raise ValueError(f"the checkpoint's groups have {saved} parameters, and the optimizer's {own}")
    if missing := {key for group in groups for key in settings if key not in group}:
        raise ValueError(f"the checkpoint is of another optimizer: it lacks {sorted(missing)}")


@contextlib.contextmanager
def restoring(
    optimizer: torch.optim.Optimizer, settings: Collection[str], restore: Callable[[State, Tensor, State], State]
) -> Iterator[None]:
    """Within this, `load_state_dict` takes each parameter's state from `restore(saved, param, group)`.

    All of it is made before the optimizer changes, and the user's own hooks see a normal load. Each saved group must
    have the `settings`.
    """
    restored: dict[Tensor, State] = {}

    def take_state(optimizer: torch.optim.Optimizer, checkpoint: State) -> State:
        _check(optimizer, checkpoint, settings)
        for group, own in zip(checkpoint["param_groups"], optimizer.param_groups):
            for name, param in zip(group["params"], own["params"]):
                if saved := checkpoint["state"].get(name):
                    restored[param] = restore(saved, param, group)
        return checkpoint | {"state": {}}

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda optimizer: optimizer.state.update(restored), prepend=True),
    ):
        yield

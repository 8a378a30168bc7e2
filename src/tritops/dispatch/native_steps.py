"""Has the native executor replay the plans of an op that goes on in Python, in a fraction of the time."""

import functools
from typing import Any

import torch

from tritops.dispatch.setting import Install, Restore
from tritops.runtime.planning.target import Target
from tritops.runtime.process.locks import dispatcher_lock
from tritops.runtime.process.signals import uninterrupted
from tritops.runtime.registry import Op

_installed: dict[Op, tuple[Target, Restore]] = {}


@functools.cache
def _overload(step: Op) -> Any:
    return getattr(getattr(torch.ops.tritops_steps, step.name), step.schema.overload_name or "default")


def _move(install: Install, target: Target, step: Op) -> None:
    with dispatcher_lock:
        if step in _installed:
            _installed[step][1]()
        _installed[step] = target, install(target, step)


def run(install: Install, target: Target, step: Op, *args: object, **kwargs: object) -> Any:
    """A step stays installed for the last target that ran it. If it is not served, this raises HandBack."""
    if step not in _installed or _installed[step][0] != target:
        uninterrupted(functools.partial(_move, install, target, step))
    return _overload(step)(*args, **kwargs)

"""Has the native executor replay the plans of an op that goes on in Python, in a fraction of the time."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tritops.runtime.planning.target import Target
from tritops.runtime.process.locks import dispatcher_lock
from tritops.runtime.process.signals import uninterrupted
from tritops.runtime.registry import Op

_installed: dict[Op, tuple[Target, Callable[[], None]]] = {}


@functools.cache
def _overload(step: Op) -> Any:
    return getattr(getattr(torch.ops.tritops_steps, step.name), step.schema.overload_name or "default")


def _move(install: Callable[[Target, Op], Any], target: Target, step: Op) -> None:
    with dispatcher_lock:
        if step in _installed:
            _installed[step][1]()
        _installed[step] = target, install(target, step)


def run(install: Callable[[Target, Op], Any], target: Target, step: Op, *args: Any, **kwargs: Any) -> Any:
    """A step stays installed for the last target that ran it. If it is not served, this raises HandBack."""
    if step not in _installed or _installed[step][0] != target:
        uninterrupted(functools.partial(_move, install, target, step))
    return _overload(step)(*args, **kwargs)

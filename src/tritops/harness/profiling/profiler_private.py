"""Every use of the private API of PyTorch's profiler.

tests/runtime/test_private_api.py says which one a release has moved.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.autograd.profiler
import torch.autograd.profiler_legacy

from tritops.runtime import torch_private

_C: Any = torch._C
_MARKER = "the end of a tritops cycle"
# Each of PyTorch's profilers, and `emit_nvtx`, begins with one of these.
_STARTERS = (
    (torch.autograd.profiler, "_prepare_profiler"),
    (torch.autograd.profiler, "_enable_profiler"),
    (torch.autograd.profiler_legacy, "_enable_profiler_legacy"),
)


class Call(NamedTuple):
    """An op on the host. Times are in nanoseconds."""

    thread: int
    start: int
    end: int
    name: str
    id: int


class Launch(NamedTuple):
    """A kernel or a copy on the device."""

    call: int  # The id of the innermost op around it.
    nanoseconds: int


class Trace(NamedTuple):
    calls: list[Call]
    launches: list[Launch]
    inside_op: bool  # An op was still running at the end. It would write to freed memory under a new recording.


def start(device_type: str) -> None:
    """Record the ops of this thread and of its backward passes, but no `record_function` block: one may outlast us."""
    model = torch.autograd.profiler.profile(use_device=None if device_type == "cpu" else device_type, use_kineto=True)
    config, activities = model.config(), model.kineto_activities
    _C._autograd._prepare_profiler(config, activities)
    _C._autograd._enable_profiler(config, activities, {_C._profiler.RecordScope.FUNCTION})


def stop() -> Trace:
    with _C._profiler._RecordFunctionFast(_MARKER):
        pass
    result, calls, launches = _C._autograd._disable_profiler(), [], []
    for event in result.events():
        if event.device_type() != torch.autograd.DeviceType.CPU:
            if not event.is_user_annotation():
                launches.append(Launch(event.linked_correlation_id(), event.duration_ns()))
        elif "::" in (name := event.name()):  # The driver's calls have no namespace, and ids of another series.
            calls.append(Call(event.start_thread_id(), event.start_ns(), event.end_ns(), name, event.correlation_id()))
    return Trace(calls, launches, all(root.name != _MARKER for root in reversed(result.experimental_event_tree())))


def record_in_this_thread(on: bool) -> None:
    _C._autograd._enable_record_function(on)


@contextlib.contextmanager
def before_another_profiler(notify: Callable[[], None]) -> Iterator[None]:
    def notifying(starter: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        notify()
        return starter(*args, **kwargs)

    originals = [(module, name, getattr(module, name)) for module, name in _STARTERS if hasattr(module, name)]
    for module, name, starter in originals:
        setattr(module, name, functools.partial(notifying, starter))
    try:
        yield
    finally:
        for module, name, starter in originals:
            setattr(module, name, starter)


@functools.cache
def has_device_kernel(name: str, key: str) -> bool:
    """Whether an ATen op has a kernel for a device's dispatch key, rather than being composed of other ops."""
    keys = [each for each in (key, f"Sparse{key}", f"SparseCsr{key}") if hasattr(_C.DispatchKey, each)]
    overloads = map(torch_private.qualified_name, torch_private.schemas(name))
    return any(_C._dispatch_has_kernel_for_dispatch_key(overload, each) for overload in overloads for each in keys)

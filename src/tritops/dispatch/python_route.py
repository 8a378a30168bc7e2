"""Overrides that the dispatcher calls in Python, where there is no native executor or an op needs Python."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tritops.dispatch.overrides import override_for
from tritops.dispatch.setting import Restore, Setting
from tritops.runtime import counters, torch_private
from tritops.runtime.errors import HandBack
from tritops.runtime.execution.continuation import Steps
from tritops.runtime.execution.executor import Entry, Executor
from tritops.runtime.execution.rewriting import call_rewritten
from tritops.runtime.planning import signature
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import Op, first_step


class _Thread(threading.local):
    replaying = False  # The executor's own calls, such as a table's upload, go straight to PyTorch uncounted.


_thread = _Thread()
_executor = functools.cache(Executor)


class Served(NamedTuple):
    """A call that is about to be served. Its observer calls `serve` once, and returns the result."""

    target: Target
    op: Op
    plan: Plan
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    serve: Callable[[], Any]
    original: Callable[..., Any]  # The kernel that we replaced.


Observer = Callable[[Served], Any]


def observed(setting: Setting, observer: Observer) -> Setting:
    """The same setting with every served call going through `observer`, whose own calls are left to PyTorch."""
    return dataclasses.replace(setting, install=functools.partial(install, observer=observer))


def install(
    target: Target, op: Op, observer: Observer | None = None, natively: Callable[..., Any] | None = None
) -> Restore:
    """Override an op, and return the function that restores it. `natively` runs a continuation's steps."""
    executor, platform = _executor(target), target.platform
    if op.qualified_name in torch_private.WRAPPED_ON_DEVICE and platform.device_type != "cpu":
        return lambda: None
    override = override_for(op.qualified_name, platform.dispatch_key)
    defaults = [(argument.name, argument.default_value) for argument in op.schema.arguments]

    def serve(entry: Entry, call: signature.Call, arguments: list[Any]) -> Any:
        counter = entry.plan.counter
        try:
            results = executor.run(entry, call)
            if op.continuation is None:
                return results
            steps = Steps(executor, results[0].device, arguments[op.inputs :])
            return op.continuation(steps, results, *arguments[: op.inputs])
        except HandBack as refusal:
            counter = counters.counter_for(op.name, refusal.args[0])
            raise
        finally:
            counters.count(counter)

    def serve_natively(arguments: list[Any], /, *args: object, **kwargs: object) -> Any:
        assert natively and op.continuation
        found = natively(first_step(op), *args, **kwargs)
        result = op.continuation(Steps(executor, found[0].device, [], natively), found, *arguments)
        counters.count(counters.counter_for(op.name))
        return result

    def route(keys: torch_private.KeySet, *args: object, **kwargs: object) -> Any:
        arguments = [*args, *(kwargs.get(name, default) for name, default in defaults[len(args) :])]
        if not _thread.replaying:
            if natively and not platform.capturing():
                with contextlib.suppress(HandBack):  # The reason is found below.
                    return serve_natively(arguments, *args, **kwargs)
            call = signature.encode(op, arguments, platform.device_type)
            entry = executor.lookup(op, call)
            if entry.plan.rewrites:
                if (result := call_rewritten(platform, op, arguments)) is not None:
                    return result
            elif not entry.plan.served:
                counters.count(entry.plan.counter)
            elif (op.continuation or not executor.can_capture(entry.plan)) and platform.capturing():
                counters.count(counters.counter_for(op.name, "graph capture"))
            else:
                try:
                    _thread.replaying = True
                    if observer is None:
                        return serve(entry, call, arguments)
                    ours = functools.partial(serve, entry, call, arguments)
                    stock = functools.partial(override.hand_back, keys)
                    return observer(Served(target, op, entry.plan, args, kwargs, ours, stock))
                except HandBack:
                    pass
                finally:
                    _thread.replaying = False
        return override.hand_back(keys, *args, **kwargs)

    def timed_route(keys: torch_private.KeySet, *args: object, **kwargs: object) -> Any:
        if not counters.timing.value or _thread.replaying:
            return route(keys, *args, **kwargs)
        began = counters.clock()
        try:
            return route(keys, *args, **kwargs)
        finally:
            counters.add_time(counters.counter_for(op.name), began)

    return override.install(timed_route)

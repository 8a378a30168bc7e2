"""Overrides that the dispatcher calls in Python, for platforms and machines without the native executor."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from tritops.runtime import counters, signature, torch_private
from tritops.runtime.executor import Executor
from tritops.runtime.planning import Target
from tritops.runtime.registry import Op


class _Thread(threading.local):
    replaying = False  # The executor's own calls, such as a table's upload, go straight to PyTorch uncounted.


_thread = _Thread()
_executor = functools.cache(Executor)


def install(target: Target, op: Op) -> Callable[[], None]:
    """Override an op, and return the function that restores it."""
    executor, platform = _executor(target), target.platform
    original = torch_private.current_kernel(op.qualified_name, platform.dispatch_key)
    defaults = [(argument.name, argument.default_value) for argument in op.schema.arguments]

    def override(keys: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = [*args, *(kwargs.get(name, default) for name, default in defaults[len(args) :])]
        if not _thread.replaying:
            call = signature.encode(op, arguments, platform.device_type)
            entry = executor.lookup(op, call)
            uncapturable = entry.plan.tables and not platform.keeps_tables and platform.capturing()
            counters.count(counters.counter_for(op.name, "graph capture") if uncapturable else entry.plan.counter)
            if entry.plan.served and not uncapturable:
                _thread.replaying = True
                try:
                    return executor.run(entry, call)
                finally:
                    _thread.replaying = False
        if original is None:
            raise NotImplementedError(f"{op.qualified_name} has no kernel for this call on {platform.device_type}")
        hand_back = functools.partial(original.call_boxed, keys, *args, **kwargs)
        if any(
            "Tensor" in kind and isinstance(value, int | float | complex) for kind, value in zip(op.types, arguments)
        ):
            return torch_private.with_numbers_as_tensors(hand_back)
        return hand_back()

    torch_private.hide_from_compiler(override)
    namespace, _, name = op.qualified_name.partition("::")
    library = torch.library.Library(namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(name, override, platform.dispatch_key, with_keyset=True, allow_override=True)
    return functools.partial(torch_private.unregister, library)

"""Python kernels in PyTorch's dispatcher, where other libraries may put theirs above or below ours.

The dispatcher keeps a stack of kernels for each overload and key. A library that falls back on the kernel below its own
has saved that kernel, and PyTorch invalidates a saved kernel when it is removed. So while another lies above ours, ours
stays in the stack and passes every call on. When the one below is removed, ours is registered afresh to find the next.
The native executor's registration.h follows the same rules.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

from tritops.runtime import torch_private
from tritops.runtime.process.locks import dispatcher_lock
from tritops.runtime.process.signals import uninterrupted

# The dispatcher frees a removed kernel at once, although another thread may be waiting for the GIL inside it.
_retired: collections.deque[torch_private.SavedKernel] = collections.deque(maxlen=4096)


class Override:
    """Our place in the stack of one overload and key."""

    def __init__(self, name: str, key: str) -> None:
        self._name, self._key = name, key
        self._function: Callable[..., Any] | None = None
        self._unregister: Callable[[], None] | None = None
        self._below: torch_private.SavedKernel = None

    def install(self, function: Callable[..., Any]) -> Callable[[], None]:
        """Have `function` called with the dispatcher's keys and the arguments. Returns what undoes that."""
        torch_private.hide_from_compiler(function)
        if self._unregister is None:
            self._register()
        self._function = function
        return self._remove

    def hand_back(self, keys: torch_private.KeySet, /, *args: object, **kwargs: object) -> Any:
        """Call the kernel below ours."""
        below = self._below
        try:
            return self._call_kernel(below, keys, args, kwargs)
        except RuntimeError as error:
            if not (torch_private.is_invalidated(below, error) and uninterrupted(lambda: self._renew(below))):
                raise
        return self._call_kernel(self._below, keys, args, kwargs)

    def _call_kernel(
        self,
        kernel: torch_private.SavedKernel,
        keys: torch_private.KeySet,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> Any:
        if kernel is None:
            raise NotImplementedError(f"{self._name} has no kernel for this call on {self._key}")
        call = functools.partial(kernel.call_boxed, keys, *args, **kwargs)
        return torch_private.with_numbers_as_tensors(call) if self._has_wrapped_number(args, kwargs) else call()

    @functools.cached_property
    def _tensor_arguments(self) -> list[tuple[int, str]]:
        arguments = enumerate(torch_private.schema_of(self._name).arguments)
        return [(index, argument.name) for index, argument in arguments if "Tensor" in str(argument.type)]

    def _has_wrapped_number(self, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
        values = (args[index] if index < len(args) else kwargs.get(name) for index, name in self._tensor_arguments)
        return any(isinstance(value, int | float | complex) for value in values)

    def _call(self, keys: torch_private.KeySet, /, *args: object, **kwargs: object) -> Any:
        return (self._function or self.hand_back)(keys, *args, **kwargs)

    def _register(self) -> None:
        self._below = torch_private.current_kernel(self._name, self._key)
        self._unregister = torch_private.register_kernel(self._name, self._key, self._call)

    def _unregister_if_on_top(self) -> bool:
        top = torch_private.current_kernel(self._name, self._key)
        if self._unregister is None or not torch_private.is_our_python_kernel(top):
            return False
        _retired.append(top)
        self._unregister()
        self._unregister = None
        return True

    def _remove(self) -> None:
        self._function = None
        self._unregister_if_on_top()

    def _renew(self, invalid: torch_private.SavedKernel) -> bool:
        """Whether there is another kernel to try."""
        with dispatcher_lock:
            if self._below is invalid and self._unregister_if_on_top():
                self._register()
            return self._below is not invalid


torch_private.hide_from_compiler(Override._call)
override_for = functools.cache(Override)

"""The Python end of native.cpp: loads it, registers ops with it and answers its calls."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path

import torch

from tritops.runtime import counters, torch_private
from tritops.runtime.compilation.variants import VARIANTS
from tritops.runtime.dtypes import BY_CODE, COPIED_BY_CODE
from tritops.runtime.execution import cuda
from tritops.runtime.execution.executor import COPIES_PER_TABLE
from tritops.runtime.execution.native import build
from tritops.runtime.execution.platform import Platform
from tritops.runtime.planning.families import Families
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.signature import COPIES, convolves
from tritops.runtime.planning.specs import LANDMARKS
from tritops.runtime.planning.target import CACHE_WORDS, Target
from tritops.runtime.registry import Op

_Words = POINTER(c_int64)
_PHILOX_STATE = "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"  # at::CUDAGeneratorImpl::philox_cuda_state
_DRIVER_FUNCTIONS = (
    "cuLaunchKernel",
    "cuMemcpyHtoDAsync_v2",
    "cuStreamIsCapturing",
    "cuCtxGetCurrent",
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
)


class _Host(ctypes.Structure):
    """`struct Host` in host.h."""

    _fields_ = (
        *((name, _Words) for name in ("counts", "nanoseconds", "timing")),
        ("landmarks", POINTER(c_double)),
        *((name, c_int64) for name in ("landmark_count", "dtype_mask", "copied_mask", "cache_words")),
        ("copies_per_table", c_int64),
        *((name, c_void_p) for name in ("current_stream", "philox_state", *_DRIVER_FUNCTIONS)),
    )


class Native:
    def __init__(self) -> None:
        # PyDLL keeps the GIL, which spares a miss two handovers. None of these functions waits for anything.
        self._library = library = ctypes.PyDLL(str(build.library_path()))
        library.tritops_reply.argtypes = (c_void_p, c_void_p, c_int64, c_void_p, c_int64)
        library.tritops_install.argtypes = (c_int64, c_char_p, c_char_p, _Words, c_int64, c_bool, c_bool, c_bool)
        library.tritops_install.restype = c_char_p
        library.tritops_remove.argtypes = (c_int64,)
        self._ids: dict[tuple[Target, Op], int] = {}
        self._entries: list[tuple[Target, Op]] = []
        self._families = functools.cache(Families)
        self._host = _Host(
            counters.native_counts,
            counters.nanoseconds,
            ctypes.pointer(counters.timing),
            (c_double * len(LANDMARKS))(*LANDMARKS),
            len(LANDMARKS),
            sum(1 << code for code in BY_CODE),
            sum(1 << code for code in COPIED_BY_CODE),
            CACHE_WORDS,
            COPIES_PER_TABLE,
        )
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Threads may call back for as long as the process lives.
        library.tritops_connect(ctypes.byref(self._host))
        self._callbacks = []
        for callback in (self._plan, self._launch, self._keep, self._reserve):
            torch_private.hide_from_compiler(callback)
            name = f"tritops_native::{callback.__name__.lstrip('_')}"
            self._callbacks.append(torch_private.register_kernel(name, "CPU", callback))

    def connect_cuda(self) -> None:
        runtime = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))
        self._host.current_stream = ctypes.cast(runtime.aoti_torch_get_current_cuda_stream, c_void_p)
        self._host.philox_state = ctypes.cast(runtime[_PHILOX_STATE], c_void_p)
        for name in _DRIVER_FUNCTIONS:
            setattr(self._host, name, ctypes.cast(getattr(cuda.driver(), name), c_void_p))

    def install(self, target: Target, op: Op) -> Callable[[], None]:
        """Override an op, and return the function that restores it."""
        if (target, op) not in self._ids:
            self._ids[target, op] = len(self._entries)
            self._entries.append((target, op))
        identity, roles = self._ids[target, op], (c_int64 * len(op.roles))(*op.roles)
        names = op.schema.name.encode(), op.schema.overload_name.encode()
        traits = convolves(op), op.name in COPIES, target.platform.device_type == "cuda"
        if error := self._library.tritops_install(identity, *names, roles, len(roles), *traits):
            raise RuntimeError(error.decode())
        torch_private.forget_dispatch(op.qualified_name)

        def remove() -> None:
            self._library.tritops_remove(identity)
            torch_private.forget_dispatch(op.qualified_name)

        return remove

    # The callbacks are kernels, so that the dispatcher carries their exceptions to the caller. ctypes would drop them.

    def _plan(self, keys: torch_private.KeySet, identity: int, words: int, length: int, reply: int) -> None:
        target, op = self._entries[identity]
        signature = _Words.from_buffer(c_void_p(words))[:length]

        def flatten(plan: Plan) -> list[int]:
            return plan.flatten([target.platform.handle(launch.variant, signature[1]) for launch in plan.launches])

        plan, family = self._families(target).find(op, signature)
        exact, generic = array("q", flatten(plan)), family.flatten(flatten) if family else array("q")
        self._library.tritops_reply(reply, *exact.buffer_info(), *generic.buffer_info())

    def _launch(
        self,
        keys: torch_private.KeySet,
        identity: int,
        variant: int,
        index: int,
        programs: int,
        words: int,
        length: int,
        stream: int,
    ) -> None:
        self._platform(identity).launch(VARIANTS[variant], index, programs, ctypes.string_at(words, 8 * length), stream)

    def _keep(self, keys: torch_private.KeySet, identity: int, index: int, words: int, length: int) -> int:
        return self._platform(identity).keep(ctypes.string_at(words, 8 * length), index)

    def _reserve(self, keys: torch_private.KeySet, identity: int, index: int, size: int) -> int:
        return self._platform(identity).reserve(size, index)

    def _platform(self, identity: int) -> Platform:
        return self._entries[identity][0].platform

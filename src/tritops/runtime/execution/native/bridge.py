"""The Python end of native.cpp: loads it, registers ops with it and answers its calls."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int64, c_void_p

import torch

from tritops.runtime import counters, torch_private
from tritops.runtime.compilation.variants import VARIANTS
from tritops.runtime.dtypes import BY_CODE, COPIED_BY_CODE
from tritops.runtime.execution.executor import COPIES_PER_TABLE
from tritops.runtime.execution.native import build
from tritops.runtime.execution.native.gathering import Gathering
from tritops.runtime.execution.native.launchers import Launchers
from tritops.runtime.execution.native.lookups import Lookup, Lookups
from tritops.runtime.execution.platform import Platform
from tritops.runtime.execution.rewriting import call_rewritten
from tritops.runtime.planning.families import Families
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.signature import COPIES, convolves
from tritops.runtime.planning.specs import LANDMARKS
from tritops.runtime.planning.target import CACHE_WORDS, Target
from tritops.runtime.registry import Op

_Words = POINTER(c_int64)
DISPATCH_KEYS = ("CPU", "CUDA", "XPU", "PrivateUse1")  # As BACKENDS in op.h has them.


class _Host(ctypes.Structure):
    """`struct Host` in host.h."""

    _fields_ = (
        *((name, _Words) for name in ("counts", "nanoseconds", "timing")),
        ("landmarks", POINTER(c_double)),
        *((name, c_int64) for name in ("landmark_count", "dtype_mask", "copied_mask", "cache_words")),
        ("copies_per_table", c_int64),
    )


class Native:
    def __init__(self) -> None:
        # PyDLL keeps the GIL, which spares a miss two handovers. None of these functions waits for anything.
        self._library = library = ctypes.PyDLL(str(build.library_path()))
        library.tritops_reply.argtypes = (c_void_p, c_void_p, c_int64, c_void_p, c_int64)
        library.tritops_install.argtypes = (c_int64, c_char_p, c_char_p, _Words, c_int64, *[c_bool] * 3, c_int64)
        library.tritops_install.restype = c_char_p
        library.tritops_launch.argtypes = (c_void_p, c_int64, c_char_p, c_int64, c_void_p)
        library.tritops_launch.restype = c_char_p
        library.tritops_bypass.argtypes = (c_bool,)
        library.tritops_remove.argtypes = (c_int64,)
        self._ids: dict[tuple[Target, Op], int] = {}
        self._entries: list[tuple[Target, Op]] = []
        self._launchers: dict[tuple[Platform, int, str | None], Launchers] = {}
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
        launching = self._launch, self._reraise, self._stream, self._capturing, self._count_capture
        for callback in (self._plan, self._rewrite, *launching, self._keep, self._reserve, self._write):
            torch_private.hide_from_compiler(callback)
            name = f"tritops_native::{callback.__name__.lstrip('_')}"
            self._callbacks.append(torch_private.register_kernel(name, "CPU", callback))

    @functools.cached_property
    def gathering(self) -> Gathering | None:
        return Gathering.connect(self._library)

    def lookups(self, lookups: Sequence[Lookup], absent: object) -> Lookups:
        return Lookups(self._library, lookups, absent)

    def launchers(self, target: Target, index: int) -> Launchers:
        platform = target.platform
        if (key := (platform, index, target.launcher)) not in self._launchers:
            fastest = platform.fastest_launcher(target.launcher)
            self._launchers.setdefault(key, Launchers(self._library, platform, index, fastest))
        return self._launchers[key]

    def install(self, target: Target, op: Op) -> Callable[[], None]:
        """Override an op, and return the function that restores it."""
        if (target, op) not in self._ids:
            self._ids[target, op] = len(self._entries)
            self._entries.append((target, op))
        identity, roles = self._ids[target, op], (c_int64 * len(op.roles))(*op.roles)
        names = op.schema.name.encode(), op.schema.overload_name.encode()
        takes_complex = op.complex_planner is not None
        traits = convolves(op), op.name in COPIES, takes_complex, DISPATCH_KEYS.index(target.platform.dispatch_key)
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
            return plan.flatten(
                [self.launchers(target, signature[1]).kernel(launch.variant) for launch in plan.launches]
            )

        plan, family = self._families(target).find(op, signature)
        plans = [plan, *(generic.template for generic in (family.plans if family else ()))]
        if any(each.launches for each in plans) and self.launchers(target, signature[1]).none_works():
            plan, family = Plan(counters.counter_for(op.counted_as, "no launcher works")), None
        exact, generic = array("q", flatten(plan)), family.flatten(flatten) if family else array("q")
        self._library.tritops_reply(reply, *exact.buffer_info(), *generic.buffer_info())

    def _rewrite(self, keys: torch_private.KeySet, identity: int, arguments: tuple[object, ...]) -> torch.Tensor | None:
        target, op = self._entries[identity]
        return call_rewritten(target.platform, op, arguments)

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
        target = self._entries[identity][0]
        launchers = self.launchers(target, index)
        if launchers.none_works():  # The plan was made before the probe could run.
            raise RuntimeError(f"tritops cannot launch kernels here: its launcher is {launchers.choice()}")
        launchers.kernel(VARIANTS[variant])  # Once the probe can run, later launches skip this.
        target.platform.launch(VARIANTS[variant], index, programs, ctypes.string_at(words, 8 * length), stream)

    def _reraise(self, keys: torch_private.KeySet, error: int) -> None:
        raise ctypes.cast(error, ctypes.py_object).value

    def _stream(self, keys: torch_private.KeySet, identity: int, index: int) -> int:
        return c_int64(self._platform(identity).stream(index)).value

    def _capturing(self, keys: torch_private.KeySet, identity: int) -> int:
        return int(self._platform(identity).capturing())

    def _count_capture(self, keys: torch_private.KeySet, identity: int) -> None:
        counters.count(counters.counter_for(self._entries[identity][1].counted_as, "graph capture"))

    def _write(
        self, keys: torch_private.KeySet, identity: int, index: int, address: int, words: int, length: int
    ) -> None:
        self._platform(identity).write(address % 2**64, ctypes.string_at(words, 8 * length), index)

    def _keep(self, keys: torch_private.KeySet, identity: int, index: int, words: int, length: int) -> int:
        return self._platform(identity).keep(ctypes.string_at(words, 8 * length), index)

    def _reserve(self, keys: torch_private.KeySet, identity: int, index: int, size: int) -> int:
        return c_int64(self._platform(identity).reserve(size, index)).value

    def _platform(self, identity: int) -> Platform:
        return self._entries[identity][0].platform

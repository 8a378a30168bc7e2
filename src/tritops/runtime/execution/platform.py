"""How plans meet a kind of device: compiling, launching, streams and graph capture."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch

from tritops.runtime import counters, triton_private
from tritops.runtime.backend import RANDOM_INDICES, RANDOM_VALUES, Backend
from tritops.runtime.compilation import background
from tritops.runtime.compilation.variants import Variant
from tritops.runtime.device import Device
from tritops.runtime.errors import CompileError
from tritops.runtime.execution import interpreter
from tritops.runtime.process.signals import in_new_thread, uninterrupted
from tritops.runtime.triton_private import CompiledKernel


class Handle(NamedTuple):
    """What the native executor needs to start a kernel itself. Without a function it calls `Platform.launch`."""

    function: int = 0
    context: int = 0
    threads: int = 0
    shared_bytes: int = 0
    scratch_pointers: int = 0


class Platform(ABC):
    """Runs on `host`'s devices. In a rehearsal it plans with another backend's kernels, for its typical device."""

    keeps_tables = False  # Whether `keep` works.

    def __init__(self, host: Backend, rehearsed: Backend | None = None) -> None:
        self.host, self.backend, self.rehearsing = host, rehearsed or host, rehearsed is not None
        self.device_type, self.dispatch_key = host.device_type, host.dispatch_key
        self.describe: Callable[[int], Device] = functools.cache(self._describe)
        # The random ops that draw PyTorch's numbers here, and those that draw others.
        self.matched_streams = RANDOM_VALUES if host.typical.philox_threads and not self.rehearsing else frozenset()
        self.unmatched_streams = (RANDOM_VALUES | RANDOM_INDICES) - self.matched_streams

    def left_off(self, everything: bool = False, named: bool = False) -> set[str]:
        """The ATen names that are not served, given `everything` and whether the user has named the ops.

        Other random numbers change a seeded program, so they must be asked for. Where PyTorch's can be matched, even
        `everything` leaves the few ops that cannot match to PyTorch.
        """
        asked = named or (everything and not self.matched_streams)
        left_to_vendor = () if everything or self.backend.everything else self.backend.left_to_vendor
        return {*left_to_vendor, *(() if asked else self.unmatched_streams)}

    def _describe(self, index: int) -> Device:
        if not self.rehearsing:
            return self.host.describe(index)
        typical, name = self.backend.typical, f"{self.backend.name}, rehearsed on {self.host.describe(index).name}"
        return dataclasses.replace(typical, name=name, is_cpu=self.host.typical.is_cpu)

    @abstractmethod
    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None: ...

    def prepare(self, variant: Variant, index: int) -> CompiledKernel | None:
        """Compile ahead of the first launch, while the call can still be handed back."""
        return None

    def prepare_all(self, variants: Sequence[Variant], index: int) -> None:
        for variant in variants:
            self.prepare(variant, index)

    def compile_target(self, index: int) -> triton_private.GPUTarget | None:
        """What another process would have to compile for, if it can build the same kernels."""
        return None

    def handle(self, variant: Variant, index: int) -> Handle:
        return Handle()

    def guard(self, index: int) -> contextlib.AbstractContextManager[object]:
        """Make a device the current one."""
        return contextlib.nullcontext()

    def stream(self, index: int) -> int:
        return 0

    def capturing(self) -> bool:
        """Whether the current stream is recording a graph."""
        return False

    def keep(self, data: bytes, index: int) -> int:
        """The address of a copy of `data` that lasts as long as any captured graph may read it."""
        raise NotImplementedError(f"graph capture on {self.device_type}")

    def reserve(self, size: int, index: int) -> int:
        """The address of memory that lasts as long as the process, and belongs to no pool of the user's."""
        raise NotImplementedError(f"reserving memory on {self.device_type}")

    def upload(self, data: bytes, index: int) -> torch.Tensor:
        """A copy of `data` on the device, in no pool of the user's, ordered on the current stream without waiting."""
        return torch.frombuffer(bytearray(data), dtype=torch.int64)

    def generator(self, index: int) -> torch.Generator | None:
        """The default generator, if it is a counter-based one with a seed and an offset."""
        return None


class Interpreter(Platform):
    """Runs the real kernels on CPU tensors, one program after another."""

    _reserved: ClassVar[list[ctypes.Array[ctypes.c_char]]] = []

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        interpreter.run(variant, programs, variant.arguments(words))

    def reserve(self, size: int, index: int) -> int:
        self._reserved.append(memory := ctypes.create_string_buffer(size))
        return ctypes.addressof(memory)


class Accelerator(Platform):
    """Any device that Triton's active driver compiles and launches for."""

    def __init__(self, host: Backend, rehearsed: Backend | None = None) -> None:
        super().__init__(host, rehearsed)
        self._module = getattr(torch, host.device_type)
        self._compiled: dict[tuple[int, int], CompiledKernel] = {}

    def prepare(self, variant: Variant, index: int) -> CompiledKernel:
        if (variant.id, index) not in self._compiled:
            self.prepare_all([variant], index)
        return self._compiled[variant.id, index]

    def prepare_all(self, variants: Sequence[Variant], index: int) -> None:
        if missing := [variant for variant in dict.fromkeys(variants) if (variant.id, index) not in self._compiled]:
            with counters.compiling(len(missing)):
                uninterrupted(functools.partial(self._compile, missing, index))

    def _compile(self, variants: Sequence[Variant], index: int) -> None:
        real, began = self.host.describe(index), time.time()
        # A rehearsal keeps the number of threads, so that a wide warp's tile does not land on a narrow one.
        lanes = self.describe(index).lanes
        warps = {variant: min(max(variant.warps * lanes // real.lanes, 1), real.max_warps) for variant in variants}
        guard = functools.partial(self.guard, index)
        with guard():
            kernels = triton_private.compile_variants(warps, triton_private.current_target(), self.host.math, guard)
        for variant, compiled in zip(variants, kernels):
            if triton_private.written_at(compiled) >= began and self.compile_target(index):
                background.start()
            self._check(variant, compiled, real)
            self._compiled[variant.id, index] = compiled

    def _check(self, variant: Variant, compiled: CompiledKernel, device: Device) -> None:
        if (shared := getattr(compiled.metadata, "shared", 0)) > device.shared_bytes:
            raise CompileError(f"{variant.name} needs {shared} bytes of shared memory")

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        self.prepare(variant, index)[programs, 1, 1](*variant.arguments(words), stream=stream)

    def guard(self, index: int) -> contextlib.AbstractContextManager[object]:
        return self._module.device(index)

    def stream(self, index: int) -> int:
        return self.host.stream(index)

    def capturing(self) -> bool:
        return getattr(self._module, "is_current_stream_capturing", bool)()

    def upload(self, data: bytes, index: int) -> torch.Tensor:
        """A `MemPool` or a graph's pool takes what the thread that opened it allocates, so another thread allocates."""
        staged, stream = super().upload(data, index).pin_memory(), self._module.current_stream(index)

        def allocate() -> torch.Tensor:
            with self.guard(index), self._module.stream(stream):
                return torch.empty(staged.shape, dtype=staged.dtype, device=torch.device(self.device_type, index))

        return in_new_thread(allocate).copy_(staged, non_blocking=True)

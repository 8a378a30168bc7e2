"""How plans meet a kind of device: compiling, launching, streams and graph capture."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch

from tritops.runtime import counters, triton_private
from tritops.runtime.backend import RANDOM_OPS, RANDOM_VALUES, Backend
from tritops.runtime.compilation import background
from tritops.runtime.compilation.variants import Variant
from tritops.runtime.device import Device
from tritops.runtime.driver import AbiMismatch, Handle, loaded_library, require_plain_launch
from tritops.runtime.errors import CompileError
from tritops.runtime.execution import interpreter
from tritops.runtime.process.garbage import without_collection
from tritops.runtime.process.signals import in_new_thread, off_this_thread, uninterrupted
from tritops.runtime.triton_private import CompiledKernel, Launcher

# The ways in which the native executor starts a kernel, from the slowest, as `enum Launcher` in launchers.h has them.
LAUNCHERS = PYTHON, TRITON, DRIVER = "python", "triton", "driver"


class Platform(ABC):
    """Runs on `host`'s devices. In a rehearsal it plans with another backend's kernels, for its typical device."""

    keeps_tables = False  # Whether `keep` works.

    def __init__(self, host: Backend, rehearsed: Backend | None = None) -> None:
        self.host, self.backend, self.rehearsing = host, rehearsed or host, rehearsed is not None
        self.device_type, self.dispatch_key = host.device_type, host.dispatch_key
        self.describe: Callable[[int], Device] = functools.cache(self._describe)
        # The random ops that draw PyTorch's numbers here, and those that draw others.
        self.matched_streams = RANDOM_VALUES if host.typical.philox_threads and not self.rehearsing else frozenset()
        self.unmatched_streams = RANDOM_OPS - self.matched_streams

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

    @abstractmethod
    def triton_launcher(self, variant: Variant, index: int) -> Launcher: ...

    def fastest_launcher(self, asked: str | None) -> str:
        """The first to be probed, given the one that the user has asked for."""
        return asked if asked in (PYTHON, TRITON) else DRIVER if self.host.driver or self.host.native else TRITON

    def check_native(self) -> None:
        """Raise OSError or AttributeError if `native_functions` could not be found. It must not start the driver."""
        return None

    def native_functions(self, index: int) -> dict[str, int]:
        """The fields of `struct DeviceApi` in device.h that hold for every launcher."""
        return {}

    def driver_functions(self, index: int) -> dict[str, int]:
        """Those that launching through the driver needs. The context is this thread's, where Triton left it."""
        raise AbiMismatch("there is no driver")

    def handle(self, variant: Variant, index: int) -> Handle:
        """Load a kernel for the driver, or raise AbiMismatch."""
        raise AbiMismatch("there is no driver")

    def guard(self, index: int) -> contextlib.AbstractContextManager[object]:
        """Make a device the current one."""
        return contextlib.nullcontext()

    def outside_capture(self, index: int) -> contextlib.AbstractContextManager[object]:
        """As `guard`, for work that is no part of any graph that is being captured."""
        return self.guard(index)

    def stream(self, index: int) -> int:
        return 0

    def capturing(self) -> bool:
        """Whether the current stream is recording a graph."""
        return False

    def keep(self, data: bytes, index: int) -> int:
        """The address of a copy of `data` that lasts as long as any captured graph may read it."""
        raise NotImplementedError(f"graph capture on {self.device_type}")

    @abstractmethod
    def reserve(self, size: int, index: int) -> int:
        """The address of memory that lasts as long as the process, and belongs to no pool of the user's."""

    @abstractmethod
    def write(self, address: int, data: bytes, index: int) -> None:
        """Copy into reserved memory, in the order of the current stream and without waiting."""

    def download(self, tensor: torch.Tensor) -> bytes:
        """A contiguous tensor's bytes, once the current stream has written them."""
        return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)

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

    def triton_launcher(self, variant: Variant, index: int) -> Launcher:
        return Launcher(lambda x, y, z, stream, *arguments: interpreter.run(variant, x, arguments))

    def fastest_launcher(self, asked: str | None) -> str:
        """No launcher makes the interpreter quick, so none is probed unless it is asked for."""
        return TRITON if asked == TRITON else PYTHON

    def reserve(self, size: int, index: int) -> int:
        self._reserved.append(memory := ctypes.create_string_buffer(size))
        return ctypes.addressof(memory)

    def write(self, address: int, data: bytes, index: int) -> None:
        ctypes.memmove(address, data, len(data))


class Accelerator(Platform):
    """Any device that Triton's active driver compiles and launches for."""

    def __init__(self, host: Backend, rehearsed: Backend | None = None) -> None:
        super().__init__(host, rehearsed)
        self._module = getattr(torch, host.device_type)
        self._compiled: dict[tuple[int, int], CompiledKernel] = {}
        self._reserved: list[torch.Tensor] = []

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
        # The compiler's objects would age into the oldest generation, and bring on a full collection in a later step.
        with guard(), without_collection():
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

    def triton_launcher(self, variant: Variant, index: int) -> Launcher:
        compiled = self.prepare(variant, index)
        with self.outside_capture(index):
            return triton_private.launcher(compiled)

    def driver_functions(self, index: int) -> dict[str, int]:
        driver = self.host.driver
        assert driver
        library, context = loaded_library(driver.library), ctypes.c_void_p()
        if driver.get_context and library[driver.get_context](ctypes.byref(context)):
            raise AbiMismatch("it has no context")
        return driver.functions(library) | {"context": context.value or 0}

    def handle(self, variant: Variant, index: int) -> Handle:
        assert self.host.driver
        require_plain_launch(compiled := self.prepare(variant, index))
        handle = self.host.driver.configure(variant, compiled, index)
        with self.outside_capture(index):
            return handle._replace(function=triton_private.load_function(compiled, index))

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

    def reserve(self, size: int, index: int) -> int:
        """As for `upload`, another thread allocates. Any stream may use the memory once its last owner is done."""

        def allocate() -> torch.Tensor:
            with self.guard(index):
                device = torch.device(self.device_type, index)
                memory = torch.empty_strided((size // 8,), (1,), dtype=torch.int64, device=device)
                self._wait()
            return memory

        self._reserved.append(memory := off_this_thread(allocate))
        return memory.data_ptr()

    def write(self, address: int, data: bytes, index: int) -> None:
        staged = super().upload(data, index).pin_memory()
        for memory in self._reserved:
            if memory.device.index == index and 0 <= (offset := address - memory.data_ptr()) < memory.nbytes:
                memory.narrow(0, offset // 8, len(staged)).copy_(staged, non_blocking=True)

    def download(self, tensor: torch.Tensor) -> bytes:
        copy = tensor.to("cpu", non_blocking=True)
        self._wait()
        return super().download(copy)

    def _wait(self) -> None:
        """For the current stream, by an event, which `set_sync_debug_mode` does not lay at the user's door."""
        event = self._module.Event()
        event.record()
        event.synchronize()

    def generator(self, index: int) -> torch.Generator | None:
        generators = getattr(self._module, "default_generators", ())
        if index < len(generators) and _has_offset(generators[index].device):
            return generators[index]
        return None


@functools.cache
def _has_offset(device: torch.device) -> bool:
    """Tried on a new generator in a new thread, since during a capture even one with an offset refuses to give it."""

    def advances() -> bool:
        try:
            (generator := torch.Generator(device)).set_offset(4)
            return generator.get_offset() == 4
        except RuntimeError:
            return False

    return off_this_thread(advances)

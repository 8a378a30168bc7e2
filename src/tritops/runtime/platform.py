"""How plans meet a kind of device: compiling, launching, streams and graph capture."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritops.runtime import interpreter, triton_private
from tritops.runtime.backend import Backend
from tritops.runtime.device import Device
from tritops.runtime.errors import CompileError
from tritops.runtime.variants import Variant


class Handle(NamedTuple):
    """What native.cpp needs to start a kernel itself. Without a function it calls `Platform.launch`."""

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

    def _describe(self, index: int) -> Device:
        if not self.rehearsing:
            return self.host.describe(index)
        typical, name = self.backend.typical, f"{self.backend.name}, rehearsed on {self.host.describe(index).name}"
        return dataclasses.replace(typical, name=name, is_cpu=self.host.typical.is_cpu)

    @abstractmethod
    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None: ...

    def prepare(self, variant: Variant, index: int) -> Any:
        """Compile ahead of the first launch, while the call can still be handed back."""
        return None

    def handle(self, variant: Variant, index: int) -> Handle:
        return Handle()

    def guard(self, index: int) -> contextlib.AbstractContextManager[Any]:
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

    def upload(self, data: bytes, index: int) -> torch.Tensor:
        """A copy of `data` on the device, ordered on the current stream, made without waiting for it."""
        return torch.frombuffer(bytearray(data), dtype=torch.int64)

    def generator(self, index: int) -> torch.Generator | None:
        """The default generator, if it is a counter-based one with a seed and an offset."""
        return None


class Interpreter(Platform):
    """Runs the real kernels on CPU tensors, one program after another."""

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        interpreter.run(variant, programs, variant.arguments(words))


class Accelerator(Platform):
    """Any device that Triton's active driver compiles and launches for."""

    def __init__(self, host: Backend, rehearsed: Backend | None = None) -> None:
        super().__init__(host, rehearsed)
        self._module = getattr(torch, host.device_type)
        self._compiled: dict[tuple[int, int], Any] = {}

    def prepare(self, variant: Variant, index: int) -> Any:
        if (compiled := self._compiled.get((variant.id, index))) is None:
            real = self.host.describe(index)
            # A rehearsal keeps the number of threads, so that a wide warp's tile does not land on a narrow one.
            warps = min(max(variant.warps * self.describe(index).lanes // real.lanes, 1), real.max_warps)
            with self.guard(index):
                target = triton_private.current_target()
                compiled = triton_private.compile_variant(variant, target, self.host.math, warps)
            if (shared := getattr(compiled.metadata, "shared", 0)) > real.shared_bytes:
                raise CompileError(f"{variant.name} needs {shared} bytes of shared memory")
            self._compiled[variant.id, index] = compiled
        return compiled

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        self.prepare(variant, index)[programs, 1, 1](*variant.arguments(words), stream=stream)

    def guard(self, index: int) -> contextlib.AbstractContextManager[Any]:
        return self._module.device(index)

    def stream(self, index: int) -> int:
        return self.host.stream(index)

    def capturing(self) -> bool:
        return getattr(self._module, "is_current_stream_capturing", bool)()

    def upload(self, data: bytes, index: int) -> torch.Tensor:
        staged = super().upload(data, index).pin_memory()
        return staged.to(torch.device(self.device_type, index), non_blocking=True)

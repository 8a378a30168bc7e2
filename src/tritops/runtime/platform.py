"""How plans meet a kind of device: compiling, launching, streams and graph capture."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tritops.runtime import interpreter, triton_private
from tritops.runtime.device import Device
from tritops.runtime.variants import Variant


class Handle(NamedTuple):
    """What native.cpp needs to start a kernel itself. Without a function it calls `Platform.launch`."""

    function: int = 0
    context: int = 0
    threads: int = 0
    shared_bytes: int = 0
    scratch_pointers: int = 0


class Platform(ABC):
    device_type: str
    dispatch_key: str
    native = False  # Whether native.cpp can allocate and launch here.

    def __init__(self, describe: Callable[[int], Device]) -> None:
        self.describe = describe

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

    device_type = "cpu"
    dispatch_key = "CPU"
    native = True

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        interpreter.run(variant, programs, variant.arguments(words))


class Accelerator(Platform):
    """Any device that Triton's active driver compiles and launches for."""

    def __init__(self, describe: Callable[[int], Device], device_type: str, dispatch_key: str) -> None:
        super().__init__(describe)
        self.device_type, self.dispatch_key = device_type, dispatch_key
        self._module = torch.get_device_module(device_type)
        self._compiled: dict[tuple[int, int], Any] = {}

    def prepare(self, variant: Variant, index: int) -> Any:
        if (compiled := self._compiled.get((variant.id, index))) is None:
            with self.guard(index):
                compiled = triton_private.compile_variant(variant, triton_private.current_target())
            if compiled.metadata.shared > self.describe(index).shared_bytes:
                raise MemoryError(f"{compiled.name} needs {compiled.metadata.shared} bytes of shared memory")
            self._compiled[variant.id, index] = compiled
        return compiled

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        self.prepare(variant, index)[programs, 1, 1](*variant.arguments(words), stream=stream)

    def guard(self, index: int) -> contextlib.AbstractContextManager[Any]:
        return self._module.device(index)

    def stream(self, index: int) -> int:
        return triton_private.current_stream(index)

    def upload(self, data: bytes, index: int) -> torch.Tensor:
        staged = super().upload(data, index).pin_memory()
        return staged.to(torch.device(self.device_type, index), non_blocking=True)

"""NVIDIA's driver API, for what Triton's launcher does not offer: raw kernel handles and memory for tables."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

import torch

from tritops.runtime import triton_private
from tritops.runtime.backend import Backend
from tritops.runtime.compilation.variants import Variant
from tritops.runtime.device import Device
from tritops.runtime.driver import (
    AbiMismatch,
    Declared,
    Driver,
    Handle,
    address_of,
    require_parameters,
    require_plain_launch,
)
from tritops.runtime.errors import CompileError
from tritops.runtime.execution.platform import Accelerator

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
_PHILOX_STATE = "_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm"  # at::CUDAGeneratorImpl::philox_cuda_state

# As in Triton's backends/nvidia/driver.py, whose cuLaunchKernelEx sets no attribute for a plain launch.
DRIVER = Driver("libcuda.so", launch="cuLaunchKernel", get_context="cuCtxGetCurrent", set_context="cuCtxSetCurrent")


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def _create(name: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    _call(name, byref(handle), *arguments)
    return handle


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return _create("cuDevicePrimaryCtxRetain", device)


@contextlib.contextmanager
def _outside_capture(index: int) -> Iterator[None]:
    """Allow driver calls on a device that are no part of a graph that this thread may be capturing."""
    mode = c_int(_RELAXED_CAPTURE)
    had_context = _create("cuCtxGetCurrent")
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        if had_context:  # Otherwise the thread keeps this one, as it would after any call of the CUDA runtime.
            _create("cuCtxPopCurrent_v2")


def _torch_cuda() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"))


@functools.cache
def _native_functions() -> dict[str, int]:
    runtime = _torch_cuda()
    return DRIVER.functions(driver()) | {
        "current_stream": address_of(runtime, "aoti_torch_get_current_cuda_stream"),
        "is_capturing": address_of(driver(), "cuStreamIsCapturing"),
        "upload": address_of(driver(), "cuMemcpyHtoDAsync_v2"),
        "philox_state": address_of(runtime, _PHILOX_STATE),
    }


def verified_abi(variant: Variant, compiled: triton_private.CompiledKernel) -> Handle:
    """Check the kernel's PTX against our arguments. Triton may append scratch pointers, which must be unused."""
    metadata = compiled.metadata._asdict()
    require_plain_launch(compiled)
    entry = re.search(r"\.entry\s+\w+\((.*?)\)\s*\.reqntid\s+(\d+)(?:, 1, 1)?\s*\n", compiled.asm["ptx"], re.DOTALL)
    if entry is None:
        raise AbiMismatch("its entry point states no thread count")
    listed = re.findall(r"\.param\s+\.[a-z](\d+)(\s+\.ptr)?", entry[1])
    scratch = sum(key.endswith("scratch_size") for key in metadata)
    require_parameters(variant, [Declared(int(bits) // 8, bool(pointer)) for bits, pointer in listed], [scratch])
    return Handle(threads=int(entry[2]), shared_bytes=metadata["shared"], scratch_pointers=scratch)


def is_miscompiled(ptx: str) -> bool:
    """The LLVM of Triton 3.6 may pack two 32-bit indices into one word, and widen the shift of the lower so that it
    spills into the upper. That is a wide product, which is combined with another word and then taken apart."""
    products = set(re.findall(r"mul\.wide\.[us]32\s+(%rd\d+)", ptx))
    unpacked = set(re.findall(r"mov\.b64\s+\{\S+, %r\d+\}, (%rd\d+);", ptx))
    combined = re.findall(r"or\.b64\s+(%rd\d+), (%rd\d+), (%rd\d+);", ptx)
    return any(word in unpacked and not products.isdisjoint(parts) for word, *parts in combined)


class Cuda(Accelerator):
    keeps_tables = True

    def __init__(self, host: Backend, rehearsed: Backend | None = None) -> None:
        super().__init__(host, rehearsed)
        self._kept: dict[tuple[bytes, int], int] = {}

    def _check(self, variant: Variant, compiled: triton_private.CompiledKernel, device: Device) -> None:
        super()._check(variant, compiled, device)
        if "ptx" not in compiled.asm:
            raise CompileError("Triton has kept no PTX to check: unset TRITON_STORE_BINARY_ONLY, and clear its cache")
        if is_miscompiled(compiled.asm["ptx"]):
            raise CompileError(f"this release of Triton miscompiles {variant.name}")

    def compile_target(self, index: int) -> triton_private.GPUTarget | None:
        """NVIDIA's compiler needs no device. Other vendors' may open one."""
        with self.guard(index):
            return None if self.rehearsing else triton_private.current_target()

    def check_native(self) -> None:
        _native_functions()

    def native_functions(self, index: int) -> dict[str, int]:
        return _native_functions() | {"context": _primary_context(index).value or 0}

    def driver_functions(self, index: int) -> dict[str, int]:
        return {}

    def handle(self, variant: Variant, index: int) -> Handle:
        handle = verified_abi(variant, compiled := self.prepare(variant, index))
        with _outside_capture(index):
            module = _create("cuModuleLoadData", compiled.asm["cubin"])
            function = _create("cuModuleGetFunction", module, compiled.name.encode())
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, handle.shared_bytes)
        return handle._replace(function=function.value or 0)

    @contextlib.contextmanager
    def outside_capture(self, index: int) -> Iterator[None]:
        with self.guard(index), _outside_capture(index):
            yield

    def launch(self, variant: Variant, index: int, programs: int, words: bytes, stream: int) -> None:
        with _outside_capture(index):  # A new thread has no context, and Triton loads a kernel on its first launch.
            super().launch(variant, index, programs, words, stream)

    def reserve(self, size: int, index: int) -> int:
        """From the driver, since PyTorch's allocator would put it in whichever pool is open."""
        with _outside_capture(index):
            address = c_void_p()
            if driver().cuMemAlloc_v2(byref(address), c_size_t(size)) == _OUT_OF_MEMORY and not self.capturing():
                torch.cuda.empty_cache()
            return address.value or _create("cuMemAlloc_v2", c_size_t(size)).value or 0

    def keep(self, data: bytes, index: int) -> int:
        if (data, index) not in self._kept:
            address = c_void_p(self.reserve(len(data), index))
            with _outside_capture(index):
                stream = _create("cuStreamCreate", _NON_BLOCKING)
                _call("cuMemcpyHtoDAsync_v2", address, data, c_size_t(len(data)), stream)
                _call("cuStreamSynchronize", stream)
                _call("cuStreamDestroy_v2", stream)
            self._kept[data, index] = address.value or 0
        return self._kept[data, index]

    def generator(self, index: int) -> torch.Generator:
        return torch.cuda.default_generators[index]

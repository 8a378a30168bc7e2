"""A driver library that records the bytes of each launch, and runs the kernel in the interpreter."""

import ctypes
import re
import struct
import subprocess
import threading
from pathlib import Path
from typing import NamedTuple

import triton.backends

from tritops.runtime.execution import interpreter

CONTEXT, STREAM = 0xC0000000C0, 0x5700000057
_ARGUMENTS = ", ".join(f"a{index}" for index in range(11))
_PARAMETERS = _ARGUMENTS.replace("a", "long a")
_OURS = """cuLaunchKernel cuLaunchKernelEx cuMemcpyHtoDAsync cuMemAlloc cuStreamIsCapturing cuStreamCreate
cuStreamDestroy cuStreamSynchronize cuCtxPushCurrent cuCtxPopCurrent cuThreadExchangeStreamCaptureMode
hipModuleLaunchKernel muLaunchKernel muCtxGetCurrent muCtxSetCurrent cnInvokeKernel
cnCtxGetCurrent cnCtxSetCurrent""".split()


class Launch(NamedTuple):
    kernel: str
    grid: tuple
    block: tuple  # For cnInvokeKernel, its class of kernel and its reserved argument.
    shared_bytes: int
    stream: int
    context: int
    parameters: tuple  # The bytes of each, hidden ones included.


class _Thread(threading.local):
    def __init__(self):
        self.contexts = [0]


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def get(address):
    return ctypes.c_uint64.from_address(address).value


def low(*words):
    return tuple(word & 0xFFFFFFFF for word in words)


def build(path):
    """Each function that tritops or Triton names passes its name and arguments to one handler."""
    folder = Path(triton.backends.__file__).parent
    sources = "".join(file.read_text() for file in (*folder.glob("*/driver.c"), *folder.glob("*/driver.py")))
    names = {*_OURS, *re.findall(r"\b(?:cu|hip)[A-Z]\w+", sources)}
    lines = ["int (*handler)(const char*, long*);"]
    for name in names | {f"{name}_v2" for name in names}:
        lines.append(f'int {name}({_PARAMETERS}) {{ long a[] = {{{_ARGUMENTS}}}; return handler("{name}", a); }}')
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path, f"-Wl,-soname,{path.name}"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return ctypes.CDLL(str(path))


class Driver:
    """A method serves every vendor's function of its name. The others succeed and do nothing."""

    def __init__(self, path):
        self.library, self.thread = build(path), _Thread()
        self.launches, self.functions, self.binaries, self.memory = [], [None], {}, []
        self.hidden_pointers, self.capturing, self.runs = lambda compiled: 0, False, True
        self.fault = lambda launch: launch  # May change a launch, or return a status instead.
        self._handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))(self._handle)
        ctypes.c_void_p.in_dll(self.library, "handler").value = ctypes.cast(self._handler, ctypes.c_void_p).value

    def _handle(self, name, arguments):
        method = getattr(self, re.sub(r"^(cu|hip|mu|cn)|_v2$", "", name.decode()), lambda *_: 0)
        return method(*arguments[:11]) or 0

    def load(self, binary):
        """`binary` is the address of a compiled kernel's bytes."""
        self.functions.append(self.binaries[binary])
        return len(self.functions) - 1

    def _launch(self, function, grid, block, shared_bytes, stream, pointers, programs):
        variant, compiled = self.functions[function]
        sizes = [4 if word.type in ("i32", "fp32") else 8 for word in variant.words]
        hidden = [8] * self.hidden_pointers(compiled)
        parameters = tuple(ctypes.string_at(get(pointers + 8 * at), size) for at, size in enumerate(sizes + hidden))
        launch = self.fault(
            Launch(variant.name, grid, block, shared_bytes, stream, self.thread.contexts[-1], parameters)
        )
        if isinstance(launch, int):
            return launch
        self.launches.append(launch)
        if self.runs:
            words = b"".join(data.ljust(8, b"\0") for data in launch.parameters[: len(sizes)])
            interpreter.run(variant, programs, variant.arguments(words))
        return 0

    def LaunchKernel(self, function, x, y, z, threads_x, threads_y, threads_z, shared_bytes, stream, pointers, extra):
        assert not extra
        grid, block = low(x, y, z), low(threads_x, threads_y, threads_z)
        return self._launch(function, grid, block, *low(shared_bytes), stream, pointers, grid[0])

    ModuleLaunchKernel = LaunchKernel

    def LaunchKernelEx(self, config, function, pointers, extra, *_):
        *sizes, stream, _, attributes = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        assert not attributes
        return self.LaunchKernel(function, *sizes, stream, pointers, extra)

    def InvokeKernel(self, function, x, y, z, kind, reserved, stream, pointers, extra, *_):
        assert not extra
        programs = low(x)[0] // self.functions[function][1].metadata.num_warps
        return self._launch(function, low(x, y, z), low(kind, reserved), 0, stream, pointers, programs)

    def ModuleLoadData(self, module, binary, *_):
        put(module, self.load(binary))

    ModuleLoadDataEx = ModuleLoadData

    def ModuleGetFunction(self, function, module, *_):
        put(function, module)

    def FuncGetAttribute(self, value, *_):
        put(value, 1024, ctypes.c_int)

    def DeviceGetAttribute(self, value, *_):
        put(value, 48 << 10, ctypes.c_int)

    def DriverGetVersion(self, version, *_):
        put(version, 70_000_000, ctypes.c_int)

    def GetProcAddress(self, name, function, *_):
        put(function, ctypes.cast(self.library[ctypes.string_at(name).decode()], ctypes.c_void_p).value)

    def DevicePrimaryCtxRetain(self, context, *_):
        put(context, CONTEXT)

    def CtxGetCurrent(self, context, *_):
        put(context, self.thread.contexts[-1])

    def CtxSetCurrent(self, context, *_):
        self.thread.contexts[-1] = context

    def CtxPushCurrent(self, context, *_):
        self.thread.contexts.append(context)

    def CtxPopCurrent(self, *_):
        self.thread.contexts.pop()

    def MemAlloc(self, address, size, *_):
        self.memory.append(ctypes.create_string_buffer(size))
        put(address, ctypes.addressof(self.memory[-1]))

    def MemcpyHtoDAsync(self, target, source, size, *_):
        ctypes.memmove(target, source, size)

    def StreamIsCapturing(self, stream, status, *_):
        put(status, self.capturing, ctypes.c_int)

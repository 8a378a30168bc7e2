"""Each vendor's stack on the stand-in driver.

NVIDIA's and AMD's compilers, loaders and launchers are Triton's own. The others' cannot be installed, so their kernels
are compiled as NVIDIA's, and their launchers are written here from the sources that their backends name.
"""

import collections
import ctypes
import dataclasses
import os
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.amd import driver as hip
from triton.backends.nvidia import driver as nvidia

from tests.backends.stand_in.driver import CONTEXT, STREAM, Driver
from tests.backends.stand_in.plugin import Plugin
from tritops import backends
from tritops.runtime import triton_private
from tritops.runtime.execution import cuda, platform
from tritops.runtime.process.triton_release import RELEASE

CLUSTERS, CLUSTER_CORES = 2, 4
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float, "fp64": ctypes.c_double}
_current_stream = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_uint64))(
    lambda index, stream: stream.__setitem__(0, STREAM) or 0
)


def _address(data):
    return ctypes.cast(data, ctypes.c_void_p).value


def _values(types, arguments):
    for kind, argument in zip(types, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _values(kind, argument)
        elif kind != "constexpr":
            yield _C_TYPES.get(kind, ctypes.c_uint64)(argument)


class Stack:
    def __init__(self, vendor, folder):
        self.plugin = Plugin({"mthreads": "musa", "cambricon": "mlu"}.get(vendor, "acme"))
        names = {"nvidia": "libcuda.so.1", "amd": "libamdhip64.so", "cambricon": "libcndrv.so"}
        self.driver = Driver(path := Path(folder, names.get(vendor, "libmusa.so.1")))
        self.promotes_shared = False
        os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_LIBHIP_PATH=str(path))
        self.triton = SimpleNamespace(
            get_current_target=lambda: triton_private.GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda index: STREAM,
            utils=SimpleNamespace(load_binary=self._load_binary),
        )
        triton.runtime.driver.set_active(self.triton)
        self.backend = getattr(self, f"_{vendor}")(backends.available().get(vendor))
        self.triton.utils.get_device_properties = lambda index: {
            "max_shared_mem": 1 << 20,
            "cluster_num": CLUSTERS,
            "core_num_per_cluster": CLUSTER_CORES,
        }
        platform.Accelerator._check = lambda _, variant, compiled, device: self._remember(variant, compiled)
        platform.Accelerator.compile_target = cuda.Cuda.compile_target = platform.Platform.compile_target

    def _remember(self, variant, compiled):
        self.driver.binaries[_address(compiled.kernel)] = variant, compiled
        fields = compiled.metadata._asdict() | {"promote_shared": self.promotes_shared}
        compiled.metadata = collections.namedtuple("Metadata", fields)(**fields)

    def _load_binary(self, name, binary, shared_bytes, index):
        self.driver.CtxSetCurrent(CONTEXT)
        return 1, self.driver.load(_address(binary)), 0, 0, 1024

    def _renamed(self, backend):
        """The record on the stand-in's device type, since this build of torch has no CUDA."""
        fields = {"device_type": "acme", "dispatch_key": "PrivateUse1", "recognise": lambda: True}
        backends.available()[backend.name] = dataclasses.replace(backend, describe=lambda _: backend.typical, **fields)
        return backends.available()[backend.name]

    def _nvidia(self, backend):
        Path(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so").symlink_to("libcuda.so.1")
        self.triton.utils, self.triton.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
        self.driver.hidden_pointers = lambda compiled: (
            compiled.asm["ptx"].partition(")\n.reqntid")[0].rpartition(".entry")[2].count(".param")
            - len(self.driver.binaries[_address(compiled.kernel)][0].words)
        )
        runtime = {"aoti_torch_get_current_cuda_stream": _current_stream, cuda._PHILOX_STATE: None}
        cuda._torch_cuda = lambda: runtime
        cuda.Cuda.generator = platform.Accelerator.generator
        return self._renamed(backend)

    def _amd(self, backend):
        self.triton.get_current_target = lambda: triton_private.GPUTarget("hip", "gfx942", 64)
        self.triton.utils, self.triton.launcher_cls = hip.HIPUtils(), hip.HIPLauncher
        self.driver.hidden_pointers = lambda compiled: 1 + (RELEASE >= (3, 5))
        return self._renamed(backend)

    def _launcher(self, call):
        """`call` takes the kernel's metadata, the grid, then the function, stream and parameters as C values."""

        def make(source, metadata):
            def launch(x, y, z, stream, function, packed_metadata, launch_metadata, on_enter, on_exit, *arguments):
                values = list(_values(source.signature.values(), arguments))
                pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
                if status := call(metadata, (x, y, z), ctypes.c_void_p(function), ctypes.c_void_p(stream), pointers):
                    raise RuntimeError(f"the vendor's launcher got status {status}")

            return launch

        self.triton.launcher_cls = make

    def _mthreads(self, backend):
        def call(metadata, grid, function, stream, pointers):
            block = metadata.target.warp_size * metadata.num_warps, 1, 1
            shared_bytes = ctypes.c_uint64(metadata.shared)
            return self.driver.library.muLaunchKernel(function, *grid, *block, shared_bytes, stream, pointers, None)

        self._launcher(call)
        return backend

    def _cambricon(self, backend):
        def call(metadata, grid, function, stream, pointers):
            x, kind = grid[0] * metadata.num_warps, metadata.num_warps
            if kind == 1 and not x % CLUSTER_CORES and (metadata.promote_shared or x <= CLUSTERS * CLUSTER_CORES):
                kind = CLUSTER_CORES
            return self.driver.library.cnInvokeKernel(function, x, *grid[1:], kind, 0, stream, pointers, None)

        self._launcher(call)
        return backend

    def _acme(self, backend):
        """A port that names no driver."""
        mthreads = self._mthreads(backends.available()["mthreads"])
        return self._renamed(dataclasses.replace(mthreads, name="acme", plugin=None, driver=None, specialised={}))

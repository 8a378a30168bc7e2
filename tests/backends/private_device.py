"""Run by test_backends.py: PrivateUse1 renamed to `musa`, with host memory behind it.

Detection, registration, signatures, allocation and hand-backs are the real ones. Only the launch is the interpreter's.
"""

import contextlib
import ctypes
import importlib.machinery
import math
import sys
import warnings
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import backend_registration

import tritops
from tritops import backends
from tritops.runtime.execution import platform


class Module(backend_registration._DummyBackendModule):
    def get_device_properties(self, index):
        return SimpleNamespace(major=3, minor=1, multi_processor_count=2, name="stand-in")

    def device(self, index):
        return contextlib.nullcontext()


backend_registration._setup_privateuseone_for_python_backend("musa", Module())
sys.modules["torch_musa"] = plugin = ModuleType("torch_musa")
plugin.__spec__ = importlib.machinery.ModuleSpec("torch_musa", None)
vendor, buffers, vendor_calls = torch.library.Library("aten", "IMPL"), [], []


def empty_strided(shape, strides, dtype=None, **_):
    buffers.append(host := torch.empty_strided(shape, strides, dtype=dtype))
    memory = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device("musa:0"), host.nbytes)
    tensor, as_on_cpu = (
        torch._C._acc.create_empty_tensor((0,), dtype),
        torch._C.DispatchKeySet(torch._C.DispatchKey.CPU),
    )
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(as_on_cpu, tensor, memory, 0, shape, strides)


def on_device(host):
    tensor = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device="musa:0")
    ctypes.memmove(tensor.data_ptr(), host.data_ptr(), host.nbytes)
    return tensor


def on_host(tensor):
    return torch.frombuffer(bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes)), dtype=tensor.dtype)


def vendor_add(a, b, alpha=1):
    vendor_calls.append(a.dtype)
    return on_device(on_host(a) + on_host(b))


vendor.impl("empty_strided", empty_strided, "PrivateUse1")
vendor.impl("add.Tensor", vendor_add, "PrivateUse1")
platform.Accelerator.prepare = platform.Platform.prepare
platform.Accelerator.prepare_all = platform.Platform.prepare_all
platform.Accelerator.launch = platform.Interpreter.launch
platform.Accelerator.stream = platform.Platform.stream
platform.Accelerator.upload = platform.Platform.upload

assert backends.detect().name == "mthreads"
x, wide = on_device(torch.tensor([1.0, 2.0])), on_device(torch.tensor([1.0, 2.0], dtype=torch.float64))
grad, flag, factor = (on_device(torch.tensor(values)) for values in ([4.0, math.inf], [0.0], [0.5]))
with warnings.catch_warnings(record=True) as caught, tritops.enabled(["add", "_amp_*"]):
    assert on_host(x + x).tolist() == on_host(wide + wide).tolist() == [2, 4] and (x + x).device == x.device
    assert (torch.ones(1) + 1).tolist() == [2]
    torch._amp_foreach_non_finite_check_and_unscale_([grad], flag, factor)
    assert on_host(grad).tolist() == [2, math.inf] and on_host(flag).tolist() == [1]
    Module.is_current_stream_capturing = lambda self: True
    with contextlib.suppress(NotImplementedError):  # The stand-in has no kernel to hand it back to.
        torch._amp_foreach_non_finite_check_and_unscale_([grad], flag, factor)
assert ["Python executor" in str(warning.message) for warning in caught] == [True]
assert tritops.stats() == {
    "add": tritops.OpStats(2, {"the device lacks float64": 1}),
    "_amp_foreach_non_finite_check_and_unscale_": tritops.OpStats(1, {"graph capture": 1}),
}
assert on_host(x + x).tolist() == [2, 4] and vendor_calls == [torch.float64, torch.float32]
print("served, handed back and restored")

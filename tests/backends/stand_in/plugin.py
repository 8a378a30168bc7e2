"""PrivateUse1 as a vendor's plugin renames it, with host memory behind it and few kernels."""

import contextlib
import ctypes
import importlib.machinery
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from torch.utils import backend_registration

CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
GENERATOR = """
#include <c10/core/GeneratorImpl.h>
struct Counter : c10::GeneratorImpl {
  uint64_t value = 1234, offset = 8;
  Counter() : GeneratorImpl(c10::Device(c10::kPrivateUse1, 0), {}) {}
  void set_current_seed(uint64_t seed) override { value = seed; }
  uint64_t current_seed() const override { return value; }
  uint64_t seed() override { return value; }
  void set_offset(uint64_t next) override { offset = next; }
  uint64_t get_offset() const override { return offset; }
  void set_state(const c10::TensorImpl&) override {}
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { throw 0; }
  GeneratorImpl* clone_impl() const override { return nullptr; }
};
extern "C" void* make() { return new Counter; }
extern "C" uint64_t* offset_of(Counter* generator) { return &generator->offset; }
"""


class Plugin(backend_registration._DummyBackendModule):
    def __init__(self, name):
        self.name, self.capturing, self.out_of_memory, self.calls, self._buffers = name, False, False, [], []
        backend_registration._setup_privateuseone_for_python_backend(name, self)
        sys.modules[f"torch_{name}"] = package = ModuleType(f"torch_{name}")
        package.__spec__ = importlib.machinery.ModuleSpec(package.__name__, None)
        torch.Tensor.pin_memory = lambda tensor: tensor
        self._library = torch.library.Library("aten", "IMPL")
        kernels = {
            "empty_strided": self._empty_strided,
            "as_strided": self._as_strided,
            "set_.source_Storage_storage_offset": self._set,
            "copy_": self._copy,
            "_to_copy": lambda tensor, **_: self.on_host(tensor),
            "add.Tensor": self._add,
            "random_": lambda tensor, generator=None: self._copy(tensor, torch.empty((), dtype=torch.int64).random_()),
        }
        for overload, kernel in kernels.items():
            self._library.impl(overload, kernel, "PrivateUse1")

    def get_device_properties(self, index):
        return SimpleNamespace(major=5, minor=1, multi_processor_count=8, name="stand-in")

    def device(self, index):
        return contextlib.nullcontext()

    def is_current_stream_capturing(self):
        return self.capturing

    def Event(self):
        return SimpleNamespace(record=lambda: None, synchronize=lambda: None)

    def add_generator(self, folder):
        """Returns its offset, as a number that can be read and written."""
        root, built = Path(torch.__file__).parent, Path(folder, "generator.so")
        command = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{root}/include", "-xc++", "-", "-o", built]
        subprocess.run([*command, f"-L{root}/lib", "-lc10"], input=GENERATOR, text=True, check=True)
        library = ctypes.CDLL(str(built))
        library.make.restype = library.offset_of.restype = ctypes.c_void_p
        self.default_generators = [SimpleNamespace(_cdata=library.make(), device=torch.device(self.name, 0))]
        return ctypes.c_uint64.from_address(library.offset_of(ctypes.c_void_p(self.default_generators[0]._cdata)))

    def on_device(self, host):
        return self._copy(self._empty_strided(host.shape, host.stride(), host.dtype), host)

    def on_host(self, tensor):
        data = bytearray(ctypes.string_at(tensor.data_ptr(), tensor.nbytes))
        return torch.frombuffer(data, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())

    def _empty_strided(self, shape, strides, dtype=None, **_):
        if self.out_of_memory and dtype == torch.int32:
            raise torch.OutOfMemoryError("the stand-in is full")
        self._buffers.append(host := torch.empty_strided(shape, strides, dtype=dtype))
        memory = torch._C._construct_storage_from_data_pointer(host.data_ptr(), torch.device(self.name, 0), host.nbytes)
        return self._set(torch._C._acc.create_empty_tensor((0,), dtype), memory, 0, shape, strides)

    def _set(self, tensor, *arguments):
        return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KERNEL, tensor, *arguments)

    def _as_strided(self, tensor, *arguments):
        return torch.ops.aten.as_strided.default.redispatch(CPU_KERNEL, tensor, *arguments)

    def _copy(self, target, source, non_blocking=False):
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        return target

    def _add(self, a, b, alpha=1):
        self.calls.append(a.dtype)
        return self.on_device(self.on_host(a) + alpha * self.on_host(b))

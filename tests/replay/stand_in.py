"""Gives `torch.cpu` the graph API of `torch.cuda`, so that replay can be tested without a GPU.

As on a GPU, a capture changes no value and draws no random number, and a replay runs no Python of the program's: it
repeats the recorded ops on the recorded memory. Each replay first spoils the memory of every graph in its pool.
"""

import itertools
import threading
import types
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import DEVICE, ON_GPU
from tritops.runtime import torch_private

SYNCHRONISING = "_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2"
_capturing = threading.local()
_graphs = weakref.WeakSet()


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _bytes(x):
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage())


def _frozen(x):
    """The same memory and layout, whatever then happens to the tensor."""
    with torch.inference_mode(False):
        empty = torch.empty(0, dtype=x.dtype, device="cpu")
        plain = empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())
        return torch_private.with_lazy_bits_of(x, plain)


class _CapturingStream(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _capturing.graph.record(op, args, kwargs) if _is_capturing() else op(*args, **kwargs or {})


class CPUGraph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.pool, self.ops, self.memory, self.before, self.is_broken = pool, [], {}, {}, False
        self.random_state = torch.get_rng_state()
        _capturing.graph = self
        _graphs.add(self)

    def record(self, op, args, kwargs):
        name, given = op.overloadpacket.__name__, _tensors((args, kwargs))
        if name in SYNCHRONISING:
            self.is_broken = True
            raise RuntimeError("operation not permitted when stream is capturing")
        for x in given if op._schema.is_mutable or "batch_norm" in name else ():
            if (key := x.untyped_storage().data_ptr()) not in self.memory and key not in self.before:
                self.before[key] = _bytes(x), _bytes(x).clone()
        result = op(*args, **kwargs or {})
        known = {x.untyped_storage().data_ptr() for x in given}
        new = {k: _frozen(x) for k, x in enumerate(_tensors(result)) if x.untyped_storage().data_ptr() not in known}
        self.memory |= {x.untyped_storage().data_ptr(): _bytes(x) for x in new.values()}
        fills = torch.are_deterministic_algorithms_enabled() and torch.utils.deterministic.fill_uninitialized_memory
        if (new or op._schema.is_mutable) and (fills or "empty" not in name):
            self.ops.append((op, *tree_map_only(torch.Tensor, _frozen, (args, kwargs or {})), new))
        return result

    def capture_end(self):
        _capturing.graph = None
        torch.set_rng_state(self.random_state)
        for memory, values in self.before.values():
            memory.copy_(values)
        self.spoil()
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def spoil(self):
        for memory in self.memory.values():
            memory.numpy().fill(0xFF)

    def replay(self):
        for other in _graphs - {self}:
            if other.pool == self.pool:
                other.spoil()
        with torch.no_grad():
            for op, args, kwargs, new in self.ops:
                results = _tensors(op(*args, **kwargs))
                for k, x in new.items():
                    x.copy_(results[k])


def _is_capturing():
    return getattr(_capturing, "graph", None) is not None


def _memory_snapshot(mempool_id=None):
    return [
        {"address": address, "total_size": len(memory), "segment_pool_id": graph.pool}
        for graph in list(_graphs)
        for address, memory in graph.memory.items()
    ]


def live_graphs():
    return len(_graphs)


class _Event:
    def __init__(self, enable_timing=False):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass

    def query(self):
        return True


def install(monkeypatch):
    """Returns the device's timing, for a test to set. That holds on a GPU too, since other tests share it."""
    if not ON_GPU:
        _give_the_cpu_graphs(monkeypatch)
    state, module = types.SimpleNamespace(is_idle=True, replay_ms=0.0), torch.get_device_module(DEVICE)
    monkeypatch.setattr(module.Stream, "query", lambda stream: state.is_idle, raising=False)
    monkeypatch.setattr(module.Event, "elapsed_time", lambda start, end: state.replay_ms, raising=False)
    return state


def _give_the_cpu_graphs(monkeypatch):
    handles = itertools.count(1)
    depth = torch._C._len_torch_dispatch_stack
    functions = {
        "CPUGraph": CPUGraph,
        "Event": _Event,
        "graph_pool_handle": lambda: (0, next(handles)),
        "is_current_stream_capturing": _is_capturing,
        "memory_snapshot": _memory_snapshot,
        "get_device_properties": lambda device: types.SimpleNamespace(total_memory=80 << 30),
        "max_memory_reserved": lambda device: 0,
        "empty_cache": lambda: None,
        "stream": lambda stream: _CapturingStream(),
    }
    for name, function in functions.items():
        monkeypatch.setattr(torch.cpu, name, function, raising=False)
    monkeypatch.setattr(torch_private, "ops_are_intercepted", lambda: depth() > _is_capturing())

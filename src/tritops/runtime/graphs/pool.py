"""The memory in which the graphs of one stream run.

It holds nothing from one replay to the next. So all of them use the same memory, and may run in any order.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from tritops.runtime import torch_private
from tritops.runtime.process.garbage import without_collection

Result = TypeVar("Result")

MIN_BUDGET = 256 << 20  # Bytes. cuBLAS alone keeps 32 MiB in the pool for each thread.
BUDGET_SHARE = 0.15  # Of the most memory that PyTorch has reserved on the device.


class CaptureError(Exception):
    """Nothing has run, and the device can be used as before. The message is a reason for `explain`."""


class DeviceGraph(Protocol):
    """Such as a `torch.cuda.CUDAGraph`."""

    def replay(self) -> None: ...


_pools: weakref.WeakValueDictionary[object, Pool] = weakref.WeakValueDictionary()
_capture_lock = threading.RLock()  # A capture takes over the generator, for all streams.
_unfinished: list[DeviceGraph] = []  # The allocator of pinned memory goes on pointing at a graph whose capture broke.


def graph_class(device: torch.device) -> Any:
    """Vendors name theirs after the device, as `MUSAGraph`. It is None if there is none that we can use."""
    module = torch.get_device_module(device.type)
    has_pools = not hasattr(module, "get_allocator_backend") or module.get_allocator_backend() == "native"
    return getattr(module, f"{device.type.upper()}Graph", None) if has_pools else None


def _if_taken(function: Callable[..., Any], **options: object) -> dict[str, object]:
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


class Pool:
    """It lives as long as a graph in it does. `lock` must be held from a replay's first copy to its last."""

    def __init__(self, device: torch.device, stream: object) -> None:
        self.device, self.size, self.lock = device, 0, threading.RLock()
        self._module: Any = torch.get_device_module(device.type)
        self._key, self._handle = (device, stream), self._module.graph_pool_handle()
        self._graphs: list[DeviceGraph] = []  # The allocator ends a pool with its last graph, so the first one stays.
        self._admitted: set[int] = set()

    @staticmethod
    def current(device: torch.device) -> Pool:
        stream = torch.get_device_module(device.type).current_stream(device)
        return _pools.get((device, stream)) or _pools.setdefault((device, stream), Pool(device, stream))

    @staticmethod
    def any_exists() -> bool:
        return bool(_pools)

    @functools.cached_property
    def _capturing_stream(self) -> Any:
        """Its own, so that the workspace which cuBLAS keeps for the stream lies in this pool."""
        return self._module.Stream(self.device)

    def release_cached_memory(self) -> None:
        """Of the ordinary pool. No capture of ours may be under way meanwhile."""
        with _capture_lock:
            self._module.empty_cache()

    def admits(self, needed: int) -> bool:
        """A graph that needs about this many bytes. One like an earlier one, as a later layer's, reuses its memory."""
        budget = max(MIN_BUDGET, BUDGET_SHARE * self._module.max_memory_reserved(self.device))
        if needed <= budget and self.size <= budget:
            self._admitted.add(needed)
        return needed in self._admitted

    def capture(self, function: Callable[[], Result]) -> tuple[DeviceGraph, Result]:
        """The function's result has memory in the pool, but no values. Its own exceptions pass."""
        with torch.inference_mode(False):
            graph = graph_class(self.device)()
        # The garbage collector may destroy another graph, which a capture does not allow.
        with _capture_lock, without_collection(), self._on_capturing_stream():
            try:
                self._begin(graph, self._handle)
                result = function()
                probe = torch.empty(1, device=self.device).data_ptr()  # An open `MemPool` may take precedence.
            finally:
                if self._module.is_current_stream_capturing():
                    self._end(graph)
        segments = self._segments()
        self.size = sum(segment["total_size"] for segment in segments)
        if not any(0 <= probe - segment["address"] < segment["total_size"] for segment in segments):
            raise CaptureError("another memory pool is in use")
        return graph, result

    @contextlib.contextmanager
    def _on_capturing_stream(self) -> Iterator[None]:
        """A capture begins by resetting the generator's offset on the device, which replays in flight are reading."""
        current = self._module.current_stream(self.device)
        self._capturing_stream.wait_stream(current)
        try:
            with self._module.stream(self._capturing_stream):
                yield
        finally:
            current.wait_stream(self._capturing_stream)

    def _begin(self, graph: Any, handle: object) -> None:
        """Other threads may go on, unless they draw random numbers. The generator's tensors outlive inference mode."""
        with torch.inference_mode(False):
            graph.capture_begin(pool=handle, **_if_taken(graph.capture_begin, capture_error_mode="thread_local"))

    def _end(self, graph: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*Graph is empty")
                graph.capture_end()
        except RuntimeError as error:
            self._recover(graph)
            raise CaptureError("it does something that a graph cannot hold, such as waiting for the device") from error
        self._graphs = self._graphs or [graph]

    def _recover(self, graph: DeviceGraph) -> None:
        """PyTorch leaves its allocator and its generator as if the capture went on. Later graphs get a new pool."""
        _unfinished.append(graph)
        _pools.pop(self._key, None)
        torch_private.end_broken_capture(self.device, self._handle)
        idle = graph_class(self.device)()  # The end of any capture resets the generator.
        self._begin(idle, self._module.graph_pool_handle())
        torch.zeros(1, device=self.device)
        idle.capture_end()

    def _segments(self) -> list[dict[str, Any]]:
        snapshot = self._module.memory_snapshot
        found = snapshot(**_if_taken(snapshot, mempool_id=self._handle, include_traces=False))
        return [segment for segment in found if tuple(segment["segment_pool_id"]) == tuple(self._handle)]

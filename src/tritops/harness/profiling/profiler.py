"""Profiles a program that knows nothing of it, in short cycles so that memory stays bounded.

The profiler must be stopped on the thread that started it, so a signal's handler ends each cycle on the main thread.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

import torch

from tritops.harness.benchmarks.benchmark import one_line
from tritops.harness.profiling import attribution, profiler_private
from tritops.reports.calls import DeviceTimes
from tritops.runtime import torch_private
from tritops.runtime.execution.platform import Platform
from tritops.runtime.process.signals import raise_if_from_handler

CYCLE_SECONDS = 1.0  # A busy host makes some hundred thousand events in this time.
RETRY_SECONDS = 0.02
PATIENCE_SECONDS = 10.0  # For a moment that seems to be outside every op.
SIGNAL = signal.SIGURG  # Programs rarely use it, and it is ignored by default.
# A frame of one of these modules suggests that an op is running.
CALLED_BY_OPS = "torch._ops", "torch._library", "torch._dynamo", "torch._inductor", "torch._functorch"
OUTSIDE_OPS = "tritops.cli", "tritops.__main__"


class _Cycles:
    def __init__(self, platform: Platform) -> None:
        self.platform, self.times = platform, DeviceTimes()
        self.recording = self.busy = False
        self.began = self.due = time.monotonic()
        self.over = threading.Event()
        self.wanted_elsewhere = False

    def start(self) -> None:
        profiler_private.start(self.platform.device_type)
        self.recording, self.due = True, time.monotonic() + CYCLE_SECONDS

    def _device_is_used(self) -> bool:
        """Asking more of a device that the program has not touched would set it up."""
        device = self.platform.device_type
        return device != "cpu" and getattr(torch.get_device_module(device), "is_initialized", lambda: True)()

    def _collect(self) -> bool:
        """Whether another cycle may follow."""
        self.recording = False
        try:
            if self._device_is_used():
                torch.accelerator.synchronize()
        finally:
            trace = profiler_private.stop()
        attribution.add(self.times, trace, self.platform.dispatch_key)
        return not trace.inside_op

    def end_cycle(self, last: bool = False, reason: str | None = None) -> None:
        """A fault of the profiler's ends the profile, and not the program."""
        if not self.recording or self.busy:
            return
        self.busy = True
        try:
            if self._collect() and not last:
                self.start()
            elif not last:
                reason = "one op ran Python code for too long"
        except Exception as error:
            raise_if_from_handler(error)
            reason = one_line(error)
        finally:
            self.busy = False
            if not self.recording:
                self.times.ended_early = reason and f"after {time.monotonic() - self.began:.1f} s, because {reason}"
                self.over.set()

    def _must_wait(self, frame: FrameType | None) -> bool:
        if torch_private.is_inside_autograd() or (self._device_is_used() and self.platform.capturing()):
            return True
        frames = [each for each, _ in traceback.walk_stack(frame)]
        modules = [str(each.f_globals.get("__name__")) for each in frames]
        if any(name.startswith("tritops.") and not name.startswith(OUTSIDE_OPS) for name in modules):
            return True
        in_op = any(name.startswith(CALLED_BY_OPS) for name in modules)
        in_op |= any(each.f_code.co_name == "__torch_dispatch__" for each in frames)
        return in_op and time.monotonic() < self.due + PATIENCE_SECONDS

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.wanted_elsewhere:
            if not torch_private.is_inside_autograd():
                self.give_way()
        elif self.recording and not self.busy and time.monotonic() >= self.due and not self._must_wait(frame):
            self.end_cycle()

    def tick(self) -> None:
        while not self.over.wait(RETRY_SECONDS) and signal.getsignal(SIGNAL) == self.on_signal:
            if self.wanted_elsewhere:  # Only a real signal wakes a main thread that waits for the other.
                signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)
            elif time.monotonic() >= self.due and not self.busy:
                _thread.interrupt_main(SIGNAL)

    def give_way(self) -> None:
        """A process has room for one profiler."""
        if threading.current_thread() is threading.main_thread():
            self.end_cycle(last=True, reason="the program started a profiler of its own")
            profiler_private.record_in_this_thread(True)
        elif not self.over.is_set():
            self.wanted_elsewhere = True
            self.over.wait(PATIENCE_SECONDS)

    def leave_to_parent(self) -> None:
        """In a forked process, such as a data loader's, where nothing would ever collect the events."""
        if self.recording:
            self.recording, self.over = False, threading.Event()
            self.over.set()
            profiler_private.record_in_this_thread(False)


torch_private.hide_from_compiler(_Cycles.on_signal)


@contextlib.contextmanager
def profiled(platform: Platform) -> Iterator[DeviceTimes]:
    """The times are whole when the block ends. It must run on the main thread."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or some builds print two lines for each cycle.
    cycles = _Cycles(platform)
    os.register_at_fork(after_in_child=cycles.leave_to_parent)
    cycles.start()
    previous = signal.signal(SIGNAL, cycles.on_signal)
    ticker = threading.Thread(target=cycles.tick, name="tritops profile", daemon=True)
    ticker.start()
    try:
        with profiler_private.before_another_profiler(cycles.give_way):
            yield cycles.times
    finally:
        cycles.end_cycle(last=True)
        ticker.join()
        signal.signal(SIGNAL, previous)

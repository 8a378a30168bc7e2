"""Runs each op's conformance in a worker process, so that a crash or a hang is that op's result alone."""

from __future__ import annotations

import collections
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkContext, SpawnContext
from typing import NamedTuple

import torch

from tritops.harness import environment
from tritops.harness.conformance import checks
from tritops.reports.results import CRASHED, FAILED, TIMED_OUT, Verdict
from tritops.runtime import torch_private

START_SECONDS = 300  # For importing torch and its tables, which does not count against an op.


class Job(NamedTuple):
    backend: str | None
    rehearse: bool
    quick: bool
    on_cpu: bool


def _serve(pipe: Connection, parents_end: Connection, job: Job, index: int) -> None:
    """Answers each name with None when it starts, and then with a Verdict."""
    parents_end.close()  # Otherwise the pipe would outlive a parent that is killed, and so would we.
    os.setsid()  # Ctrl-C is the parent's to handle, and a compiler that hangs dies with its worker.
    os.dup2(2, 1)  # What a kernel prints must not spoil the parent's JSON.
    torch.set_num_threads(1)
    setting = environment.resolve(job.backend, job.rehearse, everything=True)
    if setting.target.platform.device_type != "cpu":
        torch.accelerator.set_device_index(index)
    torch_private.opinfo_entries()
    while True:
        try:
            name = pipe.recv()
        except EOFError:
            return
        pipe.send(None)
        try:
            pipe.send(checks.run(name, setting, job.quick, job.on_cpu))
        except Exception as error:
            pipe.send(Verdict(name, FAILED, failures=[traceback.format_exception_only(error)[-1].strip()]))


def _context() -> SpawnContext | ForkContext:
    """A forked worker shares PyTorch's tables, which take seconds to import, but could not use an accelerator."""
    if torch.accelerator.is_available():
        return multiprocessing.get_context("spawn")
    torch_private.opinfo_entries()
    return multiprocessing.get_context("fork")


class _Worker:
    def __init__(self, job: Job, index: int) -> None:
        context = _context()
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, self.pipe, job, index), daemon=True)
        self.process.start()
        far_end.close()
        self.index, self.name, self.deadline = index, "", 0.0

    def assign(self, name: str) -> None:
        self.name, self.deadline = name, time.monotonic() + START_SECONDS
        try:
            self.pipe.send(name)
        except BrokenPipeError:
            pass  # `poll` reports the crash.

    def poll(self, seconds: float) -> Verdict | None:
        try:
            while self.pipe.poll():
                if verdict := self.pipe.recv():
                    return verdict
                self.deadline = time.monotonic() + seconds
        except (EOFError, ConnectionResetError):
            self.process.join(5)
            code = self.process.exitcode or 0
            cause = f"by {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            return Verdict(self.name, CRASHED, failures=[f"the worker ended {cause}"])
        if time.monotonic() > self.deadline:
            return Verdict(self.name, TIMED_OUT, failures=[f"no result within {seconds:g} s"])
        return None

    def stop(self) -> None:
        try:
            os.killpg(self.process.pid or 0, signal.SIGKILL)
        except ProcessLookupError:  # It has ended, or does not lead a group yet.
            self.process.kill()
        self.process.join()
        self.pipe.close()


def verdicts(names: Sequence[str], job: Job, indices: Sequence[int], seconds: float) -> Generator[Verdict, None, None]:
    """One worker for each of the device `indices`. A worker is replaced after a failure, which may spoil its device."""
    waiting, busy = collections.deque(names), []
    try:
        for index in indices[: len(waiting)]:
            busy.append(_Worker(job, index))
            busy[-1].assign(waiting.popleft())
        while busy:
            wait([worker.pipe for worker in busy], max(min(worker.deadline for worker in busy) - time.monotonic(), 0))
            for worker in list(busy):
                if (verdict := worker.poll(seconds)) is None:
                    continue
                yield verdict
                if not (verdict.ok and waiting):
                    busy.remove(worker)
                    worker.stop()
                    if not waiting:
                        continue
                    busy.append(worker := _Worker(job, worker.index))
                worker.assign(waiting.popleft())
    finally:
        for worker in busy:
            worker.stop()

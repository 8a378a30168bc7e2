"""The process behind `background`: plans each request's siblings, and compiles their kernels in parallel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import heapq
import itertools
import multiprocessing
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import AsyncResult
from typing import NamedTuple

import tritops.ops  # noqa: F401  (importing the ops registers them)
from tritops import backends
from tritops.runtime import triton_private
from tritops.runtime.compilation import tuning
from tritops.runtime.compilation.background import MAX_REQUEST_BYTES, Request
from tritops.runtime.compilation.siblings import siblings
from tritops.runtime.compilation.variants import Variant
from tritops.runtime.device import Device
from tritops.runtime.execution.platform import Interpreter
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import OPS, STEPS, first_step

MAX_KERNELS = 512
IDLE_SECONDS = 120
POLL_SECONDS = 0.01
NICENESS = 15


class Job(NamedTuple):
    """A kernel, named by a launch of a plan, since kernels cannot be pickled."""

    distance: int
    arrival: int
    request: Request
    launch: int


@functools.cache
def _target(backend: str, device: Device, tuned: bool) -> Target:
    """Plans as the program does, and compiles nothing. It serves everything, since hand-backs may need history."""
    described = dataclasses.replace(backends.available()[backend], describe=lambda _: device)
    return Target(Interpreter(described), True, tuning.load() if tuned else tuning.UNTUNED)


def _variants(request: Request) -> Sequence[Variant]:
    with contextlib.suppress(Exception):  # A sibling need not be a call that PyTorch would ever make.
        target = _target(request.backend, request.device, request.tuned)
        plan = target.plan_or_raise(OPS.get(request.op) or STEPS[request.op], request.signature)
        return [launch.variant for launch in plan.launches]
    return []


def _compile(job: Job) -> None:
    math = backends.available()[job.request.backend].math
    triton_private.compile_variant(_variants(job.request)[job.launch], job.request.target, math)


class Queue:
    """The kernels that no request has used or led to before, likeliest first."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._known: set[Variant] = set()
        self._arrivals = itertools.count()

    def add(self, request: Request) -> None:
        self._known.update(_variants(request))
        for job in self._jobs(request):
            heapq.heappush(self.jobs, job)

    def _jobs(self, request: Request) -> Iterator[Job]:
        if op := OPS.get(request.op) or STEPS.get(request.op):
            for distance, signature in sorted(siblings(op, request.signature, set(request.varying))):
                sibling = request._replace(signature=signature)
                for launch, variant in enumerate(_variants(sibling)):
                    if variant not in self._known:
                        self._known.add(variant)
                        yield Job(distance, next(self._arrivals), sibling, launch)


def serve(requests: socket.socket, workers: int) -> None:
    """Returns when the program has gone, or has been quiet for long."""
    for op in list(OPS.values()):
        if op.continuation and op.inputs == len(op.types):
            first_step(op)
    triton_private.hash_compiler()
    pool, queue, budget = multiprocessing.get_context("fork").Pool(workers), Queue(), MAX_KERNELS
    running: list[AsyncResult[None]] = []
    last_request = time.monotonic()
    while time.monotonic() - last_request < IDLE_SECONDS:
        if select.select([requests], [], [], POLL_SECONDS if running else IDLE_SECONDS)[0]:
            if not (message := requests.recv(MAX_REQUEST_BYTES)):
                return
            last_request = time.monotonic()
            if budget:
                queue.add(pickle.loads(message))
        running = [result for result in running if not result.ready()]
        while budget and queue.jobs and len(running) < workers:
            running.append(pool.apply_async(_compile, [heapq.heappop(queue.jobs)]))
            budget -= 1


def main(workers: int) -> None:
    """Requests arrive on standard input."""
    os.setpgid(0, 0)
    os.nice(NICENESS)
    try:
        serve(socket.socket(fileno=0), workers)
    finally:
        os.killpg(0, signal.SIGKILL)  # The workers and their assemblers too. Triton writes its cache atomically.

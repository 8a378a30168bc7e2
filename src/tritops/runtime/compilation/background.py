"""Asks another process to compile the kernels that a program with changing shapes has yet to need.

That process only fills Triton's cache on disk. No call waits for it or asks after it, so no result depends on it.
It starts when a kernel is first missing from the cache, never opens a device, and dies with the socket that feeds it.
"""

from __future__ import annotations

import os
import pickle
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tritops.runtime import triton_private
from tritops.runtime.device import Device
from tritops.runtime.process import settings
from tritops.runtime.process.signals import raise_if_from_handler

# The path is set before anything is imported, since Python would put the working folder at its head.
SERVER = "import sys; sys.path[:] = {path!r}; from tritops.dispatch.compile_server import main; main({workers})"
MAX_WORKERS = 12
MAX_REQUEST_BYTES = 1 << 16


class Request(NamedTuple):
    """A call that has just been planned, and all that its planner and the compiler were told."""

    op: str
    signature: Sequence[int]
    varying: Sequence[int]
    backend: str
    device: Device
    target: triton_private.GPUTarget
    tuned: bool


class _Server(NamedTuple):
    pid: int
    socket: socket.socket


_server: _Server | None = None


def workers() -> int:
    """The program keeps a quarter of the cores, and the ranks on one machine share the rest."""
    asked, ranks = (settings.variable(name) or "" for name in ("TRITOPS_COMPILE_WORKERS", "LOCAL_WORLD_SIZE"))
    if asked.isdecimal():
        return int(asked)
    return min(len(os.sched_getaffinity(0)) * 3 // 4 // max(int(ranks) if ranks.isdecimal() else 1, 1), MAX_WORKERS)


def _has_exited(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:  # The program has reaped it, or this is a forked child.
        return True


def start() -> None:
    global _server
    if _server and _has_exited(_server.pid):
        stop()
    # In a frozen or an embedding program, the executable is that program.
    if _server or not workers() or not os.path.basename(sys.executable or "").startswith("python"):
        return
    environment = {
        **os.environ,
        **dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), ""),
        "OMP_NUM_THREADS": "1",
        "TRITON_CACHE_DIR": triton_private.cache_folder(),
    }
    try:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            # A program's output ends only when every process that holds it has gone.
            silenced = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
            actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *silenced]
            command = [sys.executable, "-c", SERVER.format(path=[*map(os.path.abspath, sys.path)], workers=workers())]
            _server = _Server(
                os.posix_spawn(sys.executable, command, environment, file_actions=actions, setpgroup=0), ours
            )
    except OSError as error:  # Kernels are then compiled when they are needed.
        raise_if_from_handler(error)


def is_running() -> bool:
    return _server is not None


def submit(request: Request) -> None:
    """Never waits. A request for which there is no room is dropped."""
    if (server := _server) and len(message := pickle.dumps(request)) <= MAX_REQUEST_BYTES:
        try:
            server.socket.send(message, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError as error:  # The server has left for lack of work. The next missing kernel starts another.
            raise_if_from_handler(error)
            stop()


def stop() -> None:
    global _server
    server, _server = _server, None
    if server:
        server.socket.close()
        _has_exited(server.pid)  # Reaps it, if it has.


os.register_at_fork(after_in_child=stop)  # A child that kept the socket would keep the server alive.

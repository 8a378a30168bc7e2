"""Locks that a forked child never finds held by a thread that it does not have."""

import os
import threading

_locks: list[threading.RLock] = []
_held: list[threading.RLock] = []


def fork_safe_lock() -> threading.RLock:
    """A fork waits for these locks in the order of their making, so code that nests them keeps to that order."""
    _locks.append(lock := threading.RLock())
    return lock


def _acquire_all() -> None:
    for lock in _locks:  # A thread that holds an early one may still be importing the module that makes a later one.
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    held, _held[:] = _held[::-1], []  # Once the first lock is free, another thread's fork may fill the list again.
    for lock in held:
        lock.release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)

setup_lock = fork_safe_lock()  # Held while the ops are imported, and a backend and its executor are loaded.
dispatcher_lock = fork_safe_lock()  # Held while our kernels go into PyTorch's dispatcher or come out.

"""A signal's handler may raise at any line. Its exception must reach the program, and leave nothing half done."""

from __future__ import annotations

import _thread
import contextvars
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")


class _NoThread(RuntimeError):
    """None can be started, as at exit in some releases of Python."""


def in_new_thread(work: Callable[[], Result]) -> Result:
    """Wait for `work`. If a handler raises meanwhile, its exception follows once the work is done.

    `threading.Thread` and futures wait on conditions, which such an exception can leave locked.
    """
    running = threading.Lock()
    results: list[Result] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    running.acquire()
    try:
        _thread.start_new_thread(contextvars.copy_context().run, (run,))
    except RuntimeError as error:
        raise_if_from_handler(error)
        raise _NoThread(*error.args) from None
    try:
        with running:
            pass
    finally:
        with running:
            pass
    if errors:
        raise errors.pop()
    return results.pop()


def off_this_thread(work: Callable[[], Result]) -> Result:
    """As `in_new_thread`, unless Python is exiting and can start none."""
    if sys.is_finalizing():
        return work()
    try:
        return in_new_thread(work)
    except _NoThread:
        return work()


def uninterrupted(work: Callable[[], Result]) -> Result:
    """Python runs handlers on the main thread alone, so the work moves off it, unless Python is exiting.

    `Thread.is_alive` cannot tell that: before Python 3.13, a signal within it marks the thread as ended for good.
    """
    return off_this_thread(work) if threading.get_ident() == threading.main_thread().ident else work()


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that has dropped that argument is known by its code."""
    found = inspect.getargvalues(frame)
    arguments = [found.locals.get(name) for name in found.args] + list(found.locals.get(found.varargs or "", ()))
    installed: list[Any] = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = [getattr(getattr(handler, "func", handler), "__code__", None) for handler in installed]
    return any(argument is interrupted for argument in arguments) or frame.f_code in codes


def raise_if_from_handler(error: BaseException) -> None:
    """For an `except` that is meant for faults, and so also catches a `TimeoutError` from an alarm."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(map(_is_handler, frames[1:], frames)):
        raise error

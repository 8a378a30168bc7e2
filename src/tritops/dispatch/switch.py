"""Switching the library on and off. Triton and the ops are imported on first use, to keep `import tritops` quick."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tritops.runtime.errors import warn_once

if TYPE_CHECKING:
    from tritops.dispatch.routes import Install
    from tritops.dispatch.selection import Patterns
    from tritops.runtime.planning import Target
    from tritops.runtime.registry import Op


@dataclass(frozen=True)
class Setting:
    """What one call of `enable` asked for."""

    target: Target
    install: Install
    ops: tuple[Op, ...]

    def only(self, *names: str) -> Setting:
        return Setting(self.target, self.install, tuple(op for op in self.ops if op.name in names))


_lock = threading.RLock()
_current: Setting | None = None
_restorers: list[Callable[[], None]] = []


def resolve(include: Patterns, exclude: Patterns, name: str | None, everything: bool, rehearse: bool) -> Setting | None:
    from tritops import backends
    from tritops.dispatch import routes, selection
    from tritops.runtime import tuning
    from tritops.runtime.planning import Target

    ops = selection.select(include, exclude)
    if (backend := backends.choose(name)) is None:
        warn_once('tritops found no accelerator, so PyTorch is unchanged; backend="interpreter" tries it on a CPU')
        return _current
    if not rehearse and (absence := backend.absence()):
        raise RuntimeError(f"{absence}; rehearse=True runs its kernels on the device at hand")
    platform, everything = backends.connect(backend, rehearse), everything or backend.everything
    served = tuple(op for op in ops if everything or op.name not in backend.left_to_vendor)
    return Setting(Target(platform, everything, tuning.load()), routes.route_for(platform), served)


def apply(setting: Setting | None) -> Setting | None:
    """Make a setting the current one, and return the one before."""
    global _current
    with _lock:
        previous = _current
        if setting != previous:
            while _restorers:
                _restorers.pop()()
            _current = setting
            if setting is not None:
                from tritops.dispatch import composite

                for op in setting.ops:
                    if op.composite:  # First in and last out, so that the op is never without a gradient.
                        _restorers.append(composite.guard(setting.target.platform, op, op.composite))
                    _restorers.append(setting.install(setting.target, op))
        return previous


@contextlib.contextmanager
def applied(setting: Setting | None) -> Iterator[None]:
    previous = apply(setting)
    try:
        yield
    finally:
        apply(previous)


def current() -> Setting | None:
    return _current


def enable(
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    backend: str | None = None,
    everything: bool = False,
    rehearse: bool = False,
) -> None:
    """Serve PyTorch's operators with our kernels, in every thread, replacing any earlier setting.

    Args:
        include: ATen names or globs to serve; all of them by default. A name covers its in-place and out forms.
        exclude: Names or globs to leave to PyTorch.
        backend: Overrides detection, as TRITOPS_BACKEND does. "interpreter" runs the kernels on CPU tensors.
        everything: Also serve the calls that PyTorch runs faster.
        rehearse: Run `backend`'s kernels, under its limits, on the device at hand.
    """
    with _lock:
        apply(resolve(include, exclude, backend, everything, rehearse))


@atexit.register
def disable() -> None:
    """Restore PyTorch's own kernels. Calls that other threads have begun finish safely."""
    apply(None)


@contextlib.contextmanager
def enabled(
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    backend: str | None = None,
    everything: bool = False,
    rehearse: bool = False,
) -> Iterator[None]:
    """`enable` for the length of a block. Blocks nest, and each restores what held before it."""
    with contextlib.ExitStack() as stack:
        with _lock:
            stack.enter_context(applied(resolve(include, exclude, backend, everything, rehearse)))
        yield


def list_ops() -> list[str]:
    """The sorted ATen names that have a kernel."""
    from tritops.dispatch import selection

    return selection.names(None)

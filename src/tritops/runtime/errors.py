"""How the library declines a call, and how it tells the user about trouble."""

import functools
import warnings


class HandBack(Exception):
    """Raised by a planner to leave a call to PyTorch.

    The reason is counted in `stats()`, so it is a fixed phrase that holds no sizes or values.
    """


class NeedsRewrite(HandBack):
    """A hand-back, unless the user wants everything. Then the op is called again with what its `rewrite` returns."""


class UnsupportedTriton(RuntimeError):
    """The installed Triton is too old."""


class CompileError(Exception):
    """A kernel cannot be built for its device."""


class TritopsWarning(UserWarning):
    """The answers are still right, but the library is doing less than it could."""


def summary_of(error: Exception) -> str:
    """Its class and the start of its message, for a reason that `explain` gives."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def require(condition: object, reason: str = "invalid arguments") -> None:
    """Hand the call back unless `condition` holds. For invalid arguments PyTorch then raises its own error."""
    if not condition:
        raise HandBack(reason)


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, TritopsWarning, stacklevel=2)

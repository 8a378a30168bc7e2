"""How tracing stops."""

from tritops.runtime.errors import summary_of


class Refusal(BaseException):
    """Why a call runs unfused. It is no `Exception`, so that the traced code's own handlers let it pass."""


def reason_for(error: Exception) -> str:
    kind = type(error).__name__
    if kind in ("DataDependentOutputException", "GuardOnDataDependentSymNode", "DynamicOutputShapeException"):
        return "it depends on the values in a tensor"
    if kind == "UnsupportedOperatorException":
        return f"PyTorch cannot find the shape of {error} without running it"
    return f"tracing it raised {summary_of(error)}"

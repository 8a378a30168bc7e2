"""`pointwise_dynamic`, with which FlagGems' users make an op of a Triton function of single elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tritops.dispatch import custom_ops
from tritops.ops.fused.user_pointwise import FUNCTIONS, KINDS, Promotion, UserFunction
from tritops.runtime.triton_private import JITFunction

_serial_numbers = itertools.count()


def _promotion(method: Sequence[Any], count: int) -> Promotion:
    """From input positions and a kind, such as `(0, 1, "DEFAULT")`. The positions may also come as one tuple."""
    *given, kind = method
    inputs = [k for each in given for k in (each if isinstance(each, Sequence) else [each])]
    if kind not in KINDS or not inputs or not all(k in range(count) for k in inputs):
        raise ValueError(f"a promotion method is positions among {count} inputs, then one of {KINDS}, not {method!r}")
    return Promotion(inputs, kind)


class PointwiseDynamicFunction:
    """Inputs go by position, and `out0`, `out1` and so on take the results. It has no gradient."""

    def __init__(self, function: UserFunction) -> None:
        self._function, self._name = function, str(next(_serial_numbers))
        self._outs = [f"out{k}" for k in range(len(function.promotions))]
        FUNCTIONS[self._name] = function

    def __call__(self, *inputs: Any, **named: torch.Tensor | None) -> Any:
        formula, is_tensor, _ = self._function
        outs = {k: out for k, name in enumerate(self._outs) if (out := named.pop(name, None)) is not None}
        if named or [isinstance(x, torch.Tensor) for x in inputs] != is_tensor:
            kinds = ", ".join("a tensor" if each else "a number" for each in is_tensor)
            raise ValueError(
                f"{formula.__name__} takes its inputs by position ({kinds}), and only {', '.join(self._outs)} by name"
            )
        tensors, numbers = ([x for x, each in zip(inputs, is_tensor) if each is wanted] for wanted in (True, False))
        made = iter(custom_ops.ops().user_pointwise.default(self._name, tensors, numbers, [*outs.values()], [*outs]))
        results = [outs[k] if k in outs else next(made) for k in range(len(self._outs))]
        return results[0] if len(results) == 1 else tuple(results)

    def instantiate(self, ndim: int) -> PointwiseDynamicFunction:
        """One function serves every rank."""
        return self


def pointwise_dynamic(
    f: JITFunction | None = None,
    *,
    num_inputs: int | None = None,
    is_tensor: Sequence[bool] | None = None,
    dtypes: Sequence[type | None] | None = None,
    num_outputs: int | None = None,
    promotion_methods: Sequence[Sequence[Any]] | None = None,
    config: object = None,
) -> Any:
    """Decorates a `triton.jit` function. Each tensor reaches it in its own dtype, and half precision is not widened.

    Args:
        num_inputs, is_tensor, dtypes: Which inputs are numbers. By default all are tensors.
        num_outputs, promotion_methods: For each result, the positions of the inputs that decide its dtype, and a kind.
        config: FlagGems' limits on tiles and grids, which the backend supplies here.
    """
    if not promotion_methods or num_outputs not in (None, len(promotion_methods)):
        raise ValueError("pointwise_dynamic needs one of its promotion_methods for each output")
    if f is None:
        options: dict[str, Any] = {"num_inputs": num_inputs, "is_tensor": is_tensor, "dtypes": dtypes}
        return functools.partial(pointwise_dynamic, **options, promotion_methods=promotion_methods)
    if not isinstance(f, JITFunction):
        raise TypeError(f"pointwise_dynamic takes a function that is decorated with triton.jit, not {f!r}")
    if is_tensor is None and num_inputs is None and dtypes is not None:
        is_tensor = [each is None for each in dtypes]
    elif is_tensor is None:
        is_tensor = [True] * (num_inputs or len(f.arg_names))
    if not any(is_tensor) or num_inputs not in (None, len(is_tensor)) or len(is_tensor) > len(f.arg_names):
        raise ValueError(f"the inputs must fit {f.__name__}{tuple(f.arg_names)}, and one must be a tensor")
    promotions = [_promotion(each, len(is_tensor)) for each in promotion_methods]
    return PointwiseDynamicFunction(UserFunction(f, [*map(bool, is_tensor)], promotions))

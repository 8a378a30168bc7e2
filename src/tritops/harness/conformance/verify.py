"""Runs PyTorch's kernel beside each of ours in a user's program, and stops at the first call that disagrees."""

from __future__ import annotations

import collections
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from typing import Any

import torch

import tritops
from tritops.dispatch.python_route import Served
from tritops.harness.cases.recipe import recipe_for
from tritops.harness.conformance.agreement import Run, assert_agree, bind, describe, replicate, tensors_in
from tritops.harness.conformance.reference import ERRORS, Reference

_MACHINERY = (str(Path(torch.__file__).parent), str(Path(tritops.__file__).parent), "<frozen")
_LIBRARIES = (*_MACHINERY, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")))


class Disagreement(Exception):
    pass


def _source_line() -> str:
    """The innermost line of the user's own code, or else of any library but torch.

    An autograd thread has no Python frames, so its calls belong to the main thread's `backward`.
    """
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [*reversed(traceback.extract_stack()), *reversed(traceback.extract_stack(main))]
    candidates = (
        frame for hidden in (_LIBRARIES, _MACHINERY) for frame in frames if not frame.filename.startswith(hidden)
    )
    frame = next(candidates, frames[-1])
    return f"{frame.filename}:{frame.lineno}: {frame.line}"


def _meaningful(name: str, result: Any) -> Any:
    """Without cuDNN's scratch space, whose size and contents only cuDNN knows."""
    return result[:3] if name == "cudnn_batch_norm" else result


class Verifier:
    """An observer for the Python route."""

    def __init__(self) -> None:
        self.checked = 0
        self.unchecked: collections.Counter[str] = collections.Counter()
        self.first: Disagreement | None = None  # It is kept in case the program catches it.

    def __call__(self, call: Served) -> object:
        name, arguments = call.op.name, (call.args, call.kwargs)
        recipe = recipe_for(name)
        comparable = call.op.comparable and recipe.comparable(arguments) and not recipe.misleads(arguments)
        if not comparable or call.target.platform.capturing():
            self.unchecked[name] += 1
            return call.serve()

        def original(*args: object, **kwargs: object) -> object:
            return _meaningful(name, call.original(*args, **kwargs))

        before, stock_arguments = replicate(arguments), replicate(arguments)
        result = call.serve()
        rng_devices = [x.device.index for x in tensors_in(arguments)[:1] if not x.is_cpu]
        try:
            with torch.random.fork_rng(rng_devices, call.plan.random, device_type=call.target.platform.device_type):
                stock = Run(bind(original, stock_arguments)(), stock_arguments)
        except ERRORS:  # The few calls that we serve although PyTorch cannot.
            self.unchecked[name] += 1
            return result
        reference = Reference(original, before, call.op)
        runs = Run(_meaningful(name, result), arguments), stock, None if call.plan.random else reference.exact
        try:
            assert_agree(*runs, recipe.reconcile, not call.op.composite, reference.rounding())
        except AssertionError as error:
            lines = (
                f"{call.op.qualified_name} disagrees with PyTorch",
                f"at {_source_line()}",
                f"with {describe(before)}",
            )
            disagreement = Disagreement("\n  ".join([*lines, *filter(None, str(error).splitlines())]))
            self.first = self.first or disagreement
            raise disagreement from None
        self.checked += 1
        return result

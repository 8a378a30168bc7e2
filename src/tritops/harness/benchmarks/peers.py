"""Other ways to run an op, a suite's call or a whole model, timed as further columns."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from tritops.harness.benchmarks.timing import Side
from tritops.harness.cases.from_schema import Case
from tritops.harness.conformance.agreement import Arguments
from tritops.harness.suites.calls import Call

Context = contextlib.AbstractContextManager[Any]


def _compiled_call(call: Call) -> Side:
    torch.compiler.reset()  # Or it would reach its limit of recompilations, and run the later cases eagerly.
    eager = call.func
    function = torch.compile(lambda *args, **kwargs: eager(*args, **kwargs), dynamic=False, fullgraph=True)
    return Side(functools.partial(function, *call.args, **call.keywords))


def _compiled(case: Case, arguments: Arguments) -> Side:
    return _compiled_call(functools.partial(case.overload, *arguments[0], **arguments[1]))


def _compiled_model(model: torch.nn.Module) -> Context:
    """With the defaults, under which a size becomes symbolic once it has changed."""
    model.compile()
    return contextlib.nullcontext()


def _use_gems() -> Context:
    return importlib.import_module("flag_gems").use_gems()


def _flag_gems(case: Case, arguments: Arguments) -> Side:
    return Side(case.call(arguments), _use_gems)


def _liger(case: Case, arguments: Arguments) -> Side | None:
    liger, args = importlib.import_module("liger_kernel.transformers.functional"), arguments[0]
    calls = {
        "native_layer_norm": lambda: liger.liger_layer_norm(args[0], *args[2:]),
        "_fused_rms_norm": lambda: liger.liger_rms_norm(args[0], *args[2:]),
        "_softmax": lambda: liger.liger_softmax(args[0]),
    }
    return Side(calls[case.name]) if case.name in calls else None


def _liger_call(call: Call) -> Side | None:
    liger, (x, *rest) = importlib.import_module("liger_kernel.transformers.functional"), call.args
    if call.func in (torch.layer_norm, functional.layer_norm) and len(rest) == 3:
        return Side(functools.partial(liger.liger_layer_norm, x, *rest[1:], 1e-5))
    if call.func is torch.rms_norm:
        return Side(functools.partial(liger.liger_rms_norm, x, rest[1], 1e-6))
    if call.func is torch.softmax and rest[0] == x.dim() - 1:
        return Side(functools.partial(liger.liger_softmax, x))
    return None


def _liger_model(model: torch.nn.Module) -> Context | None:
    if not (family := getattr(getattr(model, "config", None), "model_type", None)):
        return None
    patch = getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{family}", None)
    if patch is None:
        return None
    patch(model=model)
    return contextlib.nullcontext()


class Peer(NamedTuple):
    """Each function gives None for what the peer lacks."""

    package: str
    side: Callable[[Case, Arguments], Side | None]
    call: Callable[[Call], Side | None]
    model: Callable[[torch.nn.Module], Context | None]  # It may change the model, and the process, for good.


PEERS = {
    "compile": Peer("torch", _compiled, _compiled_call, _compiled_model),
    "flaggems": Peer("flag_gems", _flag_gems, lambda call: Side(call, _use_gems), lambda _: _use_gems()),
    "liger": Peer("liger_kernel", _liger, _liger_call, _liger_model),
}


def require_installed(name: str) -> None:
    if name not in PEERS:
        raise ValueError(f"no peer is named {name!r}; the peers are {', '.join(PEERS)}")
    if importlib.util.find_spec(PEERS[name].package) is None:
        raise ValueError(f"the peer {name} needs the package {PEERS[name].package}, which is not installed")

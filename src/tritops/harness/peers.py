"""Other ways to run a call, timed as further columns."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch

from tritops.harness.agreement import Arguments
from tritops.harness.cases import Case
from tritops.harness.timing import Side


def _compiled(case: Case, arguments: Arguments) -> Side:
    torch.compiler.reset()  # Or it would reach its limit of recompilations, and run the later cases eagerly.
    overload = case.overload
    function = torch.compile(lambda *args, **kwargs: overload(*args, **kwargs), dynamic=False, fullgraph=True)
    return Side(functools.partial(function, *arguments[0], **arguments[1]))


def _flag_gems(case: Case, arguments: Arguments) -> Side:
    return Side(case.call(arguments), importlib.import_module("flag_gems").use_gems)


def _liger(case: Case, arguments: Arguments) -> Side | None:
    liger, args = importlib.import_module("liger_kernel.transformers.functional"), arguments[0]
    calls = {
        "native_layer_norm": lambda: liger.liger_layer_norm(args[0], *args[2:]),
        "_fused_rms_norm": lambda: liger.liger_rms_norm(args[0], *args[2:]),
        "_softmax": lambda: liger.liger_softmax(args[0]),
    }
    return Side(calls[case.name]) if case.name in calls else None


class Peer(NamedTuple):
    package: str
    side: Callable[[Case, Arguments], Side | None]  # None if it lacks the op.


PEERS = {
    "compile": Peer("torch", _compiled),
    "flaggems": Peer("flag_gems", _flag_gems),
    "liger": Peer("liger_kernel", _liger),
}


def require_installed(name: str) -> None:
    if name not in PEERS:
        raise ValueError(f"no peer is named {name!r}; the peers are {', '.join(PEERS)}")
    if importlib.util.find_spec(PEERS[name].package) is None:
        raise ValueError(f"the peer {name} needs the package {PEERS[name].package}, which is not installed")

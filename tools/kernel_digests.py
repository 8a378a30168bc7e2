"""Shows that a change leaves every kernel's generated code as it was. It needs no GPU.

    python -m tools.kernel_digests write calls.jsonl before.json    # on the commit before the change
    python -m tools.kernel_digests check before.json                # on the change

The calls come from record_calls.py. Each is planned for an H100, or for its vendor's typical device, and every launch
is compiled for sm_90. Names and debug lines are left out of the digest, and the grid and the arguments are part of it.
"""

import argparse
import dataclasses
import fnmatch
import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import tritops.ops  # noqa: F401  (importing the ops registers them)
from tritops import backends
from tritops.runtime import triton_private
from tritops.runtime.compilation.variants import Const, Variant
from tritops.runtime.execution.platform import Interpreter
from tritops.runtime.planning.plan import Launch
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import OPS, STEPS, first_step

SM_90 = triton_private.GPUTarget("cuda", 90, 32)
MAX_CALL_WORDS = 2000  # A longer list of tensors has no kernels of its own.


class Call(NamedTuple):
    op: str
    backend: str
    signature: list[int]


class Entry(NamedTuple):
    """A call, and for each of its launches the kernel's name and a digest."""

    call: Call
    kernels: list[str]
    digests: list[str]


@functools.cache
def _target(name: str) -> Target:
    backend = backends.available().get(name.replace("interpreter", "nvidia"), backends.available()["nvidia"])
    return Target(Interpreter(dataclasses.replace(backend, describe=lambda _: backend.typical)), everything=True)


def launches_of(call: Call) -> list[Launch]:
    name = call.op.partition("::")[2]
    op = OPS.get(call.op) or STEPS.get(call.op) or first_step(OPS[f"aten::{name}"])
    return list(_target(call.backend).plan_or_raise(op, call.signature).launches)


def anonymous_ptx(ptx: str) -> str:
    """Without comments, debug information and the kernel's name."""
    name = re.findall(r"\.entry\s+(\w+)", ptx)[0]
    code = re.sub(r"//.*|\s*\.(loc|file)\s.*|\$L__(tmp|func_begin|func_end)\d+:", "", ptx.partition(".section")[0])
    code = re.sub(r"(assert(File|Func)_\d+)\[\d+\] = \{.*?\}", r"\1", code)
    return " ".join(code.replace(name, "kernel").split())


def anonymous_ir(ir: str) -> str:
    """With each constant in place of its name, since their order follows that of inlining."""
    definition = r" *(%[\w-]+) = arith\.constant (.*)\n"
    constants = dict(re.findall(definition, ir))
    code = re.sub(r"%[\w-]+", lambda name: constants.get(name[0], name[0]), re.sub(definition, "", ir))
    return re.sub(r"@\w+", "@kernel", code)


@functools.cache
def _code(variant: Variant, ptx: bool) -> str:
    if ptx and "tt.assert" not in _code(variant, False):  # An assertion passes its line number to the device.
        return anonymous_ptx(triton_private.compile_variant(variant, SM_90).asm["ptx"])
    return anonymous_ir(triton_private.inlined_ir(variant))


def entry_of(call: Call, ptx: bool) -> Entry:
    launches = launches_of(call)
    described = [(_code(x.variant, ptx), x.variant.warps, x.variant.stages, x.programs, [*x.slots]) for x in launches]
    digests = [hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in described]
    return Entry(call, [launch.variant.name for launch in launches], digests)


def _features(variant: Variant) -> Iterator[object]:
    """What chooses a path through a kernel's source: its functions, its switches and the lengths of its tuples."""
    yield variant.kernel, variant.body, tuple(path for path, _ in variant.leaves() if max(path[1:], default=0) < 2)
    for path, leaf in variant.leaves():
        if isinstance(leaf, Const):
            yield variant.body, path[:2], min(leaf.value, 2) if type(leaf.value) is int else repr(leaf.value)
        else:
            yield variant.body, path[:1], leaf.type, leaf.divisor > 1


def distinct(calls: Iterable[Call]) -> Iterator[Call]:
    """The calls that take a kernel down a path that no earlier call did."""
    seen: set[object] = set()
    for call in calls:
        features = {feature for launch in launches_of(call) for feature in _features(launch.variant)}
        if not features <= seen:
            seen |= features
            yield call


def write(calls_file: Path, out: Path, ptx: bool, every: bool) -> None:
    recorded = [Call(**json.loads(line)) for line in sorted(set(calls_file.read_text().splitlines()))]
    calls = [call for call in recorded if len(call.signature) <= MAX_CALL_WORDS]
    entries = [entry_of(call, ptx) for call in (calls if every else distinct(calls))]
    out.write_text(json.dumps({"ptx": ptx, "entries": entries}))
    print(f"{len(entries)} calls, {len({digest for entry in entries for digest in entry.digests})} launches")


def check(file: Path, kernels: list[str], stride: int) -> int:
    """Returns the number of calls that differ."""
    stored = json.loads(file.read_text())
    entries = [Entry(Call(*call), *rest) for call, *rest in stored["entries"]]
    chosen = [entry for entry in entries if any(fnmatch.filter(entry.kernels, pattern) for pattern in kernels)]
    changed = [entry for entry in chosen[::stride] if entry_of(entry.call, stored["ptx"]).digests != entry.digests]
    for entry in changed:
        print(f"changed: {', '.join(entry.kernels)} in {json.dumps(entry.call)}")
    print(f"{len(chosen[::stride]) - len(changed)} calls are the same, and {len(changed)} differ")
    return len(changed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    writing, checking, showing = map(commands.add_parser, ("write", "check", "show"))
    writing.add_argument("calls", type=Path)
    writing.add_argument("digests", type=Path)
    writing.add_argument("--every", action="store_true", help="also calls that differ only in sizes and hints")
    checking.add_argument("digests", type=Path)
    checking.add_argument("--kernels", nargs="+", default=["*"], help="only calls that launched one of these before")
    checking.add_argument("--stride", type=int, default=1, help="only every n-th call")
    showing.add_argument("call", help="as `check` printed it; its code is printed, for `diff`")
    for command in writing, showing:
        command.add_argument("--ptx", action="store_true", help="PTX, not Triton's IR, which takes a tenth as long")
    options = parser.parse_args()
    if options.command == "write":
        write(options.calls, options.digests, options.ptx, options.every)
    elif options.command == "check":
        sys.exit(bool(check(options.digests, options.kernels, options.stride)))
    else:
        for launch in launches_of(Call(*json.loads(options.call))):
            print(launch.programs, launch.slots, _code(launch.variant, options.ptx).replace("; ", ";\n"), sep="\n")


if __name__ == "__main__":
    main()

"""The named benchmark suites."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import importlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType

from tritops.dispatch import selection, switch
from tritops.harness import arithmetic, calls, environment, fused, shapes, timing
from tritops.harness.benchmark import one_line, time_case
from tritops.harness.timing import Bench
from tritops.reports.results import Row

OPERATORS = """*group_norm* _weight_norm* *avg_pool* adaptive_max_pool2d* upsample_* constant_pad_nd mse_loss*
    binary_cross* sort topk _unique2 isin nonzero masked_select cum[mp]* scatter* index index_put index_add tri[lu] flip
    uniform_ normal_ bernoulli_ exponential_ multinomial randperm"""


def _calls(bench: Bench, cases: calls.Cases, rounds: int = timing.ROUNDS) -> Iterator[Row]:
    for name, call in cases:
        yield bench.compare(name, call, moved=calls.bytes_moved(call), rounds=rounds)


def _small(bench: Bench) -> Iterator[Row]:
    for name, call in calls.small():
        yield bench.compare(name, call, rounds=15)


def _new_shapes(bench: Bench) -> Iterator[Row]:
    """Each call meets a size for the first time, in a size class that has been compiled."""
    x = calls.randn(1 << 24)
    for name, call in {"add": lambda x: x + x, "softmax": lambda x: x.softmax(1), "sum": lambda x: x.sum(1)}.items():
        views = (x[: rows * 128].view(rows, 128) for rows in itertools.count(300))
        batches = [list(itertools.islice(views, 500)) for _ in range(3)]
        times = []
        for batch, setting in zip(batches, (None, bench.setting, bench.setting)):
            with switch.applied(setting):
                timing.synchronize()
                start = time.perf_counter()
                for view in batch:
                    call(view)
                times.append((time.perf_counter() - start) / len(batch) * 1e6)
        yield Row(name, times[0], times[2])


def _operators(bench: Bench) -> Iterator[Row]:
    """The memory-bound ops that the other suites leave out, each on its usual dtypes and shapes."""
    names = selection.names(OPERATORS.split())
    for name in [name for name in names if not (name.endswith("_") and name[:-1] in names)]:
        alone = Bench(bench.setting.only(name), quick=True)
        for case in shapes.choose(name, environment.current_device(bench.setting), (), {}, bench.quick):
            yield time_case(alone, case)


def _module(name: str) -> ModuleType:
    """These need torchvision or transformers, which the other suites do not."""
    return importlib.import_module(f"tritops.harness.{name}")


# In the order in which they must run.
SUITES: dict[str, Callable[[Bench], Iterable[Row]]] = {
    "first-steps": lambda bench: _module("models").first_steps(bench),  # Before any kernel is loaded.
    "small": _small,
    "new-shapes": _new_shapes,
    "large": lambda bench: _calls(bench, calls.large()),
    "sweep": lambda bench: _calls(bench, calls.sweep(), rounds=3),
    "operators": _operators,
    "products": arithmetic.products,
    "attention": arithmetic.attention,
    "lists": lambda bench: _module("lists").ops(bench),
    "lists-moving": lambda bench: _module("lists").ops(bench, moving=True),
    "steps": lambda bench: _module("lists").steps(bench),
    "steps-moving": lambda bench: _module("lists").steps(bench, moving=True),
    "models": lambda bench: _module("models").steps(bench),
    "losses": lambda bench: _module("models").losses(bench),
    "fused": fused.layers,
    "patched": lambda bench: _module("patched").steps(bench),
    "patched-losses": lambda bench: _module("patched").losses(bench),
    "lists-device": lambda bench: _module("lists").ops(bench, timing.on_device),  # It attaches the profiler.
    "coverage": lambda bench: _module("models").coverage(bench),
}


def named(names: Iterable[str]) -> list[str]:
    wanted = {name.lower() for name in names}
    for name in wanted - {"all", *SUITES}:
        hint = "".join(f"did you mean {near}?" for near in difflib.get_close_matches(name, SUITES, 1))
        raise ValueError(f"no suite is named {name!r}; {hint or 'the suites are ' + ', '.join(SUITES)}")
    return [name for name in SUITES if {name, "all"} & wanted]


def run(bench: Bench, name: str) -> Iterator[Row]:
    seen: collections.Counter[tuple[str, ...]] = collections.Counter()
    try:
        for row in SUITES[name](bench):
            seen[key := (row.op, row.dtype, row.shape)] += 1
            yield dataclasses.replace(row, suite=name, op=row.op + f" ({seen[key]})" * (seen[key] > 1))
    except Exception as error:
        yield Row("the rest of the suite", suite=name, error=one_line(error))

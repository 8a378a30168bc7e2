"""The named benchmark suites."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType

from torch import Tensor

from tritops.dispatch import selection
from tritops.harness import environment
from tritops.harness.benchmarks import timing
from tritops.harness.benchmarks.benchmark import Method, one_line, time_call, time_case, time_or_report
from tritops.harness.benchmarks.timing import Bench
from tritops.harness.cases import shapes
from tritops.harness.cases.timed_call import TimedCall
from tritops.harness.programs import suite as programs
from tritops.harness.suites import arithmetic, calls, fused, muon, paged, random_shapes, serving
from tritops.reports.results import Row

OPERATORS = """*group_norm* _weight_norm* *avg_pool* adaptive_max_pool2d* upsample_* constant_pad_nd mse_loss*
    binary_cross* sort topk _unique2 isin nonzero masked_select cum[mp]* scatter* index index_put index_add tri[lu] flip
    uniform_ normal_ bernoulli_ exponential_ multinomial randperm"""
SMALL = Method(rounds=15, host_bound=True)
LARGE = Method(may_be_slow=True)
SWEEP = Method(rounds=3, may_be_slow=True)


def _rows(bench: Bench, timed_calls: Iterable[TimedCall], method: Method) -> Iterator[Row]:
    return (time_call(bench, timed, method) for timed in timed_calls)


def _seeded_sweep(bench: Bench, seed: int) -> Iterator[Row]:
    elements = random_shapes.INTERPRETED if bench.device == "cpu" else random_shapes.LARGE
    for timed in random_shapes.calls(seed, elements, random_shapes.EACH // (3 if bench.quick else 1)):
        yield dataclasses.replace(time_or_report(bench, timed, SWEEP), suite=f"sweep, seed {seed}")


def _sweep(bench: Bench) -> Iterator[Row]:
    """Without a seed the calls are fixed, so that every release's results can be compared."""
    return _rows(bench, calls.sweep(), SWEEP) if bench.seed is None else _seeded_sweep(bench, bench.seed)


def _host_time(call: Callable[[Tensor], object], views: Sequence[Tensor]) -> float:
    timing.synchronize()
    start = time.perf_counter()
    for view in views:
        call(view)
    return (time.perf_counter() - start) / len(views) * 1e6


def _new_shapes(bench: Bench) -> Iterator[Row]:
    """Host time of calls that each meet a size for the first time, in a size class that has been compiled.

    The note gives the time of the same sizes once they have exact plans.
    """
    x, rounds = calls.randn(1 << 24), bench.rounds()
    for name, call in {"add": lambda x: x + x, "softmax": lambda x: x.softmax(1), "sum": lambda x: x.sum(1)}.items():
        views = (x[: rows * 128].view(rows, 128) for rows in itertools.count(300))
        times = []
        for _ in range(rounds):
            batch = list(itertools.islice(views, 300))
            stock = _host_time(call, batch)
            with bench.enabled():
                new, _, seen = (_host_time(call, batch) for _ in range(3))
            times.append((stock, new, seen))
        stock, new, seen = map(statistics.median, zip(*times))
        yield Row(name, stock, new, note=f"{seen:.2f} µs once seen")


def _operators(bench: Bench) -> Iterator[Row]:
    """The memory-bound ops that the other suites leave out, each on its default dtypes and shapes."""
    names = selection.names(OPERATORS.split())
    for name in [name for name in names if not (name.endswith("_") and name[:-1] in names)]:
        alone = Bench(bench.setting.only(name), quick=True, peers=bench.peers)
        for case in shapes.choose(name, environment.current_device(bench.setting), (), {}, bench.quick):
            yield time_case(alone, case)


def _module(name: str) -> ModuleType:
    """These need torchvision or transformers, which the other suites do not."""
    return importlib.import_module(f"tritops.harness.suites.{name}")


# In the order in which they must run.
SUITES: dict[str, Callable[[Bench], Iterable[Row]]] = {
    "first-steps": lambda bench: _module("models").first_steps(bench),  # Before any kernel is loaded.
    "programs": programs.rows,  # Before this process holds much of the device's memory.
    "small": lambda bench: _rows(bench, calls.small(), SMALL),
    "new-shapes": _new_shapes,
    "large": lambda bench: _rows(bench, calls.large(), LARGE),
    "sweep": _sweep,
    "operators": _operators,
    "products": arithmetic.products,
    "attention": arithmetic.attention,
    "paged": paged.rows,
    "lists": lambda bench: _module("lists").ops(bench),
    "lists-moving": lambda bench: _module("lists").ops(bench, moving=True),
    "steps": lambda bench: _module("lists").steps(bench),
    "steps-moving": lambda bench: _module("lists").steps(bench, moving=True),
    "optimizers": lambda bench: _module("lists").optimizers(bench),
    "muon": muon.steps,
    "models": lambda bench: _module("models").steps(bench),
    "losses": lambda bench: _module("models").losses(bench),
    "fused": fused.layers,
    "serving": serving.layers,
    "patched": lambda bench: _module("patched").steps(bench),
    "patched-losses": lambda bench: _module("patched").losses(bench),
    "replay": lambda bench: _module("replay").steps(bench),
    "architectures": lambda bench: _module("architectures").steps(bench),  # A peer may change a class for good.
    "lists-device": lambda bench: _module("lists").ops(bench, timing.on_device),  # It attaches the profiler.
    "coverage": lambda bench: _module("models").coverage(bench),
}
SEEDED = "programs", "sweep"
WITH_PEERS = "programs", "large", "sweep", "operators", "replay", "architectures"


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
            suite = row.suite if row.suite.startswith(name) else name  # A suite may qualify its own name.
            yield dataclasses.replace(row, suite=suite, op=row.op + f" ({seen[key]})" * (seen[key] > 1))
    except Exception as error:
        yield Row("the rest of the suite", suite=name, error=one_line(error))

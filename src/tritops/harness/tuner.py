"""Searches the engines' candidate settings, and times ops against the vendor's kernels, on scratch tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton

from tritops.dispatch import switch
from tritops.harness import environment
from tritops.harness.benchmarks import timing
from tritops.harness.cases.from_schema import Case
from tritops.harness.conformance import oracle
from tritops.harness.conformance.agreement import Arguments, replicate, tensors_in
from tritops.ops.recurring_shapes import without_history
from tritops.runtime import counters
from tritops.runtime.compilation import tuning
from tritops.runtime.compilation.tuning import Config, Tunable, Winner
from tritops.runtime.device import Device
from tritops.runtime.dtypes import dtype_name
from tritops.runtime.errors import TritopsWarning
from tritops.runtime.planning import rules

MIN_GAIN = 1.02  # Less than this does not repeat from one run to the next.
SCREENING_ROUNDS = 3
FINALISTS = 3
WRONG_RESULT = "wrong result"


class Choice(NamedTuple):
    """A planner's request for a kernel's settings."""

    tunable: Tunable
    size_class: str


class _Trial(tuning.Tuning):
    """Notes the choices that planning meets, and answers one of them with a candidate."""

    def __init__(self, choice: Choice | None = None, config: Config | None = None) -> None:
        super().__init__()
        self._choice, self._config = choice, config
        self.met: dict[Choice, None] = {}

    def find(self, device: Device, tunable: Tunable, traits: Sequence[object]) -> Config | None:
        choice = Choice(tunable, tuning.size_class(*traits))
        self.met[choice] = None
        return self._config if choice == self._choice else None


class _Unruled(tuning.Tuning):
    """The tuned tiles with no hand-back rule. It notes the built-in ones that would have applied."""

    def __init__(self) -> None:
        super().__init__(tuning.load().winners, tuning.path())
        self.reasons: set[str] = set()

    def lifts(self, device: Device, op: str, reason: str) -> bool:
        self.reasons.add(reason)
        return True


class Finding(NamedTuple):
    winner: Winner  # With an empty config, the default rules won.
    rejected: list[tuple[Config, str]]


class Tuner:
    def __init__(self, setting: switch.Setting) -> None:
        self._setting, self._device = setting, environment.current_device(setting)
        self._done: set[Choice] = set()

    def _under(self, case: Case, trial: tuning.Tuning, **changes: Any) -> switch.Setting:
        target = dataclasses.replace(self._setting.target, tuning=trial, **changes)
        return dataclasses.replace(self._setting.only(case.name), target=target)

    def tune(self, case: Case) -> Iterator[Finding]:
        """One finding for each choice that the case meets, unless an earlier case of its size class has met it."""
        arguments, probe = case.arguments(self._setting.target.platform.device_type), _Trial()
        with switch.applied(self._under(case, probe)):
            case.call(replicate(arguments))()
        for choice in [choice for choice in probe.met if choice not in self._done]:
            self._done.add(choice)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", TritopsWarning)  # That of a candidate which does not compile.
                finding = self._search(case, arguments, choice)
            yield finding

    def measure(self, case: Case) -> rules.Measurement | None:
        """None if the call is not served, or cannot be checked."""
        platform, unruled = self._setting.target.platform, _Unruled()
        setting = self._under(case, unruled, everything=False)
        arguments = case.arguments(platform.device_type)
        with without_history():  # A loss on a repeated shape says nothing of the calls that are served for being new.
            outcome = _against_vendor(setting, case, arguments)
        if outcome is None:
            return None
        identity = platform.backend.name, self._device.name, rules.current_stack(), case.name
        elements = sum(x.numel() for x in tensors_in(arguments) if x.ndim)
        call = f"{dtype_name(case.dtype)} {case.label}"
        return rules.Measurement(*identity, call, elements, outcome, sorted(unruled.reasons))

    def _search(self, case: Case, arguments: Arguments, choice: Choice) -> Finding:
        """Screen all candidates, then time the fastest correct ones again beside the rules, so that luck cannot win."""
        (tunable, size_class), work = choice, case.call(replicate(arguments))
        rejected: list[tuple[Config, str]] = []

        def side(setting: switch.Setting) -> timing.Side:
            return timing.Side(work, functools.partial(switch.applied, setting))

        screened = []
        for config in tunable.candidates():
            setting = self._under(case, _Trial(choice, config))
            [result] = timing.race([side(setting)], SCREENING_ROUNDS)
            if result.served and not result.handed_back:
                screened.append((result.median, config, setting))
            else:
                rejected.append((config, "it does not compile, or is not served"))
        finalists: list[tuple[Config, switch.Setting]] = []
        for _, config, setting in sorted(screened, key=lambda entry: entry[0]):
            if len(finalists) == FINALISTS:
                break
            if fault := _fault(setting, case, arguments):
                rejected.append((config, fault))
            else:
                finalists.append((config, setting))
        sides = [side(self._under(case, _Trial())), *(side(setting) for _, setting in finalists)]
        default, *others = timing.race(sides, timing.ROUNDS)
        best, gain = {}, 1.0
        for (config, _), result in zip(finalists, others):
            if (ratio := default.median / result.median) > max(gain, MIN_GAIN, 1 + default.noise + result.noise):
                best, gain = dict(config), round(ratio, 3)
        identity = self._device.name, triton.__version__, tunable.name, tunable.hash, size_class
        return Finding(Winner(*identity, best, gain), rejected)


def _is_served(setting: switch.Setting, work: timing.Work) -> bool:
    counters.reset_stats()
    with switch.applied(setting), contextlib.suppress(NotImplementedError):
        work()
    return any(record.served for record in counters.stats().values())


def _against_vendor(setting: switch.Setting, case: Case, arguments: Arguments) -> str | None:
    """A lack of memory or a kernel that does not compile is no wrong result, and says nothing of other calls."""
    stock_error = oracle.attempt(case.overload, replicate(arguments))[1]
    vendor_lacks_it = isinstance(stock_error, NotImplementedError)
    if isinstance(stock_error, torch.OutOfMemoryError):
        raise stock_error
    work = case.call(replicate(arguments))
    if (stock_error and not vendor_lacks_it) or not _is_served(setting, work):
        return None
    if fault := _fault(setting, case, arguments, on_cpu=vendor_lacks_it):
        if "out of memory" in fault.lower():
            raise torch.OutOfMemoryError(fault.removeprefix(f"{WRONG_RESULT}: "))
        return rules.WRONG if fault.startswith(WRONG_RESULT) else None
    if vendor_lacks_it:
        return rules.WINS
    sides = timing.Side(work), timing.Side(work, functools.partial(switch.applied, setting))
    stock, ours = timing.race(sides, timing.ROUNDS)
    margin, ratio = max(MIN_GAIN, 1 + stock.noise + ours.noise), stock.median / ours.median
    return rules.WINS if ratio > margin else rules.LOSES if ratio < 1 / margin else rules.TIES


def _fault(setting: switch.Setting, case: Case, arguments: Arguments, on_cpu: bool = False) -> str | None:
    """A call that this device's PyTorch lacks is checked against the CPU's kernel."""
    try:
        outcome = oracle.check(setting, case.overload, arguments, on_cpu)
        if outcome == oracle.NO_REFERENCE:
            outcome = oracle.check(setting, case.overload, arguments, on_cpu=True)
    except AssertionError as error:
        return f"{WRONG_RESULT}: {' '.join(str(error).split())[:200]}"
    return None if outcome == oracle.SERVED else outcome

"""Whether one op gives PyTorch's answers: on OpInfo's samples and error inputs, and on larger calls from its schema."""

from __future__ import annotations

import itertools
import warnings

import torch

from tritops.dispatch import switch
from tritops.harness.cases import from_schema
from tritops.harness.cases.recipe import is_pointwise, recipe_for
from tritops.harness.conformance import opinfo, oracle
from tritops.harness.conformance.agreement import replicate
from tritops.reports.results import FAILED, PASSED, UNCHECKED, Verdict
from tritops.runtime.dtypes import ALL
from tritops.runtime.errors import TritopsWarning


def check_cases(name: str, device: str, judge: oracle.Oracle, full: bool = True) -> None:
    """Pointwise ops all share their kernels, so unless `full`, each of their large shapes gets only one dtype."""
    shapes, dtypes = recipe_for(name).shapes.checked, recipe_for(name).dtypes
    layouts = [*itertools.product(shapes, [False]), *[(shapes[-1], True)] * recipe_for(name).transposes]
    combinations = itertools.product(enumerate(dtypes), enumerate(layouts))
    for (dtype_index, dtype), (layout_index, (shape, transposed)) in combinations:
        case = from_schema.Case(name, dtype, shape, transposed)
        if full or not layout_index or not is_pointwise(case.op) or layout_index % len(dtypes) == dtype_index:
            judge.judge(oracle.WithGradients(name) if case.op.composite else case.overload, case.arguments(device))


def check_tables(name: str, device: str, dtypes: list[torch.dtype], full: bool, judge: oracle.Oracle) -> None:
    for entry in opinfo.entries_for(name):
        for sample in [sample for dtype in dtypes for sample in opinfo.samples_of(entry, device, dtype, full)]:
            opinfo.examine(judge, entry, sample)
        for arguments in opinfo.errors_of(entry, device):
            with judge:
                oracle.attempt(entry.op, replicate(arguments))


def run(name: str, setting: switch.Setting, quick: bool = False, on_cpu: bool = False) -> Verdict:
    platform = setting.target.platform
    judge = oracle.Oracle([name], lambda overload, arguments: oracle.check(setting, overload, arguments, on_cpu))
    wanted = opinfo.QUICK_DTYPES if quick else sorted(ALL, key=str)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", TritopsWarning)
        check_cases(name, platform.device_type, judge)
        dtypes = [dtype for dtype in wanted if dtype in platform.host.typical.dtypes]
        check_tables(name, platform.device_type, dtypes, not quick, judge)
    served = judge.outcomes.pop(oracle.SERVED, 0)
    failures = judge.failures and [*(str(warning.message) for warning in caught), *judge.failures]
    return Verdict(
        name, FAILED if failures else PASSED if served else UNCHECKED, served, dict(judge.outcomes), failures
    )

"""A pytest plugin that writes down one call for each kernel variant that the tests plan, for kernel_digests.py.

pytest -n auto -p tools.record_calls --record-calls calls.jsonl
"""

import json
from collections.abc import Sequence

import pytest

from tritops.runtime.compilation.variants import Variant
from tritops.runtime.planning.plan import Plan
from tritops.runtime.planning.target import Target
from tritops.runtime.registry import Op


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record-calls", help="the file to which the calls are appended")


def pytest_configure(config: pytest.Config) -> None:
    path, first_plan = config.getoption("--record-calls"), Target._first_plan
    seen: set[Variant] = set()

    def recording(target: Target, op: Op, signature: Sequence[int]) -> Plan:
        plan = first_plan(target, op, signature)
        variants = {launch.variant for launch in plan.launches}
        if not variants <= seen and all(type(word) is int for word in signature):  # A trace's words are sizes.
            seen.update(variants)
            call = {"op": op.qualified_name, "backend": target.platform.backend.name, "signature": list(signature)}
            with open(path, "a", encoding="utf-8") as file:
                file.write(json.dumps(call) + "\n")
        return plan

    Target._first_plan = recording

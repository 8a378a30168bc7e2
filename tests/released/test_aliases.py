"""A released name is the present object itself, whichever is imported first."""

import importlib
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

import tritops
from tests.support import run_python
from tritops import aliases
from tritops.engines.elementwise import pointwise
from tritops.runtime import registry
from tritops.runtime.planning.specs import Tensor

# These import torchvision or transformers, which only the benchmarks need.
OPTIONAL = "tritops.harness.models", "tritops.harness.lists", "tritops.harness.patched"


@pytest.mark.parametrize("released, present", aliases.MODULES.items())
def test_a_released_path_leads_to_a_module_and_hides_none(released, present):
    def is_on_disk(name):
        folder = Path(tritops.__file__).parents[1].joinpath(*name.split(".")[:-1])
        return getattr(PathFinder.find_spec(name, [str(folder)]), "origin", None)

    assert is_on_disk(present) and not is_on_disk(released)
    if released not in OPTIONAL:
        module = importlib.import_module(released)
        assert module is importlib.import_module(present) and module.__name__ == module.__spec__.name == present


def test_in_a_new_process_released_paths_come_first_and_no_module_runs_twice():
    run_python(
        """
        import collections, pickle, sys
        import tritops

        assert "triton" not in sys.modules and "tritops.engines" not in sys.modules
        from tritops.engines.language import program, program_id
        from tritops.engines import pointwise
        from tritops.engines.pointwise import Maths, Space, uniform
        import tritops.runtime.builder
        from tritops import backends
        from tritops.engines.elementwise import pointwise as present
        from tritops.runtime.planning.builder import Builder

        assert pointwise is present and program is program_id and backends.usual is backends.defaults
        assert (Maths, Space, uniform) == (present.Functor, present.IterationSpace, present.typed)
        assert tritops.runtime.builder.Builder is Builder is pickle.loads(b"ctritops.runtime.builder\\nBuilder\\n.")
        modules = {module for name, module in sys.modules.items() if name.startswith("tritops")}
        assert max(collections.Counter(module.__file__ for module in modules).values()) == 1
        """
    )


def test_a_path_that_never_existed_is_an_ordinary_error():
    with pytest.raises(ModuleNotFoundError, match=r"tritops\.engines\.absent"):
        importlib.import_module("tritops.engines.absent")


def test_released_keywords_and_attributes(monkeypatch):
    def planner(plan, x): ...

    def continuation(steps, tensors, x): ...

    monkeypatch.setattr(registry, "OPS", {})
    registry.op("nonzero", then=continuation, twins=True)(planner)
    op = registry.OPS["aten::nonzero"]
    assert op.continuation is op.then is continuation and op.checks_aliases is op.twins is True

    x, functor = Tensor(torch.float32, (3,), (1,), 0, alias_group=7), pointwise.typed(None, 1, torch.float32)
    assert x.twin == 7 and pointwise.Space(maths=functor, outputs=[x], inputs=[x]).functor is functor

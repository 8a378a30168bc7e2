"""Keeps the import paths and names of release 0.1.0 working. Nothing in the library itself uses them.

Importing this module installs an import hook. A released path gives the very module that has taken its place, and a
module gets its released names as soon as it has loaded. tests/released checks both against a record of the release.
"""

from __future__ import annotations

import functools
import importlib
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Modules that lie one folder deeper: `engines.pointwise` is `engines.elementwise.pointwise`.
_REGROUPED = {
    "engines.elementwise": "formulas multi_tensor pointwise",
    "engines.gemm": "convolution matmul",
    "engines.indexing": "compaction rearrange scatter",
    "engines.pooling": "resample",
    "engines.random": "philox sampling",
    "engines.reduction": "matrix reduce rows scan",
    "engines.sort": "bitonic membership sorting",
    "harness.benchmarks": "benchmark peers timing",
    "harness.cases": "recipe shapes",
    "harness.conformance": "agreement opinfo oracle verify workers",
    "harness.suites": "arithmetic calls fused lists models patched",
    "ops.elementwise": "activations arithmetic logic transcendental",
    "ops.fused": "cross_entropy gated mixed_norm rotary",
    "ops.indexing": "lookup scatter selecting subscripts",
    "ops.movement": "padding rearrange",
    "ops.nn": "attention convolution dropout losses pointwise_losses pooling upsampling",
    "ops.norms": "batch_norm group_norm layer_norm weight_norm",
    "ops.optim": "adam amp apex list_norms sgd step step_fallback",
    "ops.reduction": "reductions softmax sorting",
    "runtime.compilation": "limits persistent tuning variants",
    "runtime.execution": "cuda executor interpreter platform",
    "runtime.planning": "builder plan signature specs",
    "runtime.process": "storage",
}
# Modules that have another name.
_RENAMED = {
    "backends.usual": "backends.defaults",
    "dispatch.own": "dispatch.custom_ops",
    "engines.bands": "engines.pooling.interpolation",
    "engines.contraction": "engines.gemm.implicit_gemm",
    "engines.folds": "engines.reduction.combiners",
    "engines.gathered": "engines.gemm.implicit_matrix",
    "engines.noise": "engines.random.distribution",
    "engines.ordered": "engines.indexing.deterministic_scatter",
    "engines.segments": "engines.indexing.segmented_sum",
    "engines.walks": "engines.indexing.strided_iterator",
    "engines.windows": "engines.pooling.max_pool",
    "ops.slower": "ops.hand_back_rules",
    "runtime.native": "runtime.execution.native.bridge",
    "runtime.native_build": "runtime.execution.native.build",
    "runtime.steps": "runtime.execution.continuation",
}
MODULES = {
    f"tritops.{folder.partition('.')[0]}.{name}": f"tritops.{folder}.{name}"
    for folder, names in _REGROUPED.items()
    for name in names.split()
} | {f"tritops.{released}": f"tritops.{present}" for released, present in _RENAMED.items()}

# For each present module, the released names of its attributes and of its classes' attributes.
ATTRIBUTES = {
    "tritops.backends": {"usual": "defaults"},
    "tritops.engines.elementwise.pointwise": {"Maths": "Functor", "Space": "IterationSpace", "uniform": "typed"},
    "tritops.engines.language": {"program": "program_id"},
    "tritops.runtime.planning.specs": {"Tensor.twin": "alias_group"},
    "tritops.runtime.registry": {"Op.then": "continuation", "Op.twins": "checks_aliases"},
}

# For each present module, the released keywords of its functions. Those of `Op` are also the `op` decorator's.
KEYWORDS = {
    "tritops.engines.elementwise.pointwise": {
        "IterationSpace.__init__": {"maths": "functor"},
        "apply": {"maths": "functor"},
    },
    "tritops.runtime.registry": {"Op.__init__": {"then": "continuation", "twins": "checks_aliases"}},
}


def _accepting(keywords: Mapping[str, str], function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def translate(*arguments: object, **named: object) -> object:
        return function(*arguments, **{keywords.get(name, name): value for name, value in named.items()})

    return translate


def _add_released_names(module: ModuleType) -> None:
    def locate(path: str) -> tuple[object, str]:
        owner, _, name = path.rpartition(".")
        return getattr(module, owner) if owner else module, name

    for path, keywords in KEYWORDS.get(module.__name__, {}).items():
        owner, name = locate(path)
        setattr(owner, name, _accepting(keywords, getattr(owner, name)))
    for path, present in ATTRIBUTES.get(module.__name__, {}).items():
        owner, name = locate(path)
        setattr(owner, name, getattr(module, present) if owner is module else property(operator.attrgetter(present)))


class _AliasLoader:
    """Answers a released path with the present module, which so runs only once."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = importlib.import_module(MODULES[spec.name])
        self._present_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._present_spec  # Python has just replaced it with that of the released path.


class _NamingLoader:
    """Wraps a module's real loader, to add the released names once the module has run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _add_released_names(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in MODULES:
            return ModuleSpec(name, _AliasLoader())  # type: ignore[arg-type]
        if name in ATTRIBUTES or name in KEYWORDS:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = _NamingLoader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


sys.meta_path.insert(0, _Finder())

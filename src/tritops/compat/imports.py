"""Gives our stand-ins the names of other libraries' modules, for code that cannot be edited."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tritops.compat import amp_c, apex, normalization, transformer_engine
from tritops.compat.gems import packages
from tritops.optim import clip_grad_norm_

Contents = Mapping[str, object]

_ENGINE_OPTIMIZERS = "transformer_engine.pytorch.optimizers"


def _pick(source: ModuleType, *names: str) -> Contents:
    return {name: getattr(source, name) for name in names or source.__all__}


def _package(path: str, source: ModuleType, **modules: str) -> dict[str, Contents]:
    """A package with a module for each of these classes, all of which it also holds itself."""
    classes = {f"{path}.{module}": _pick(source, name) for module, name in modules.items()}
    return {path: _pick(source, *modules.values()), **classes}


def _apex() -> dict[str, Contents]:
    norms = "FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"
    return {
        "apex": {},
        **_package(
            "apex.optimizers",
            apex,
            fused_adagrad="FusedAdagrad",
            fused_adam="FusedAdam",
            fused_lamb="FusedLAMB",
            fused_mixed_precision_lamb="FusedMixedPrecisionLamb",
            fused_novograd="FusedNovoGrad",
            fused_sgd="FusedSGD",
        ),
        "apex.multi_tensor_apply": _pick(apex, "MultiTensorApply", "multi_tensor_applier"),
        "apex.multi_tensor_apply.multi_tensor_apply": _pick(apex, "MultiTensorApply"),
        "apex.normalization": _pick(normalization, *norms),
        "apex.normalization.fused_layer_norm": _pick(normalization),
        "apex.contrib": {},
        "apex.contrib.clip_grad": {"clip_grad_norm_": clip_grad_norm_},
    }


class _EngineOptimizers(ModuleType):
    """Megatron-Core 0.16 takes a `FusedAdam` as proof that TransformerEngine has a version, and compares it with None.

    So when that class is imported, Megatron gets the version 0 that its later releases give to a missing library.
    """

    def __getattribute__(self, name: str) -> Any:
        if name == "FusedAdam":
            megatron: Any = sys.modules.get("megatron.core.utils")
            if getattr(megatron, "_te_version", "") is None and hasattr(megatron, "PkgVersion"):
                megatron._te_version = megatron.PkgVersion("0.0.0")
        return super().__getattribute__(name)


def _transformer_engine() -> dict[str, Contents]:
    """Its parent packages stay missing, since frameworks take `import transformer_engine` as proof of its layers.

    Python needs no parent to answer `from a.b.c import name` with a module that is already in `sys.modules`.
    """
    path = _ENGINE_OPTIMIZERS
    return {
        path: _pick(transformer_engine),
        f"{path}.fused_adam": _pick(transformer_engine, "FusedAdam"),
        f"{path}.fused_sgd": _pick(transformer_engine, "FusedSGD"),
        f"{path}.multi_tensor_apply": _pick(transformer_engine, "MultiTensorApply", "multi_tensor_applier"),
    }


_USUAL = {"apex": _apex(), "amp_C": {"amp_C": _pick(amp_c)}, "transformer_engine": _transformer_engine()}
_LIBRARIES = _USUAL | {"flag_gems": packages.MODULES}
_provided: dict[str, ModuleType] = {}


def _is_taken(library: str) -> bool:
    """Whether another's module of this name is imported or could be. None in `sys.modules` bars the name."""
    if library in sys.modules:
        return library not in _provided or sys.modules[library] is not _provided[library]
    return importlib.util.find_spec(library) is not None


def _provide(path: str, contents: Contents) -> None:
    if path not in _provided:
        module = importlib.util.module_from_spec(ModuleSpec(path, None, origin=packages.ORIGIN, is_package=True))
        vars(module).update(contents)
        if path == _ENGINE_OPTIMIZERS:
            module.__class__ = _EngineOptimizers
        elif path in packages.MODULES:
            module.__class__ = packages.Package
        parent, _, name = path.rpartition(".")
        if parent in _provided:
            setattr(_provided[parent], name, module)
        _provided[path] = module
    sys.modules.setdefault(path, _provided[path])


def install(*libraries: str) -> list[str]:
    """Make imports of "apex", "amp_C" and "transformer_engine", or of those that are named, find our stand-ins.

    "flag_gems" may be named too. Call it before importing the code that looks for them. A library that is really
    installed is left alone.

    Returns:
        The libraries that tritops now stands in for.
    """
    if unknown := [name for name in libraries if not isinstance(name, str) or name not in _LIBRARIES]:
        raise ValueError(f"tritops can stand in for {', '.join(_LIBRARIES)}, but not for {unknown.pop()!r}")
    missing = [library for library in libraries or _USUAL if not _is_taken(library)]
    for library in missing:
        for path, contents in _LIBRARIES[library].items():
            _provide(path, contents)
    if "flag_gems" in missing and packages.FINDER not in sys.meta_path:
        sys.meta_path.append(packages.FINDER)
    return missing

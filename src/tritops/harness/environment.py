"""Describes the machine and the setting of a run, and diagnoses what keeps tritops from working there."""

from __future__ import annotations

import datetime
import platform
import sys
import warnings

import torch
import triton

from tritops import backends
from tritops.dispatch import coverage, python_route, routes, switch
from tritops.runtime import triton_private
from tritops.runtime.backend import Backend
from tritops.runtime.compilation import tuning
from tritops.runtime.counters import OpStats, reset_stats, stats
from tritops.runtime.device import Device
from tritops.runtime.errors import HandBack, TritopsWarning
from tritops.runtime.planning.rules import Rule
from tritops.runtime.process import settings, storage

NO_ACCELERATOR = "there is no accelerator here; --backend interpreter runs the kernels on the CPU"


def versions() -> dict[str, str]:
    return {
        "tritops": settings.version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
    }


def resolve(backend: str | None, rehearse: bool = False, everything: bool = False) -> switch.Setting:
    """A setting for every op. Unlike `enable`, this refuses to go on without a device."""
    include = "*" if everything else None  # Naming the ops also asks for random ones whose numbers are not PyTorch's.
    setting = switch.resolve(include, None, backend, everything, rehearse) if backends.choose(backend) else None
    if setting is None:
        raise RuntimeError(NO_ACCELERATOR)
    try:
        current_device(setting)
    except HandBack as refusal:
        raise RuntimeError(f"tritops cannot run on this device: {refusal}") from None
    return setting


def _current_index(setting: switch.Setting) -> int:
    return 0 if setting.target.platform.device_type == "cpu" else torch.accelerator.current_device_index()


def current_device(setting: switch.Setting) -> Device:
    return setting.target.platform.describe(_current_index(setting))


def measured_rules(setting: switch.Setting) -> dict[str, Rule]:
    device, target = current_device(setting), setting.target
    rules = {op: target.tuning.rule(device, op, op in target.needs_proof) for op in target.tuning.measured(device.name)}
    return {op: rule for op, rule in rules.items() if rule}


def _describe_rules(setting: switch.Setting) -> str:
    target = setting.target
    if target.everything:
        return "none"
    is_cautious, origin = coverage.is_cautious(target.platform), target.platform.backend.measured_on or "an H100"
    if count := len(measured_rules(setting)):
        others = "most others are off" if is_cautious else f"the others' come from {origin}"
        return f"measured on this device for {count} op{'s' * (count > 1)}; {others}"
    return f"this device is unmeasured, {coverage.UNMEASURED}" if is_cautious else f"built in, from {origin}"


def _vendor_versions(backend: Backend) -> dict[str, str]:
    found = {name: getattr(torch.version, name, None) for name in ("cuda", "hip", "xpu")}
    if backend.plugin:
        found[backend.plugin] = getattr(sys.modules.get(backend.plugin), "__version__", None)
    return {name: str(version) for name, version in found.items() if version}


def describe(setting: switch.Setting, probe: bool = True) -> dict[str, str]:
    """Without `probe` no kernel is run, so the launcher is not known."""
    device, target = current_device(setting), setting.target
    return {
        "backend": target.platform.backend.name,
        "device": device.name,
        "executor": "Python" if setting.install is python_route.install else "native",
        "launcher": routes.describe_launcher(setting, _current_index(setting)) if probe else "not probed",
        "serving": "everything" if target.everything else "what is faster",
        "hand-back rules": _describe_rules(setting),
        "tuned classes": str(len(target.tuning.usable(device.name))),
        **versions(),
        **_vendor_versions(target.platform.host),
        "date": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
    }


def _try_a_kernel(setting: switch.Setting) -> None:
    x = torch.ones(8, device=setting.target.platform.device_type)
    reset_stats()
    with switch.applied(setting):
        total = x + x
    if stats().get("add", OpStats()).served != 1 or total.tolist() != [2] * 8:
        raise RuntimeError("a first kernel was not served, or gave a wrong answer")


def diagnose(backend: str | None, rehearse: bool = False) -> tuple[dict[str, str], list[str]]:
    """The facts, and the problems that show when a first kernel is run."""
    facts, problems = versions(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            setting = resolve(backend, rehearse)
            device = current_device(setting)
            facts = describe(setting) | {"cores": str(device.cores), "architecture": device.architecture}
            if wrong := sorted(op for op, rule in measured_rules(setting).items() if rule.is_wrong):
                problems.append(f"the tuner found wrong results on this device in {', '.join(wrong)}, so they are off")
            _try_a_kernel(resolve(backend, rehearse, everything=True))
        except (RuntimeError, ValueError, HandBack) as error:
            problems.append(str(error))
    problems += [str(warning.message) for warning in caught if warning.category is TritopsWarning]
    problems = [problem for problem in problems if coverage.UNMEASURED not in problem]  # It is among the facts.
    plugins = [other.plugin_trouble for other in backends.available().values() if other.plugin_is_installed]
    facts |= {
        "executor cache": str(storage.cache_folder()),
        "kernel cache": triton_private.cache_folder(),
        "tuning file": str(tuning.path()),
    }
    return {name: value for name, value in facts.items() if value}, problems + list(filter(None, plugins))

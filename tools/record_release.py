"""Writes what tests/released holds later code to, by running release 0.1.0. It shows where those files come from.

mkdir RELEASE && git archive c9a3873 | tar -x -C RELEASE
PYTHONPATH=RELEASE/src python -m tools.record_release FOLDER

Two files are not written here: results-1.json, and tuning-1-with-settings.json, in which a setting beat the rules. They
are part of that commit, which loads and saves each to the same bytes.
"""

import copy
import dataclasses
import importlib
import inspect
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import tritops
from tests.released import surface
from tritops import optim
from tritops.compat import apex, transformer_engine

SOURCE = Path(tritops.__file__).parent

# What users call. Of a module without `__all__`, that is the functions and classes that it defines.
PUBLIC = ". .optim .fused .compat .compat.apex .compat.transformer_engine .compat.flag_gems .backends".split()
# What else the docs name, or the example and the shipped specialists use. `Class.member` records that member alone, and
# `Class.*` all its members but not its constructor, which only the library calls.
INNER = {
    "backends": "ENTRY_POINTS usual.LEFT_TO_VENDOR",
    "backends.cuda_like": "backend describe",
    "backends.usual": "LEFT_TO_VENDOR",
    "compat.flag_gems": "device vendor_name gelu_and_mul silu_and_mul",
    "engines.formulas": "formula Formula",
    "engines.language": "TYPES Mask Pointer Scalar Tile Tuple kernel program store unravel widen",
    "engines.layout": "ceil_div needs_wide power_of_two strides_like",
    "engines.multi_tensor": "READING WRITING chunk_size find_chunk first_chunks follow layout_table",
    "engines.pointwise": "FLAT Maths.formula Operand Space.__init__ Space.sizes Space.launch_flat apply copy uniform",
    "engines.windows": "Axis.size Axis.windows",
    "harness.recipe": "Inputs.* Recipe Shapes add recipe",
    "patching.families": "FAMILIES like_llama",
    "runtime.backend": "Backend.name",
    "runtime.builder": "Builder.* pointer",
    "runtime.device": "Device.grid",
    "runtime.dtypes": "ALL NUMERIC",
    "runtime.errors": "require",
    "runtime.registry": "Op Planner layer_op op step",
    "runtime.specs": "VECTOR_BYTES Tensor.*",
    "runtime.steps": "Steps.output Steps.run start_of",
}
# The decorators take these classes' fields by keyword, as their `**traits`.
TRAITS = "Formula", "Op", "Recipe"

OPTIMIZERS = {
    "Adam": (optim.Adam, {"amsgrad": True, "master_weights": True}),
    "AdamW": (optim.AdamW, {"moment_dtype": torch.bfloat16, "max_grad_norm": 1.0}),
    "SGD": (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "master_weights": True}),
    "plain SGD": (optim.SGD, {}),
    "Apex FusedAdam": (apex.FusedAdam, {"capturable": True, "master_weights": True}),
    "TE FusedAdam": (
        transformer_engine.FusedAdam,
        {"master_weights": True, "exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16},
    ),
    "TE remainders": (transformer_engine.FusedAdam, {"master_weights": True, "store_param_remainders": True}),
    "FusedSGD": (apex.FusedSGD, {"momentum": 0.9, "dampening": 0.5}),
}


class Text(str):
    __repr__ = str.__str__


def spelled(default: object) -> Text:
    """A default as Python source, or `...` for one that has no literal."""
    is_literal = isinstance(default, int | float | str | tuple | torch.dtype | None)
    return Text(repr(default) if is_literal and not hasattr(default, "_fields") else "...")


def signature(function: Any, keywords_only: bool = False) -> str:
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else spelled(each.default),
            kind=each.KEYWORD_ONLY if keywords_only and each.default is not each.empty else each.kind,
        )
        for each in inspect.signature(getattr(function, "fn", function)).parameters.values()
    ]
    return str(inspect.Signature(parameters))


def members(kind: type) -> list[str]:
    """The public fields, methods and instance attributes that tritops gives a class."""
    names = [*getattr(kind, "_fields", ())]
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("tritops"):
            targets = re.findall(r"^ +(self\.[\w., ]+?)(?::[^=\n]+)? = ", inspect.getsource(base), re.MULTILINE)
            names += [*inspect.get_annotations(base), *vars(base), *re.findall(r"self\.(\w+)", " ".join(targets))]
    return [name for name in dict.fromkeys(names) if not name.startswith("_") or name == "__call__"]


def member_line(path: str, kind: type, name: str) -> str:
    is_field = dataclasses.is_dataclass(kind) and name in kind.__dataclass_fields__
    value = None if is_field else getattr(kind, name, None)
    return f"{path}.{name}{signature(value) if inspect.isfunction(value) else ''}"


def lines(module: str, name: str) -> Iterator[str]:
    name, _, member = name.partition(".")
    path, value = f"{module}:{name}", getattr(importlib.import_module(module), name)
    is_ours = getattr(value, "__module__", "").startswith("tritops")
    if member:
        yield from (member_line(path, value, each) for each in (members(value) if member == "*" else [member]))
    elif is_ours and inspect.isclass(value):
        yield path if issubclass(value, Warning) else path + signature(value, name in TRAITS)
        base = next(base for base in value.__mro__ if not base.__module__.startswith("tritops"))
        yield from [f"{path} < {base.__module__}:{base.__name__}"] * (base is not object)
        yield from (member_line(path, value, each) for each in members(value) if name not in TRAITS)
    else:
        yield path + signature(value) if is_ours and callable(value) else path


def python_names() -> Iterator[str]:
    for module in (importlib.import_module(name, "tritops") for name in PUBLIC):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            yield from lines(module.__name__, name)
    for module, names in INNER.items():
        for name in names.split():
            yield from lines(f"tritops.{module}", name)
    yield from ("tritops.dispatch:composite", "tritops.harness:recipes")  # The docs name these only as modules.


def write_api(file: Path) -> None:
    sections = {"Python": python_names()} | {title: read() for title, read in surface.SECTIONS.items()}
    sections["ops"] = textwrap.wrap(" ".join(sections["ops"]), 120)
    file.write_text("\n".join(f"# {title}\n" + "\n".join(entries) + "\n" for title, entries in sections.items()))


def checkpoint(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    """An optimizer after two steps, as a state_dict and as a pickle, with the third step's gradients and results."""
    params = [torch.randn(2, 3).bfloat16(), torch.randn(4)]
    optimizer = kind(params, lr=0.01, **options)

    def step() -> list[torch.Tensor]:
        grads = [torch.randn_like(param) for param in params]
        for param, grad in zip(params, grads):
            param.grad = grad.clone()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        return grads

    step(), step()
    stored = copy.deepcopy({"options": options, "params": params, "checkpoint": optimizer.state_dict()})
    torch.save(optimizer, pickled := io.BytesIO())
    stored |= {"pickle": pickled.getvalue(), "grads": step()}
    return stored | {"next params": params, "next state": optimizer.state_dict()["state"]}


def write_calls(folder: Path) -> None:
    """The counts of `tritops run --json`, and the log of FlagGems' `record`."""
    program = Path(surface.__file__).with_name("program.py")
    environment = os.environ | {"TRITOPS_BACKEND": "interpreter"}
    for arguments in (
        ["-m", "tritops", "run", "--json", folder / "calls-1.json", program],
        [program, folder / "oplist.log"],
    ):
        subprocess.run([sys.executable, *arguments], env=environment, check=True)


def write_tuning(file: Path) -> None:
    """Timing decides the winners, so each run gives others."""
    with tempfile.TemporaryDirectory() as scratch:
        (shapes := Path(scratch, "shapes.yaml")).write_text("{add: [[72, 512]], sum: [[72, 512]]}")
        options = "--backend", "interpreter", "--quick", "--dtype", "bf16", "--shapes", shapes
        environment = os.environ | {"TRITOPS_TUNING": f"{scratch}/tuning.json"}
        subprocess.run([sys.executable, "-m", "tritops", "tune", *options], env=environment, check=True)
        shutil.copy(environment["TRITOPS_TUNING"], file)


def copy_port(folder: Path) -> None:
    """The example and three vendors' files, word for word but for the import of their own package."""
    shutil.copytree(SOURCE / "backends/mthreads", folder / "mthreads", ignore=lambda *_: ["__pycache__"])
    for file in ("../../examples/port/tritops_acme.py", "backends/amd.py", "backends/cambricon.py"):
        shutil.copy(SOURCE / file, folder)
    package = folder / "mthreads/__init__.py"
    package.write_text(package.read_text().replace("tritops.backends.mthreads", "tests.stored.port.mthreads"))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    copy_port(folder / "port")
    write_api(folder / "api-0.1.0.txt")
    write_calls(folder)
    write_tuning(folder / "tuning-1.json")
    torch.manual_seed(0)
    with tritops.enabled([], backend="interpreter"):
        torch.save({name: checkpoint(*entry) for name, entry in OPTIMIZERS.items()}, folder / "optimizers-1.pt")

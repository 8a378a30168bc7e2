"""The present code accepts everything in the record of the release's API. It may offer more.

A line of the record's Python section is `module:name`, then the parameters if it can be called, or `< base` for a
class. A default that has no literal is `...`.
"""

import functools
import inspect
import pkgutil
import re
from inspect import Parameter

import pytest
import torch

from tests.optim.optim_support import kernels
from tests.released import STORED, surface
from tests.support import BACKEND, DEVICE, assert_values, tensor
from tritops import aliases
from tritops.compat import apex, flag_gems
from tritops.runtime.registry import OPS

_SECTIONS = [section.splitlines() for section in (STORED / "api-0.1.0.txt").read_text().split("\n\n")]
RECORD = {title.removeprefix("# "): lines for title, *lines in _SECTIONS}
SCHEMAS = "schemas of torch.ops.tritops"

POSITIONAL = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
# The one parameter that is accepted by position alone. Triton binds a call by the names in the function's source.
BY_POSITION = {"tritops.engines.language:program": {"turn": "pid"}}
# These functions have gained their originals' parameters, and know by its type a released argument in its old position.
BY_TYPE = {
    "tritops.compat.apex:FusedAdam.step": "grad_scaler has moved",
    "tritops.compat.flag_gems:only_enable": "include has moved",
}


def resolve(path):
    """What `from module import name` gives, followed by any attributes."""
    module, _, dotted = path.partition(":")
    name, *attributes = dotted.split(".")
    return functools.reduce(getattr, attributes, getattr(__import__(module, fromlist=[name]), name))


def has_instance_attribute(kind, name):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tritops")]
    assigned = re.compile(rf"^ +([\w., ]+, )?self\.{name}\b[\w., ]*(:[^=\n]+)? = ", re.MULTILINE)
    return any(name in inspect.get_annotations(base) or assigned.search(inspect.getsource(base)) for base in ours)


def renamed_keywords(function):
    name = getattr(function, "__qualname__", "") + ".__init__" * inspect.isclass(function)
    return aliases.KEYWORDS.get(function.__module__, {}).get(name, {})


def differences(released, function, renamed):
    """Why some call that the released signature allowed would now fail, or mean something else."""
    present = inspect.signature(function).parameters
    positions = [name for name, parameter in present.items() if parameter.kind in POSITIONAL]
    kinds, known = {parameter.kind for parameter in present.values()}, set()
    for position, old in enumerate(released.parameters.values()):
        new = present.get(name := renamed.get(old.name, old.name))
        known.add(name)
        if old.kind in VARIADIC:
            if old.kind not in kinds:
                yield f"{old} is gone"
        elif new is None or new.kind in (*VARIADIC, Parameter.POSITIONAL_ONLY):
            yield f"{old.name} is gone"
        elif old.kind in POSITIONAL and positions[position : position + 1] != [name]:
            yield f"{old.name} has moved"
        elif old.default is not old.empty and (new.default is new.empty or old.default not in (..., new.default)):
            yield f"the default of {old.name} has changed"
    for name, new in present.items():
        if name not in known and new.default is new.empty and new.kind not in VARIADIC:
            yield f"{name} is new, and required"


def parse(parameters):
    return inspect.signature(eval(f"lambda {parameters}: None", {"torch": torch}))


def breaks(line):
    path, parameters, base = re.fullmatch(r"([\w.:]+)(?:\((.*)\)| < (.+))?", line).groups()
    try:
        value = resolve(path)
    except (ImportError, AttributeError) as error:
        owner, _, name = path.rpartition(".")
        is_member = parameters is None and ":" in owner and inspect.isclass(kind := resolve(owner))
        return [] if is_member and has_instance_attribute(kind, name) else [str(error)]
    if base:
        return [] if issubclass(value, pkgutil.resolve_name(base)) else ["the base class has changed"]
    if parameters is None:
        return []
    function = getattr(value, "fn", value)  # That of a function for kernels.
    instance = next(iter(inspect.signature(function).parameters), None)
    renamed = {"self": instance, **BY_POSITION.get(path, {}), **renamed_keywords(function)}
    return [cause for cause in differences(parse(parameters), function, renamed) if cause != BY_TYPE.get(path)]


def test_every_python_name_and_parameter():
    broken = [f"{line}: {cause}" for line in RECORD["Python"] for cause in breaks(line)]
    assert not broken, "\n".join(broken)


def test_apexs_adam_takes_a_scaler_second():
    param = tensor([1.0])
    optimizer, scaler = apex.FusedAdam([param], capturable=True), torch.amp.GradScaler(DEVICE, 4.0)
    param.grad = scaler.scale(tensor([1.0]))
    with kernels():
        optimizer.step(None, scaler)
    assert_values(optimizer.state[param]["exp_avg"], [0.1])


def test_only_enable_takes_the_ops_first(monkeypatch):
    monkeypatch.setenv("GEMS_VENDOR", BACKEND)
    flag_gems.only_enable(["neg"])
    assert flag_gems.all_registered_ops() == ["neg", "neg_"]


def test_every_schema():
    """One may gain arguments that have defaults, at the end."""
    for schema in map(torch._C.parse_schema, RECORD[SCHEMAS]):
        assert OPS[schema.name].schema.is_backward_compatible_with(schema), schema


@pytest.mark.parametrize("title", [title for title in surface.SECTIONS if title != SCHEMAS])
def test_everything_else(title):
    released = " ".join(RECORD[title]).split() if title == "ops" else RECORD[title]
    missing = set(released) - set(surface.SECTIONS[title]())
    assert released and not missing


def test_no_released_command_requires_more():
    released = RECORD["command line"]
    required = [line for line in surface.command_line() if line.endswith("required") and line.split()[0] in released]
    assert set(required) <= set(released)


@pytest.mark.parametrize(
    "present, cause",
    [
        ("a, b=1, d=0, *rest, c=2, e=3", None),
        ("x, b=1, *rest, c=2", "a is gone"),
        ("a, /, b=1, *rest, c=2", "a is gone"),
        ("a, d=0, b=1, *rest, c=2", "b has moved"),
        ("a, *rest, b=1, c=2", "b has moved"),
        ("a, b, *rest, c=2", "the default of b has changed"),
        ("a, b=1, *rest, c=3", "the default of c has changed"),
        ("a, b=1, *, c=2", "*rest is gone"),
        ("a, b=1, *rest, c=2, d", "d is new, and required"),
    ],
)
def test_a_planted_change_is_noticed(present, cause):
    found = differences(parse("a, b=1, *rest, c=2"), eval(f"lambda {present}: None"), {})
    assert next(found, None) == cause


@pytest.mark.parametrize("path", ["tritops:absent", "tritops.absent:x", "tritops.fused:RotaryEmbedding.bas"])
def test_a_missing_name_is_noticed(path):
    assert breaks(path)

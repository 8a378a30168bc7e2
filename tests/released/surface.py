"""What tritops offers besides Python names, as lines of text. It runs on the release and on the present code alike."""

import enum
import re
from pathlib import Path

import typer

import tritops
import tritops.ops
from tritops import backends
from tritops.cli import app
from tritops.harness.peers import PEERS
from tritops.runtime.registry import OPS
from tritops.runtime.tuning import TUNABLES

try:
    from tritops.harness.benchmarks.catalog import SUITES
except ModuleNotFoundError:  # This is the release.
    from tritops.harness.suites import SUITES


def command_line():
    """A line for each command, each spelling of an option, each argument by its position, and each choice."""
    for name, command in typer.main.get_command(app).commands.items():
        yield name
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            kind = "flag" if getattr(parameter, "is_flag", False) else "value"
            kind += ", repeated" * (parameter.multiple or parameter.nargs == -1)
            default = parameter.default
            choices = [choice.value for choice in type(default)] if isinstance(default, enum.Enum) else []
            default = "required" if parameter.required else f"default {default.value if choices else default}"
            spellings = [f"argument {arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
            for spelling in (*spellings, *parameter.secondary_opts):
                yield f"{name} {spelling}: {kind}, {default}"
                yield from (f"{name} {spelling} {choice}" for choice in choices)
    yield from (f"bench --suite {name}" for name in SUITES)
    yield from (f"bench --peer {name}" for name in PEERS)


def environment_variables():
    """Those that the source names. What each does is tested with its feature."""
    source = "".join(path.read_text() for path in Path(tritops.__file__).parent.rglob("*.py"))
    return sorted(set(re.findall(r'"(TRITOPS_\w+|GEMS_\w+|CXX|RANK)"', source)))


def schemas():
    return sorted(str(op.schema) for op in OPS.values() if op.qualified_name.startswith("tritops::"))


def tile_settings():
    """Tuning files and `plan.prefer` name these."""
    for name, tunable in sorted(TUNABLES.items()):
        yield from (
            f"{name}: {option}={value}" for option, values in tunable.options.items() for value in sorted(values)
        )


SECTIONS = {
    "command line": command_line,
    "environment variables": environment_variables,
    "entry-point group": lambda: [backends.ENTRY_POINTS],
    "backends": lambda: sorted(backends.available()),
    "ops": tritops.list_ops,
    "schemas of torch.ops.tritops": schemas,
    "tile settings": tile_settings,
}

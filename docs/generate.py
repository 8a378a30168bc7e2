"""Rewrites ops.md from the registry, and speed.svg from the tables in benchmarks.md."""

import collections
import inspect
from pathlib import Path

from tritops.dispatch.selection import aten_ops
from tritops.runtime.registry import Op

DOCS = Path(__file__).parent


def _family(op: Op) -> str:
    source = op.planner
    if arguments := getattr(source, "args", None):  # A partial, whose first argument may be a formula.
        source = getattr(getattr(arguments[0], "function", None), "fn", source.func)
    return Path(inspect.getfile(source)).stem.replace("_", " ")


def op_table() -> str:
    families = collections.defaultdict(set)
    for op in aten_ops():
        families[_family(op)].add(op.name)
    rows = [
        f"| {family} | {', '.join(f'`{name}`' for name in sorted(names))} |"
        for family, names in sorted(families.items())
    ]
    introduction = "The ATen names that have a kernel, each with its `out=` forms."
    return "\n".join(["# Ops", "", introduction, "", "| Family | Names |", "|---|---|", *rows, ""])


def _speed_ups(section: str, prefix: str = "") -> dict[str, float]:
    text = (DOCS / "benchmarks.md").read_text("utf-8").partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    rows = [line.split("|") for line in text.splitlines() if line.startswith("| ") and not line.startswith("| |")]
    return {row[1].strip().removeprefix(prefix): float(row[4]) for row in rows if row[1].strip().startswith(prefix)}


def draw_chart() -> None:
    from matplotlib import pyplot

    panels = {
        "A step under enable()": _speed_ups("Models"),
        "With patch(model) too": {
            name: gain for name, gain in _speed_ups("Patched models").items() if "defer" not in name
        },
        "A tritops.optim step": _speed_ups("Optimizer steps", "tritops.optim, "),
    }
    pyplot.rcParams.update({"svg.hashsalt": "tritops", "svg.fonttype": "none"})
    figure, axes = pyplot.subplots(1, 3, figsize=(11, 2.4), layout="constrained")
    for panel, (title, speed_ups) in zip(axes, panels.items()):
        panel.bar_label(panel.barh(list(speed_ups), list(speed_ups.values()), color="#2a6fb0"), fmt=" %.2f")
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=title, xmargin=0.2)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("times as fast as PyTorch, on an H100", fontsize="medium")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    (DOCS / "ops.md").write_text(op_table(), "utf-8")
    draw_chart()

"""Rewrites ops.md from the registry, and speed.svg from the tables in benchmarks.md."""

import collections
from pathlib import Path

from tritops.dispatch.selection import aten_ops
from tritops.harness import operator_set
from tritops.ops.hand_back_rules import OFF_UNLESS_NAMED

DOCS = Path(__file__).parent


PAGE = """# Ops

The counts are for torch 2.13. {summary}

`tritops ops --missing` lists the others for your torch. Out of scope are LAPACK's factorizations, FFTs, sparse
layouts, quantized tensor types, entry points of vendors' libraries, and ops that compute nothing. An op counts as
served if one of its overloads is, for real dtypes. Core ATen also has a few ops that are out of scope.
`tritops ops` lists more names than that, since it also has ops that PyTorch builds from others.

| Missing | What it is |
|---|---|
| `_standard_gamma_grad`, `_dirichlet_grad` | The gradients of `rsample` for gamma, beta and Dirichlet distributions. |
| `_native_multi_head_attention`, `_transformer_encoder_layer_fwd` | Fast paths of `torch.nn` in inference. |
| `_mixed_dtypes_linear`, `_triton_*` | Private ops for CUTLASS, and for attention that is supplied from Python. |
| `_nested_*`, `_philox_*` | Private ops for nested tensors, and for explicit random keys. |
| `adaptive_avg_pool*`, `norm` | Only `out=` forms and old overloads. The usual calls reach ops that we serve. |

## Names

Each name stands for its `out=` forms too. `tritops ops` shows which ops and calls are
[off by default](usage.md#what-is-off-by-default) on your device.

{names}

## Off unless they are named

`_foreach_clone` and the Lanczos filter are newer than the torch that has run on a GPU, so they have only been
interpreted and compiled. The others are slower than PyTorch on some calls that cannot be told apart beforehand.
`everything=True` switches all of these on, and so does `tritops tune` for those that win on your device.

{off}
"""


def _table(names: set[str]) -> str:
    families = collections.defaultdict(set)
    for op in aten_ops():
        if op.name in names:
            families[op.family.rpartition(".")[2].replace("_", " ")].add(f"`{op.name}`")
    rows = [f"| {family} | {', '.join(sorted(members))} |" for family, members in sorted(families.items())]
    return "\n".join(["| Family | Names |", "|---|---|", *rows])


def op_table() -> str:
    names, summary = {op.name for op in aten_ops()}, operator_set.summary(operator_set.operators())
    return PAGE.format(summary=summary, names=_table(names - OFF_UNLESS_NAMED), off=_table(names & OFF_UNLESS_NAMED))


def _speed_ups(section: str, prefix: str = "") -> dict[str, float]:
    text = (DOCS / "benchmarks.md").read_text("utf-8").partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    first_table = text.partition("--:|\n")[2].partition("\n\n")[0]
    rows = [line.split("|") for line in first_table.splitlines()]
    return {row[1].strip().removeprefix(prefix): float(row[4]) for row in rows if row[1].strip().startswith(prefix)}


def draw_chart() -> None:
    from matplotlib import pyplot

    panels = {
        "A step under enable()": _speed_ups("Models"),
        "With patch(model) too": _speed_ups("Patched models"),
        "A tritops.optim step": _speed_ups("Optimizer steps", "tritops.optim, "),
    }
    pyplot.rcParams.update({"svg.hashsalt": "tritops", "svg.fonttype": "none"})
    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for panel, (title, speed_ups) in zip(axes, panels.items()):
        panel.bar_label(panel.barh(list(speed_ups), list(speed_ups.values()), color="#2a6fb0"), fmt=" %.2f")
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=title, xmargin=0.2)
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("times as fast as PyTorch, on an H200", fontsize="medium")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    (DOCS / "ops.md").write_text(op_table(), "utf-8")
    draw_chart()

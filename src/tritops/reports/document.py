"""A few paragraphs and tables, in four formats. In each, a cell's text stays text."""

from __future__ import annotations

import csv
import html
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

Cell = str | int | float | None
UNWRAPPED = 400  # The width of text that does not go to a terminal.
LONGEST_WORD = 48
CHART_BARS = 60


class Chart(NamedTuple):
    """Ratios, drawn on a logarithmic axis on both sides of 1."""

    caption: str
    bars: dict[str, float]


@dataclass
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    chart: Chart | None = None

    def __post_init__(self) -> None:
        """Drop the columns that no row fills."""
        used = [k for k in range(len(self.headers)) if any(row[k] not in (None, "") for row in self.rows)]
        self.headers, self.rows = [self.headers[k] for k in used], [[row[k] for k in used] for row in self.rows]

    @property
    def numeric(self) -> list[bool]:
        return [any(isinstance(cell, int | float) for cell in column) for column in zip(*self.rows)]


@dataclass
class Document:
    title: str
    paragraphs: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    @property
    def filled(self) -> list[Table]:
        return [table for table in self.tables if table.rows]


def plain(cell: Cell) -> str:
    """On one line, without control characters."""
    if isinstance(cell, float):
        return f"{cell:,.{0 if cell >= 1000 else 1 if cell >= 100 else 2 if cell >= 0.1 else 4}f}"
    text = "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)
    return "".join(letter if letter.isprintable() else " " for letter in text)


def show(document: Document, console: Console) -> None:
    console.print(Text(plain(document.title), "bold"))
    for paragraph in document.paragraphs:
        console.print(Text(plain(paragraph)))
    for table in document.filled:
        rendered = rich.table.Table(
            title=Text(plain(table.title), "bold"), title_justify="left", box=rich.box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
        )
        for column, numeric in zip(zip(table.headers, *table.rows), table.numeric):
            # Names and numbers stay whole.
            longest = max(len(word) for cell in column for word in plain(cell).split(" "))
            if numeric:
                rendered.add_column(Text(plain(column[0])), justify="right", width=longest)
            else:
                rendered.add_column(Text(plain(column[0])), overflow="fold", min_width=min(longest, LONGEST_WORD))
        for row in table.rows:
            rendered.add_row(*(Text(plain(cell)) for cell in row))
        console.print("", rendered, crop=False)


def as_text(document: Document) -> str:
    show(document, Console(file=(buffer := io.StringIO()), width=UNWRAPPED, color_system=None))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).rstrip() + "\n"


def _markdown(cell: Cell) -> str:
    """A word joiner keeps GitHub from making mentions, references and links."""
    escaped = re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", plain(cell))
    return re.sub(r"([@#]|:(?=/)|www(?=\.))", "\\1\u2060", escaped)


def as_markdown(document: Document) -> str:
    blocks = [f"# {_markdown(document.title)}", *map(_markdown, document.paragraphs)]
    for table in document.filled:
        rule = "".join("--:|" if numeric else "---|" for numeric in table.numeric)
        head, *body = [f"| {' | '.join(map(_markdown, row))} |" for row in (table.headers, *table.rows)]
        blocks += f"## {_markdown(table.title)}", "\n".join([head, f"|{rule}", *body])
    return "\n\n".join(blocks) + "\n"


def as_csv(document: Document) -> str:
    """All tables in one, under the union of their headers. Text that a spreadsheet would run gets an apostrophe."""

    def inert(cell: Cell) -> Cell:
        return re.sub(r"^(?=\s*[=+\-@])", "'", plain(cell)) if isinstance(cell, str) else cell

    headers = list(dict.fromkeys(["table", *(header for table in document.filled for header in table.headers)]))
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(map(inert, headers))
    for table in document.filled:
        for row in table.rows:
            cells: dict[str, Cell] = {"table": table.title, **dict(zip(table.headers, row))}
            writer.writerow(inert(cells.get(header)) for header in headers)
    return buffer.getvalue()


_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --gain: #2a6fb0; --loss: #c2571a }
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 75rem; padding: 0 1rem }
section { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid var(--rule); padding: .2rem .6rem; text-align: left }
.number { text-align: right }
figure { margin: 1rem 0 }
svg { font-size: 13px; max-width: 52rem; fill: currentColor }
"""


def _html(cell: Cell) -> str:
    return html.escape(plain(cell))


def _svg(chart: Chart) -> str:
    bars, caption = sorted(chart.bars.items(), key=lambda bar: -bar[1]), chart.caption
    if len(bars) > CHART_BARS:
        bars, caption = bars[: CHART_BARS // 2] + bars[-CHART_BARS // 2 :], f"{caption} Only both ends are drawn."
    logs = [math.log(ratio) for _, ratio in bars]
    low, high = min(*logs, 0), max(*logs, math.log(1.5))
    scale, pitch = 420 / (high - low), 22
    axis, shapes = 340 - low * scale, []
    for index, ((label, ratio), log) in enumerate(zip(bars, logs)):
        top, left, width = index * pitch, axis + min(log, 0) * scale, abs(log) * scale
        colour = "gain" if log > 0 else "loss"
        shapes.append(
            f'<text x="330" y="{top + 15}" text-anchor="end">{_html(label[:52])}</text>'
            f'<rect x="{left:.1f}" y="{top + 3}" width="{width:.1f}" height="16" fill="var(--{colour})"/>'
            f'<text x="{left + width + 6:.1f}" y="{top + 15}">{_html(ratio)}</text>'
        )
    height = len(bars) * pitch
    shapes.append(f'<line x1="{axis:.1f}" x2="{axis:.1f}" y2="{height}" stroke="currentColor"/>')
    picture = f'<svg viewBox="0 0 830 {height}" role="img" aria-label="{_html(caption)}">{"".join(shapes)}</svg>'
    return f"<figure>{picture}<figcaption>{_html(caption)}</figcaption></figure>"


def as_html(document: Document) -> str:
    parts = [f"<h1>{_html(document.title)}</h1>", *(f"<p>{_html(text)}</p>" for text in document.paragraphs)]
    for table in document.filled:
        kinds = [' class="number"' if numeric else "" for numeric in table.numeric]
        lines = [
            "<tr>" + "".join(f"<{tag}{kind}>{_html(cell)}</{tag}>" for cell, kind in zip(row, kinds)) + "</tr>"
            for tag, row in [("th", table.headers), *(("td", row) for row in table.rows)]
        ]
        chart = _svg(table.chart) if table.chart and table.chart.bars else ""
        parts += f"<section><h2>{_html(table.title)}</h2>{chart}<table>", *lines, "</table></section>"
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{_html(document.title)}</title><style>{_STYLE}</style>"
    return "\n".join(["<!doctype html>", f'<html lang="en"><head>{head}</head><body>', *parts, "</body></html>\n"])


FORMATS: dict[str, Callable[[Document], str]] = {
    "text": as_text,
    "markdown": as_markdown,
    "csv": as_csv,
    "html": as_html,
}

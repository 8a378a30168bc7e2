"""`info` and `ops`: what the library is on this machine."""

import collections

import typer

from tritops.cli.common import FAILURE, Backend, Json, Ops, reading_arguments, show, show_json
from tritops.reports.document import Document, Table


def info(backend: Backend = None, json: Json = False) -> None:
    """Show the backend, device, versions, executor and caches, and what is wrong if anything."""
    from tritops import backends
    from tritops.harness import environment

    with reading_arguments():
        if backend:
            backends.choose(backend)
    facts, problems = environment.diagnose(backend)
    if json:
        show_json({**facts, "problems": problems})
    else:
        verdict = [f"Problem: {problem}" for problem in problems] or ["A first kernel runs, and nothing is wrong."]
        show(Document("tritops", verdict, [Table("This machine", ("item", "value"), list(facts.items()))]))
    raise typer.Exit(FAILURE if problems else 0)


def ops(patterns: Ops = None, backend: Backend = None, json: Json = False) -> None:
    """List each op, its forms, and whether it is generic, specialised or off on the backend."""
    from tritops import backends
    from tritops.dispatch import selection

    with reading_arguments():
        chosen, record = selection.select(patterns or None, None), backends.choose(backend)
    forms = collections.defaultdict(list)
    for op in chosen:
        forms[op.name].append(op.schema.overload_name or "default")
    device = None if record is None else record.typical if record.absence() else record.describe(0)

    def state(name: str) -> str:
        if record is None or device is None or name in record.left_to_vendor:
            return "off"
        return "specialised" if record.specialists(device, name) else "generic"

    if json:
        show_json([{"op": name, "kernel": state(name), "forms": forms[name]} for name in sorted(forms)])
        return
    rows = [(name, state(name), ", ".join(forms[name])) for name in sorted(forms)]
    remark = (
        "An op that is off runs with everything=True." if record else "There is no accelerator here; try --backend."
    )
    show(
        Document(
            f"Ops on {record.name}" if record else "Ops",
            [remark],
            [Table(f"{len(rows)} ops", ("op", "kernel", "forms"), rows)],
        )
    )

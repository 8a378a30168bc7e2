"""Result files, comparisons and their four formats."""

import csv
import dataclasses
import html.parser
import io
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritops.harness.cases import shapes
from tritops.reports import results
from tritops.reports.comparison import Comparison
from tritops.reports.document import FORMATS
from tritops.reports.results import CRASHED, FAILED, PASSED, TIMED_OUT, UNCHECKED, Results, Row, Verdict
from tritops.reports.summary import summarise
from tritops.runtime.process.storage import FileError

VERSION_1 = Path(__file__).parents[1] / "stored" / "results-1.json"


def run(*rows, device="chip"):
    return Results({"device": device}, list(rows), complete=True)


def test_rows_are_matched_and_only_those_are_averaged():
    before = run(
        Row("a", 9, 8, shape="1"),
        Row("a", 9, 1, shape="2"),
        Row("b", 9, 1),
        Row("c", 9, 1),
        Row("e", 1, 1, unit="loss"),
    )
    after = run(Row("a", 9, 2, shape="2"), Row("a", 9, 1, shape="1"), Row("b", error="no memory"), Row("d", 9, 1))
    comparison = Comparison(before, after)
    assert comparison.mean() == pytest.approx(2)
    assert [(row[0], row[3]) for row in comparison.left_out] == [
        ("b", "failed after: no memory"),
        ("c", "only before"),
        ("d", "only after"),
    ]
    assert "fail" in comparison.objection(1)


@pytest.mark.parametrize(
    "after, device, regressed",
    [
        (Row("a", 10, 11), "chip", True),
        (Row("a", 10, 10.1), "chip", False),
        (Row("a", 10, 11, noise=0.15), "chip", False),
        (Row("a", 11.5, 11), "chip", False),  # The whole machine was slower.
        (Row("a", 8, 11), "chip", True),
        (Row("a", 11.5, 11), "another", True),
        (Row("b", 10, 1), "chip", True),  # Nothing was compared.
    ],
)
def test_a_change_within_the_noise_is_no_regression(after, device, regressed):
    assert bool(Comparison(run(Row("a", 10, 10)), run(after, device=device)).objection(0.999)) == regressed


ROWS = [Row("a", 9, 1), Row("b", 9, 1, shape="7"), Row("gpt", 3, 3, unit="loss"), Row("old", error="no memory")]
VERDICTS = [Verdict("a", PASSED), Verdict("b", UNCHECKED), Verdict("old", FAILED)]
BASE = Results({}, ROWS, VERDICTS, complete=True)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"complete": False}, "the second run is incomplete"),
        *(
            ({"verdicts": [Verdict("a", status), *VERDICTS[1:]]}, f"verdicts that newly fail: a ({status})")
            for status in (FAILED, CRASHED, TIMED_OUT, "unheard of")
        ),
        ({"verdicts": [*VERDICTS, Verdict("new", FAILED)]}, "verdicts that newly fail: new (failed)"),
        ({"verdicts": [*VERDICTS[:2], Verdict("old", CRASHED)]}, "verdicts that newly fail: old (crashed)"),
        ({"verdicts": [Verdict("a", UNCHECKED), *VERDICTS[1:]]}, "ops that passed and are now unchecked: a"),
        ({"verdicts": []}, "verdicts that are missing after: a, b, old"),
        ({"rows": [ROWS[0], *ROWS[2:]]}, "rows that are missing after: b 7"),
        ({"rows": ROWS[:2]}, "rows that are missing after: gpt"),
        ({"rows": [*ROWS[:2], Row("gpt", unit="loss", error="nan")]}, "rows that fail and did not before: gpt"),
        ({"rows": [*ROWS, Row("new", error="no memory")]}, "rows that fail and did not before: new"),
    ],
)
def test_the_gate_names_a_fault_whatever_the_speed(change, cause):
    comparison = Comparison(BASE, dataclasses.replace(BASE, **change))
    assert comparison.objection(0) == cause and comparison.content()["faults"] == [cause]


def test_the_gate_needs_a_whole_baseline_and_a_row_in_common():
    assert Comparison(dataclasses.replace(BASE, complete=False), BASE).objection(0) == "the first run is incomplete"
    assert "no row in common" in Comparison(run(), run()).objection(0)
    assert Comparison(BASE, BASE).objection(math.nan)


def test_the_gate_passes_what_is_new_mended_or_as_it_was():
    mended = Results({}, [*ROWS[:3], Row("new", 1, 1)], [Verdict(op, PASSED) for op in ("a", "b", "old", "new")], True)
    assert Comparison(BASE, BASE).objection(1) is None and Comparison(BASE, mended).objection(1) is None


@pytest.mark.parametrize("name", ["stock", "ours", "noise", "floor"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -0.5])
def test_an_impossible_figure_fails_its_run_and_its_file(tmp_path, name, value):
    row, measured = dataclasses.replace(ROWS[1], **{name: value}), run()
    measured.add(row), measured.save(tmp_path / "measured"), run(row).save(tmp_path / "raw")
    [kept] = results.load(tmp_path / "measured").rows
    assert not measured.ok and kept.key == row.key and kept.error == f"its figure {name!r} is {value}"
    with pytest.raises(FileError, match=f"raw is damaged: .*{kept.error}"):
        results.load(tmp_path / "raw")


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda text: text[:200], "not whole JSON"),
        (lambda text: "[]", "not a tritops-results file"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has version 2"),
        (lambda text: text.replace('"rows"', '"lines"'), "damaged"),
        (lambda text: text.replace('"ours": ', '"ours": -'), "damaged"),
        (lambda text: text.replace('"noise": ', '"noise": "1", "served": '), "damaged"),
        (lambda text: text.replace('"complete": true', '"complete": "false"'), "not true or false"),
        (lambda text: text.replace("cudnn_batch_norm", "native_dropout"), "'native_dropout' is repeated"),
        (lambda text: text.replace('"passed"', "null"), "wrong kind"),
    ],
)
def test_a_bad_file_is_named_in_one_line(tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage(VERSION_1.read_text()))
    with pytest.raises(FileError, match=rf"^\S*bad.json [^\n]*{message}[^\n]*$"):
        results.load(tmp_path / "bad.json")


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, [name for name, _ in attributes]))


def documents(text):
    found = Results(
        {"device": text}, [Row(text, 2, 1, suite=text, peers={text: 1})], [Verdict(text, text, failures=[text])]
    )
    return summarise(found), Comparison(found, found).document()


@given(st.lists(st.sampled_from([*"=+-@|\n\r\x1b\"'*`\\", "<b>", "[red]", "[/]", "](", "x"]), min_size=1).map("".join))
def test_text_stays_text(text):
    for document, tame in zip(documents(text), documents("x")):
        assert Tags(FORMATS["html"](document)).found == Tags(FORMATS["html"](tame)).found
        bars = [
            [line.replace("\\\\", "").replace("\\|", "").count("|") for line in FORMATS["markdown"](d).split("\n")]
            for d in (document, tame)
        ]
        assert bars[0] == bars[1] and "\x1b" not in FORMATS["text"](document)
        cells = [cell for row in csv.reader(io.StringIO(FORMATS["csv"](document))) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_the_page_needs_no_other_file():
    tags = Tags(FORMATS["html"](summarise(results.load(VERSION_1)))).found
    assert ("rect", ["x", "y", "width", "height", "fill"]) in tags
    assert not any(tag == "script" or {"src", "href"} & set(attributes) for tag, attributes in tags)


def test_shapes_as_people_save_them(tmp_path):
    (tmp_path / "shapes").write_bytes("\ufeff# Ours\r\n\r\nMM:\r\n- [4, 5, 6]\r\n'_soft*': [[7]]\r\n".encode())
    assert shapes.read(tmp_path / "shapes") == {"mm": [(4, 5, 6)], "_softmax": [(7,)], "_softmax_backward_data": [(7,)]}


def test_shapes_are_yaml_1_2(tmp_path):
    (tmp_path / "shapes").write_text("softmax: [[010, 09]]")
    assert shapes.read(tmp_path / "shapes") == {"_softmax": [(10, 9)], "_softmax_backward_data": [(10, 9)]}


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "must map"),
        ("add: [3, 4]", "list of shapes"),
        ("add: [[0]]", "list of shapes"),
        ("addd: [[1]]", "did you mean"),
        ("a: [", "not YAML"),
        ("add: [[3]]\nadd: [[5]]", 'line 2: .*duplicate key "add"'),
        ('{"add": [[3]], "add": [[5]]}', "duplicate key"),
        ("add:\n- - 1:30", "list of shapes"),  # YAML 1.1 reads ninety.
        ("add: 2026-13-45", "not YAML"),
    ],
)
def test_a_bad_shapes_file_is_named(tmp_path, text, message):
    (tmp_path / "shapes").write_text(text)
    with pytest.raises(FileError, match=f"shapes.*{message}"):
        shapes.read(tmp_path / "shapes")

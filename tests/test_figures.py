"""The benchmarks' file of figures, and the page that is made from it."""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import figures
from benchmarks.figures import Table

PUBLISHED = {"machine": "an old one", "headings": ["work"], "rows": [["old"]], "note": "About the old figures."}


@pytest.fixture
def file(tmp_path, monkeypatch):
    path = tmp_path / "figures.json"
    path.write_text(json.dumps({"tables": {"speed": PUBLISHED, "other": PUBLISHED}, "unfinished": {}}))
    monkeypatch.setattr(figures, "FILE", path)
    monkeypatch.setattr(figures, "machine", lambda: "this one")
    monkeypatch.setattr(figures, "code_digest", lambda: "this code")
    return path


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("Some text.")
    return path


@pytest.fixture
def start(file, text, monkeypatch):
    """Start a run on the table "speed", as a benchmark does with these flags."""

    def started(*flags, **keywords):
        parser = argparse.ArgumentParser()
        parser.add_argument("calibration")
        parser.add_argument("--model", default="usual")
        parser.add_argument("--only")
        monkeypatch.setattr(sys, "argv", ["benchmark", str(text), *flags])
        return Table("speed", figures.parse_options(parser), **keywords)

    return started


def test_the_page_has_the_files_tables():
    page = figures.PAGE.read_text(encoding="utf-8")
    assert page == figures.filled(page, figures.read()["tables"]), "run: make figures"


def test_every_row_is_as_long_as_its_headings():
    for name, table in figures.read()["tables"].items():
        assert {len(row) for row in table["rows"]} == {len(table["headings"])}, name


def test_filling_replaces_only_what_is_between_markers():
    page = "Method.\n<!-- table: speed -->\nstale\n<!-- end -->\nMore.\n<!-- table: new -->\n<!-- end -->\n"
    assert figures.filled(page, {"speed": PUBLISHED}) == (
        "Method.\n<!-- table: speed -->\n\n| work |\n| --- |\n| old |\n\n*Machine: an old one.*\n\n"
        "About the old figures.\n\n<!-- end -->\nMore.\n<!-- table: new -->\n\nNot measured yet.\n\n<!-- end -->\n"
    )


def test_a_table_without_a_place_on_the_page_is_refused():
    with pytest.raises(ValueError, match="no markers for speed"):
        figures.filled("No tables.", {"speed": PUBLISHED})


def test_a_cut_run_keeps_the_published_table_and_the_next_goes_on(start):
    start().measure("first", lambda: 1)
    assert figures.read()["tables"]["speed"] == PUBLISHED

    table = start("--only", "speed")
    assert table.measure("first", lambda: 10) == 1
    assert table.measure("second", lambda: 20) == 20


def test_a_finished_run_replaces_its_table_alone_and_the_next_starts_afresh(start):
    start("--model", "another").measure("left over", lambda: 0)
    table = start("--only", "speed")
    table.finish(["work"], [[table.measure("first", lambda: "[a,  b]")]])

    new = {"machine": "this one", "headings": ["work"], "rows": [["[a,  b]"]]}
    assert figures.read() == {"tables": {"speed": new, "other": PUBLISHED}, "unfinished": {}}
    assert start().measure("first", lambda: 10) == 10


@pytest.mark.parametrize("change", ["machine", "code_digest", "text", "option"])
def test_leftovers_from_other_conditions_are_not_used(start, text, monkeypatch, change):
    start().measure("first", lambda: 1)
    flags = []
    if change == "text":
        text.write_text("Other text.")
    elif change == "option":
        flags = ["--model", "another"]
    else:
        monkeypatch.setattr(figures, change, lambda: "another")
    assert start(*flags).measure("first", lambda: 10) == 10


@pytest.mark.parametrize(("flags", "publish"), [(["--model", "another"], True), ([], False)])
def test_another_table_than_the_pages_is_printed_and_disturbs_nothing(start, capsys, flags, publish):
    start().measure("first", lambda: 1)
    before = figures.read()

    table = start(*flags, publish=publish)
    table.finish(["work"], [[table.measure("first", lambda: "new")]])
    assert "| new |" in capsys.readouterr().out
    assert figures.read() == before


def test_runs_at_once_lose_nothing(file):
    def run(name):
        table = Table(name)
        for step in range(10):
            table.measure(str(step), int, step)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, "abc"))
    for name in "abc":
        assert [Table(name).measure(str(step), lambda: None) for step in range(10)] == list(range(10))

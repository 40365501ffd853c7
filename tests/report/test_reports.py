"""Saving, loading and converting reports."""

import copy
import csv
import html
import json

import numpy as np
import pandas
import pydot
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fewbits import Report, analyze, diff
from fewbits._cli import run
from tests.support import ROOT, gaussian

HOSTILE = ["=SUM(A1)", " +1", "-x", "@x", "\tx", '</script><img src=x onerror="x">', 'a"];b->c[x="\\', "\x1b[31m&lt;\n"]


@pytest.fixture(scope="module")
def reports():
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)), [torch.randn(2, 32)]
    tensors = {name: gaussian(2, 32) for name in HOSTILE} | {"nan": np.full((2, 2), np.nan), "zero": np.zeros((2, 2))}
    return {
        "advice": Report.load(ROOT / "tests" / "stored" / "advice-1.json"),
        "analyze": analyze(tensors, ["mxfp4", "nvfp4"]),
        "diff": diff(tensors, {name: array.round() for name, array in tensors.items()} | {"extra": np.ones(1)}),
        "live analyze": analyze(model, ["mxfp4", "int8"], inputs=inputs),
        "live diff": diff(model, nn.Sequential(model[0], nn.Tanh(), model[2]), inputs=inputs),
    }


@pytest.mark.parametrize("kind", ["analyze", "diff", "live analyze", "live diff"])
def test_show_renders_saved_json_as_the_original_was(reports, kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    report = reports[kind]
    report.save(tmp_path / "saved.json")
    assert Report.load(tmp_path / "saved.json") == report
    for suffix in ("json", "csv", "dot", "html"):
        report.save(tmp_path / f"direct.{suffix}")
        assert run(["show", str(tmp_path / "saved.json"), "-o", str(tmp_path / f"again.{suffix}")]) == 0
        assert (tmp_path / f"again.{suffix}").read_bytes() == (tmp_path / f"direct.{suffix}").read_bytes()
        *lines, _ = capsys.readouterr().out.splitlines()
        assert [line.rstrip() for line in lines] == str(report).splitlines()
        assert len(lines) <= 22 and max(map(len, lines)) <= 80 and "\x1b" not in "".join(lines)


def test_stored_advice_opens_whole_and_fills_the_first_screen(reports, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    stored = ROOT / "tests" / "stored" / "advice-1.json"
    assert run(["show", str(stored), "-o", str(tmp_path / "again.json")]) == 0
    advice = json.loads(stored.read_text())["advice"]
    assert json.loads((tmp_path / "again.json").read_text())["advice"] == advice
    lines = capsys.readouterr().out.splitlines()
    for number, ladder in enumerate(advice["ladders"]):
        commands = {rung["name"]: rung["command"] for rung in ladder["rungs"]}
        assert lines[2 + 2 * number].startswith(f"For {ladder['runtime']}, ship {ladder['recommended']}: ")
        assert lines[3 + 2 * number] == commands[ladder["recommended"]]
        assert commands[ladder["recommended"]] in html.unescape(reports["advice"]._repr_html_())
        for name, command in commands.items():
            assert any(line.endswith(command[command.index(f"-f {name} ") :]) for line in lines[6:20])
    assert advice["ladders"][0]["worst"][0]["name"] in "".join(lines)


def test_a_long_command_is_neither_wrapped_nor_cut_and_cannot_steer_the_terminal(reports):
    report = copy.deepcopy(reports["advice"])
    for rung in report.advice["ladders"][0]["rungs"]:
        rung["command"] = f"fewbits quantize {'long name ' * 20}[bold]\x1b[2J -f {rung['name']} -o \x1b[2J"
    report.advice["ladders"][1].update(recommended=None, reason="\x1b[2J")
    lines = str(report).splitlines()
    assert lines[3].startswith(f"fewbits quantize {'long name ' * 20}[bold]\\x1b[2J -f ")
    assert "\x1b" not in "".join(lines)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"recommended": "Q9"}, "ladder 1 recommends 'Q9', which is none of its rungs"),
        ({"recommended": None}, "ladder 1 recommends nothing, and gives no reason"),
        ({"rungs": [{"name": "Q8_0"}]}, "ladder 1 has a rung that has no valid bytes"),
        ({"worst": [1]}, "ladder 1 has a worst tensor that is not an object"),
    ],
)
def test_damaged_advice_is_named(reports, tmp_path, change, message):
    report = copy.deepcopy(reports["advice"])
    report.advice["ladders"][0].update(change)
    report.save(tmp_path / "r.json")
    with pytest.raises(ValueError, match=message):
        Report.load(tmp_path / "r.json")


def test_records_make_a_data_frame(reports):
    report = reports["live analyze"]
    frame = pandas.DataFrame(report.records())
    assert frame["sqnr"].tolist() == [row["sqnr"] for row in report.rows]
    assert len({tuple(record) for record in report.records()}) == 1
    assert not frame.duplicated(["name", "kind", "scheme", "call", "output"]).any()


def test_csv_holds_no_formula_and_keeps_numbers(tmp_path):
    report = diff(dict.fromkeys(HOSTILE, np.ones(2)), dict.fromkeys(HOSTILE, np.full(2, -9.0)))
    report.save(tmp_path / "r.csv")
    with open(tmp_path / "r.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    spelled_out = {r"\tx", r"\x1b[31m&lt;\n"}
    assert {row["name"] for row in rows} == {f"'{name}" for name in HOSTILE[:4]} | set(HOSTILE[5:7]) | spelled_out
    assert {float(row["sqnr"]) for row in rows} == {-20}


def test_dot_is_the_data_flow_coloured_by_error(reports, tmp_path):
    reports["live diff"].save(tmp_path / "r.dot")
    (graph,) = pydot.graph_from_dot_file(tmp_path / "r.dot")
    nodes = {node.get_label().strip('"').split("\\n")[0]: node for node in graph.get_nodes() if node.get_label()}
    edges = [(edge.get_source(), edge.get_destination()) for edge in graph.get_edges()]
    assert list(nodes) == ["0", "1", "2", "(model)"] and edges == [("n0", "n1"), ("n1", "n2"), ("n2", "n3")]
    worst = min(reports["live diff"].rows[1:], key=lambda row: row["sqnr"])["name"]
    assert [nodes[name].get_fillcolor() for name in ("0", worst)] == ['"#ffffff"', '"#800026"']


def test_names_cannot_add_to_a_graph_or_a_notebook(reports, tmp_path):
    reports["diff"].save(tmp_path / "r.dot")
    (graph,) = pydot.graph_from_dot_file(tmp_path / "r.dot")
    assert (sum(bool(node.get_label()) for node in graph.get_nodes()), graph.get_edges()) == (len(HOSTILE) + 2, [])
    summary = reports["diff"]._repr_html_()
    assert "&lt;/script&gt;&lt;img" in summary and "<img" not in summary and "<script" not in summary


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 2, "rows": 1}', "is a version 2 report"),
        ('{"version": 2, "tensors": []}', "is a plan, not a report"),
        ('{"weight_map": {}}', "is not a fewbits report"),
        ('{"version": 1, "rows": [', "is not valid JSON"),
        ('{"version": 1, "rows": []}', "has no rows"),
        ('{"version": 1, "rows": [{"name": "w"}]}', "entry 1 of rows (w) has no valid"),
    ],
)
def test_show_names_what_is_wrong(tmp_path, capsys, content, message):
    (tmp_path / "r.json").write_text(content)
    assert run(["show", str(tmp_path / "r.json")]) == 2
    error = capsys.readouterr().err
    assert "r.json" in error and message in error


def places_in(value):
    keys = value if isinstance(value, dict) else range(min(len(value), 2)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


@pytest.mark.quick_cases("advice")
@pytest.mark.parametrize("kind", ["advice", "analyze", "diff", "live analyze", "live diff"])
@given(data=st.data())
def test_an_edited_report_renders_or_is_refused_by_name(reports, kind, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "edited.json"
    reports[kind].save(path)
    document = json.loads(path.read_text())
    container, key = data.draw(st.sampled_from(list(places_in(document))))
    container[key] = data.draw(st.sampled_from([None, "x", -1, 0, 1e308, float("nan"), True, [], {}, "delete"]))
    if container[key] == "delete":
        del container[key]
    path.write_text(json.dumps(document))
    try:
        report = Report.load(path)
    except ValueError as error:
        assert "edited.json" in str(error)
        return
    for suffix in (".csv", ".dot", ".json"):
        report.save(path.with_suffix(suffix))
    assert str(report) and report._repr_html_()

"""Dump folders: through `diff`, visq's computers, and visq's JSON."""

import json
import math
import shutil

import numpy as np
import pytest

from fewbits import diff
from fewbits._cli import run
from fewbits.compat.visq import MPEIRComputer, MSEComputer, SRMSEComputer, TAEComputer
from tests.reference.statistics import statistics
from tests.support import gaussian, write_dump

COMPUTERS = {"mpeir": MPEIRComputer, "mse": MSEComputer, "tae": TAEComputer, "srmse": SRMSEComputer}
SHAPES = {"net/conv;é": (1, 200, 200), "relu": (3, 5)}
SCALES = {"net/conv;é": 0.1, "relu": 2}
FP32 = [{name: gaussian(*shape, seed=seed) for name, shape in SHAPES.items()} for seed in range(3)]
FQ = [{name: array.round(1) for name, array in sample.items()} for sample in FP32]


def visq_result(metric):
    """visq's formulas, in NumPy."""
    key = "mse" if metric == "srmse" else metric
    each = {name: [statistics(a[name], b[name])[key] for a, b in zip(FP32, FQ, strict=True)] for name in SHAPES}
    means = {name: np.mean(values) for name, values in each.items()}
    if metric == "srmse":
        results = {name: math.sqrt(mean) / SCALES[name] for name, mean in means.items()}
        return results, 0, max(results.values())
    return (means, 0, 1) if metric == "mpeir" else (means, np.min([*each.values()]), np.max([*each.values()]))


@pytest.fixture(params=["json", "txt"])
def dumps(request, tmp_path):
    folder = tmp_path / "déjà [vu] *"
    return (
        write_dump(folder / "fp32", FP32, layout=request.param),
        write_dump(folder / "fq", FQ, layout=request.param, scales=SCALES),
    )


def assert_result(actual, expected):
    assert actual[0] == pytest.approx(expected[0], rel=1e-9)
    assert actual[1:] == pytest.approx(expected[1:], rel=1e-9)


@pytest.mark.parametrize("metric", COMPUTERS)
def test_computers_diff_and_json_agree_with_visqs_formulas(dumps, metric, tmp_path):
    expected = visq_result(metric)
    assert_result(COMPUTERS[metric](*map(str, dumps)).run(), expected)
    assert {row["name"]: row[metric] for row in diff(*dumps).rows} == pytest.approx(expected[0], rel=1e-9)

    assert run(["diff", *map(str, dumps), f"--{metric}_output", str(tmp_path / "visq.json")]) == 0
    written = json.loads((tmp_path / "visq.json").read_text())
    assert written["error"] == [pytest.approx(expected[0], rel=1e-9)]
    assert (written["meta"]["model"], written["meta"]["metric"]) == ("fp32", metric.upper())
    colours = written["meta"]["colorscheme"]
    assert (len(colours), colours[0]["c"], colours[-1]["c"]) == (9, "#ffffcc", "#800026")
    assert [slot["e"] for slot in colours[:-1]] == [slot["b"] for slot in colours[1:]]
    assert all(colours[0]["b"] <= value <= colours[-1]["e"] for value in written["error"][0].values())


@pytest.mark.parametrize(
    ("metric", "result"),
    [("mpeir", (5e5, 0, 1)), ("mse", (0.5, 0, 1)), ("tae", (8, 0, 16)), ("srmse", (8**-0.5, 0, 8**-0.5))],
)
def test_visqs_own_expectations_in_batches_that_vanish(tmp_path, metric, result):
    computer = COMPUTERS[metric](None, None)
    for value in (1, 0):
        fp32 = write_dump(tmp_path / "run" / "fp32", [{"test": np.full(16, value, float), "test2": np.zeros(16)}])
        computer.advance_on(fp32, write_dump(tmp_path / "run" / "fq", [{"test": np.zeros(16)}], scales={"test": 2.0}))
        shutil.rmtree(tmp_path / "run")
    assert_result(computer.get_final_result(), ({"test": result[0]}, *result[1:]))


def test_no_data_and_no_error(dumps, tmp_path):
    assert MSEComputer(None, None).get_final_result() == ({}, math.inf, -math.inf)
    assert run(["diff", str(dumps[0]), str(dumps[0]), "--mse-output", str(tmp_path / "mse.json")]) == 0
    assert json.loads((tmp_path / "mse.json").read_text())["meta"]["colorscheme"][-1]["e"] == 1


def test_a_report_pools_elements_where_visq_weighs_samples(tmp_path):
    reference, actual = [{"t": np.ones(2)}, {"t": np.ones(6)}], [{"t": np.ones(2)}, {"t": np.full(6, 3.0)}]
    for index, order in enumerate((slice(None), slice(None, None, -1))):
        folders = (
            write_dump(tmp_path / f"a{index}", reference[order]),
            write_dump(tmp_path / f"b{index}", actual[order]),
        )
        (row,) = diff(*folders).rows
        assert (row["mse"], row["sample_mse"], row["tae"], row["samples"], row["count"]) == (3, 2, 6, 2, 8)
        assert MSEComputer(*folders).run()[0] == {"t": 2}


def test_what_one_side_lacks_is_listed(tmp_path):
    one = np.ones(2)
    fp32 = write_dump(tmp_path / "fp32", [{"reshape": one, "t": one}, {"reshape": one, "t": one}])
    fq = write_dump(tmp_path / "fq", [{"t": one * 3, "quantize": one}, {"quantize": one}])
    report = diff(fp32, fq)
    assert [(row["name"], row["mse"], row["samples"]) for row in report.rows] == [("t", 4, 1)]
    assert {entry["name"]: entry["reason"] for entry in report.skipped} == {
        "reshape": "only in the reference",
        "quantize": "only in the actual",
        "t": "in some samples, only in the reference",
    }
    assert MSEComputer(fp32, fq).run()[0] == {"t": 2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_untidy_indexes_and_folders_give_the_same_result(dumps, encoding):
    expected = diff(*dumps).rows
    next(dumps[1].glob("tensors.*")).unlink()
    for path in (*dumps[0].glob("tensors.*"), dumps[1] / "scales.txt"):
        lines = path.read_text(encoding="utf-8").splitlines()
        path.write_text("\n" + "".join(f"  {line} \t\n\n" for line in lines), encoding=encoding, newline="\r\n")
    (dumps[0] / ".ipynb_checkpoints").mkdir()
    (dumps[0] / "0" / "._0.npy").write_bytes(b"resource fork")
    assert diff(*dumps).rows == expected


def test_long_and_confusable_names(tmp_path):
    sample = {"x" * 300: np.ones(2), "a/b": np.ones(2), "a_b": np.zeros(2)}
    folder = write_dump(tmp_path / "new", [sample])
    assert [row["name"] for row in diff(folder, folder).rows] == list(sample)
    folder = write_dump(tmp_path / "old", [{"a/b": np.ones(2), "a_b": np.zeros(2)}], layout="txt")
    with pytest.raises(ValueError, match=r"tensors\.txt puts both a/b and a_b"):
        diff(folder, folder)


def test_unequal_sample_counts(dumps):
    shutil.rmtree(dumps[1] / "2")
    with pytest.raises(ValueError, match=r"fp32 has 3 samples and .*fq has 2; on one side only: 2"):
        diff(*dumps)
    with pytest.raises(RuntimeError):
        MSEComputer(*dumps).run()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: np.save(path, np.ones(15)), r"relu has shape \(3, 5\) in .*fp32/2/.*\(15,\) in .*fq/2/"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), r"fq/2/\w+\.npy is cut short"),
        (lambda path: np.save(path, np.full((3, 5), "a")), r"relu in .*cannot be compared"),
        (lambda path: np.save(path.with_stem("9"), 1), r"9\.npy is not in the index"),
    ],
)
def test_a_bad_file_is_named_and_adds_nothing(dumps, damage, message):
    computer = TAEComputer(*dumps)
    before = computer.run()
    damage(min((dumps[1] / "2").iterdir(), key=lambda path: path.stat().st_size))
    for call in (computer.run, lambda: diff(*dumps)):
        with pytest.raises(ValueError, match=message):
            call()
    assert computer.get_final_result() == before


@pytest.mark.parametrize("scales", [{}, {"relu": 0}, {"relu": None}])
def test_a_missing_scale_is_named(dumps, scales, capsys, tmp_path):
    (dumps[1] / "scales.txt").write_text(json.dumps({"net/conv;é": 1} | scales))
    message = "scales.txt has no positive scale for relu"
    report = diff(*dumps)
    assert message in report.notes[0] and ["srmse" in row for row in report.rows] == [True, False]
    with pytest.raises(KeyError, match=message):
        SRMSEComputer(*dumps).run()
    assert run(["diff", *map(str, dumps), "--srmse-output", str(tmp_path / "srmse.json")]) == 2
    assert message in capsys.readouterr().err

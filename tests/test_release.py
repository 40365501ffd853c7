"""What was released keeps working: the public names, the stored files, and the wheel.

`python -m tests.test_release` adds new names to the record. Nothing in it may change or go.
"""

import inspect
import json
import pickle
import zipfile
from importlib import import_module

import numpy as np
import pytest

import fewbits
from fewbits._cli.arguments import parser
from tests.support import ROOT, TINY_LLAMA, run_python

STORED = ROOT / "tests" / "stored"
MODULES = ["fewbits", *(f"fewbits.{name}" for name in ("random", "nn", "compat.fbgemm", "compat.visq", "compat.mxnet"))]


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if not each.name.startswith("_") and each.name != "self":
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}, {each.name}{default})"


def public_interface():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if not (inspect.isclass(value) and issubclass(value, int | Exception)):
                yield from parameters(name, value)
            owners = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith("fewbits")]
            for member in (member for kind in owners for member in vars(kind) if not member.startswith("_")):
                yield f"{name}.{member}"
                if inspect.isroutine(method := getattr(value, member)) and method.__module__:
                    yield from parameters(f"{name}.{member}", method)
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        yield from (
            f"fewbits {name} {flag}"
            for action in command._actions
            for flag in action.option_strings or [action.metavar]
        )


def test_the_public_interface_is_the_recorded_one():
    offered, recorded = set(public_interface()), set((STORED / "interface.txt").read_text().splitlines())
    # A call that gave a required argument still works once that has a default.
    assert offered <= recorded <= offered | {entry.replace("=None)", ")") for entry in offered}


@pytest.mark.parametrize("name", ["advice", "analyze", "diff", "graphs", "live"])
def test_version_1_reports_open_whole(tmp_path, name):
    stored, report = json.loads((STORED / f"{name}-1.json").read_text()), fewbits.Report.load(STORED / f"{name}-1.json")
    for suffix in ("json", "html", "csv", "dot"):
        report.save(tmp_path / f"again.{suffix}")
    again = json.loads((tmp_path / "again.json").read_text())
    assert all(again[key] == value for key, value in stored.items() if key not in ("version", "fewbits"))
    shown = str(report)
    assert ("move the output most" if name == "graphs" else "suffer most") in shown
    assert ("For llama.cpp, ship" in shown) == (name == "advice")


def test_a_version_1_comparison_opens_whole(tmp_path):
    stored = json.loads((STORED / "comparison-1.json").read_text())
    comparison = fewbits.Comparison.load(STORED / "comparison-1.json")
    for suffix in ("json", "html", "csv"):
        comparison.save(tmp_path / f"again.{suffix}")
    again = json.loads((tmp_path / "again.json").read_text())
    for key in ("files", "reports"):
        assert all(old.items() <= new.items() for old, new in zip(stored[key], again[key], strict=True))
    assert "mean KL" in str(comparison)


def test_a_version_1_plan_opens_whole(tmp_path):
    plan, stored = fewbits.Plan.load(STORED / "plan-1.json"), json.loads((STORED / "plan-1.json").read_text())
    assert plan.schemes == {entry["name"]: entry["scheme"] for entry in stored["tensors"]}
    assert fewbits.export(TINY_LLAMA, plan, tmp_path / "out", target=plan.target).bits == pytest.approx(
        stored["predicted"]["bits"]
    )


def test_a_version_2_plan_opens_whole(tmp_path):
    plan, stored = fewbits.Plan.load(STORED / "plan-2.json"), json.loads((STORED / "plan-2.json").read_text())
    assert plan.activations == {
        each["name"]: each["activations"] for each in stored["tensors"] if "activations" in each
    }
    assert fewbits.export(TINY_LLAMA, plan, tmp_path / "out").activations == {"int8": 20}


def test_a_plan_for_a_context_opens_whole(tmp_path):
    path = STORED / "plan-2-context.json"
    written = fewbits.export(TINY_LLAMA, fewbits.Plan.load(path), tmp_path / "out.gguf")
    assert vars(written.memory) == json.loads(path.read_text())["memory"]


def test_pickles_from_release_0_1_decode_to_the_values_that_were_quantized():
    """Release 0.1.0 pickled these two NumPy arrays, whose values each format holds exactly."""
    stored = pickle.loads((STORED / "quantized-1.pickle").read_bytes())
    elements = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    expected = {
        "nvfp4": elements * np.float32([[448], [20]]) / 1024,
        "uint4": ((np.arange(16)[:, None] - [3, 10]) * [0.25, 2]).astype(np.float16),
    }
    assert stored["nvfp4"].tensor_scale == 1 / 1024
    assert stored["uint4"].zero_points.tolist() == [[3], [10]] and stored["uint4"].axis == 0
    for name, values in expected.items():
        np.testing.assert_array_equal(fewbits.dequantize(stored[name]), values, strict=True)


def test_the_wheel_runs_the_main_job_without_torch_or_anywhere_to_write(tmp_path):
    built = run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        sources = {
            p.relative_to(ROOT / "src").as_posix() for p in ROOT.glob("src/**/*.*") if "__pycache__" not in p.parts
        }
        assert sources <= set(wheel.namelist())
    # No folder can be made under a file, even by root.
    for blocked in (tmp_path / "home", tmp_path / "site" / "fewbits" / "__pycache__"):
        blocked.touch()
    program = "import sys; sys.modules['torch'] = None; import fewbits._cli as cli; print(cli.__file__); cli.main()"
    environment = {
        "PYTHONPATH": tmp_path / "site",
        "HOME": tmp_path / "home",
        "XDG_CACHE_HOME": "",
        "FEWBITS_CACHE_DIR": "",
    }
    done = run_python(
        "-c", program, "analyze", TINY_LLAMA, "-f", "mxfp4", "-o", "report.html", cwd=tmp_path, **environment
    )
    assert (
        (done.returncode, done.stderr) == (0, "") and done.stdout.startswith(str(tmp_path)) and "18.76" in done.stdout
    )


if __name__ == "__main__":
    record = STORED / "interface.txt"
    record.write_text("\n".join(sorted({*public_interface(), *record.read_text().splitlines()})) + "\n")

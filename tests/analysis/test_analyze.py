import json
import weakref
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fewbits
from fewbits import analyze
from tests.reference import quantizing
from tests.reference.statistics import statistics
from tests.support import TINY_LLAMA, gaussian


def names(report):
    return [row["name"] for row in report.rows]


def saved(report, path):
    report.save(path)
    return json.loads(path.read_text(), parse_constant=pytest.fail)


def test_the_tiny_llama_against_the_reference(tmp_path):
    document = saved(analyze(TINY_LLAMA, ["mxfp4", "nvfp4"]), tmp_path / "report.json")
    weights = {name: w.float().numpy() for name, w in load_file(TINY_LLAMA / "model.safetensors").items()}
    matrices = {name: weight for name, weight in weights.items() if weight.ndim == 2}
    assert document["version"] == 1
    assert {entry["name"] for entry in document["skipped"]} == weights.keys() - matrices.keys()
    assert sorted((row["name"], row["scheme"]) for row in document["rows"]) == [
        (name, scheme) for name in sorted(matrices) for scheme in ("mxfp4", "nvfp4")
    ]
    decoded = {"mxfp4": [], "nvfp4": []}
    for row in document["rows"]:
        weight = weights[row["name"]]
        decoded[row["scheme"]].append((weight.ravel(), quantizing.quantize(weight, row["scheme"]).decoded.ravel()))
        expected = statistics(*decoded[row["scheme"]][-1])
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-9)
        assert (row["kind"], row["shape"], row["exact"], row["nonfinite"]) == ("tensor", [*weight.shape], False, 0)
        assert row["bits"] == (4.25 if row["scheme"] == "mxfp4" else 4.5 + 32 / weight.size)
    for total in document["totals"]:
        assert total["sqnr"] == pytest.approx(statistics(*np.hstack(decoded[total["scheme"]]))["sqnr"])


def test_what_is_skipped_and_why():
    tensors = {"w": gaussian(2, 32), "bias": gaussian(32), "ids": np.ones((2, 2), int), "none": gaussian(0, 32)}
    report = analyze(tensors | {"head": gaussian(2, 32)}, "mxfp4", exclude="h*")
    assert {entry["name"]: entry["reason"] for entry in report.skipped} == {
        "bias": "under 2 dimensions",
        "ids": "not floating point",
        "none": "empty",
        "head": "excluded",
    }
    assert names(analyze(tensors, "mxfp4", include=["bias", "w*"])) == ["bias", "w"]
    assert analyze(tensors, "mxfp4", include=["w", "typo"]).notes == ["No tensor matches 'typo'."]


def test_layers_are_in_order_and_a_scheme_counts_once():
    report = analyze({f"layers.{n}.w": gaussian(2, 32) for n in (10, 2, 1)}, ["mxfp8", fewbits.Scheme("mxfp8_e4m3")])
    assert names(report) == ["layers.1.w", "layers.2.w", "layers.10.w"]


@pytest.mark.parametrize(
    ("shapes", "axes"),
    [
        ({"conv1.weight": (8, 64, 3, 3), "layer.0.weight": (8, 64, 1, 1), "proj.weight": (8, 3, 16, 16)}, [1, 1, 1]),
        ({"conv.weight": (8, 48, 128), "stem.weight": (8, 64, 5), "up.deconv.weight": (64, 8, 4, 4)}, [1, 1, 0]),
        ({"depthwise.weight": (8, 1, 7, 7)}, [None]),
        ({"experts.w": (4, 64, 8), "pos_embed": (1, 9, 64)}, [2, 2]),
        ({"h.0.attn.c_attn.weight": (32, 96), "h.0.attn.c_proj.weight": (32, 32), "wte.weight": (9, 32)}, [0, 0, 1]),
        ({"h.0.attn.c_attn.weight": (96, 32), "h.0.attn.c_proj.weight": (32, 32)}, [1, 1]),
        ({"h.0.mlp.c_proj.weight": (128, 32)}, [0]),
    ],
)
def test_blocks_run_along_the_input_dimension(shapes, axes):
    tensors = {name: gaussian(*shape) for name, shape in shapes.items()}
    rows = {row["name"]: row for row in analyze(tensors, "mxfp4").rows}
    for (name, tensor), axis in zip(tensors.items(), axes, strict=True):
        lined_up = tensor.reshape(len(tensor), -1) if axis is None else np.moveaxis(tensor, axis, -1)
        expected = statistics(lined_up, quantizing.quantize(lined_up, "mxfp4").decoded)["sqnr"]
        assert (rows[name]["axis"], rows[name]["sqnr"]) == (axis, pytest.approx(expected))


def test_the_axis_can_be_given():
    assert analyze({"w": gaussian(32, 2)}, "mxfp4", axis=-2).rows[0]["bits"] == 4.25
    with pytest.raises(ValueError, match="w: axis 2"):
        analyze({"w": gaussian(32, 2)}, "mxfp4", axis=2)


def test_noise_differs_between_tensors_and_repeats_between_runs():
    def errors(**options):
        tensors = dict.fromkeys("ab", np.tile(np.float32([6, 2.3]), (64, 64)))
        return [row["mse"] for row in analyze(tensors, "mxfp4:rounding=stochastic", **options).rows]

    assert len({*errors(), *errors(seed=1)}) == 4
    assert errors() == errors()
    assert errors(include="b") == errors()[1:]


def test_nan_is_counted_ranked_worst_and_shown(tmp_path):
    broken = gaussian(4, 64)
    broken[0, :2], broken[3, 0] = np.nan, np.inf
    report = analyze({"a.zeros": np.zeros((2, 32)), "b.fine": gaussian(4, 64), "c.broken": broken}, "mxfp4")
    zeros, _, row = saved(report, tmp_path / "report.json")["rows"]
    assert (zeros["exact"], zeros["sqnr"], zeros["mse"]) == (True, None, 0)
    assert (row["exact"], row["sqnr"], row["nonfinite"], row["decoded_nonfinite"]) == (False, None, 3, 64)
    assert 15 < row["finite_sqnr"] < 22
    text = str(report)
    assert text.index("c.broken") < text.index("b.fine") and "a.zeros" not in text
    assert "3 non-finite values (NaN or inf) in 1 tensor" in text


def test_a_state_dict_of_every_float_type():
    weight = torch.from_numpy(gaussian(4, 64)).to(torch.float8_e4m3fn)
    tensors = {str(dtype): weight.to(dtype) for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.float64)}
    expected = fewbits.measure(weight.float(), "mxfp4").sqnr
    assert [row["sqnr"] for row in analyze(tensors, "mxfp4").rows] == pytest.approx([expected] * 3)


def test_a_lazy_mapping_is_read_one_tensor_at_a_time():
    given, most_alive = [], []

    class Lazy(Mapping):
        def __iter__(self):
            return iter("abcd")

        def __len__(self):
            return 4

        def __getitem__(self, name):
            array = gaussian(512, 512)
            given.append(weakref.ref(array))
            most_alive.append(sum(reference() is not None for reference in given))
            return array

    fewbits.set_num_threads(1)
    analyze(Lazy(), "mxfp4")
    assert max(most_alive) == 1


def test_progress_counts_values():
    calls = []
    analyze({"a": gaussian(2, 32), "b": gaussian(1, 32)}, "mxfp4", progress=lambda *call: calls.append(call))
    assert calls == [(0, 96), (64, 96), (96, 96)]


def test_names_stay_whole_in_json_and_harmless_on_screen(tmp_path):
    odd = ["a/b", "a_b", "[bold]x[/red]", "\x1b[2Jé\n", "層" * 300, "\ud800"]
    report = analyze(dict.fromkeys(odd, gaussian(2, 32)), "mxfp4")
    assert {row["name"] for row in saved(report, tmp_path / "report.json")["rows"]} == set(odd)
    assert "[bold]x[/red]" in str(report) and "\\x1b[2Jé\\n" in str(report)
    assert len(str(report).splitlines()) == 7 + len(odd)


def test_a_failed_save_loses_nothing(tmp_path, monkeypatch):
    def full_disk(self, content):
        self.write_text("half")
        raise OSError(28, "No space left on device")

    path, report = tmp_path / "report.json", analyze({"w": gaussian(2, 32)}, "mxfp4")
    path.write_text("earlier")
    monkeypatch.setattr("pathlib.Path.write_bytes", full_disk)
    with pytest.raises(OSError, match=r"No space.*report\.json"):
        report.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (({}, "mxfp4"), ValueError, "holds no tensors"),
        (({"w": gaussian(32)}, "mxfp4"), ValueError, "1 under 2 dimensions"),
        (({"w": gaussian(2, 32)}, []), ValueError, "schemes is empty"),
        (({"w": [1.0]}, "mxfp4"), TypeError, "w must be a NumPy array"),
        ((gaussian(2, 32), "mxfp4"), TypeError, "not ndarray"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        analyze(*arguments)

"""`diff` on arrays and checkpoints, and its command."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import fewbits
from fewbits import diff
from fewbits._cli import run
from tests.reference.statistics import statistics
from tests.support import TINY_LLAMA, gaussian
from tests.support.language_models import edited_llama

REFERENCE = {"w": gaussian(8, 32), "bias": gaussian(8), "steps": np.array(7), "gone": gaussian(2)}
ACTUAL = {
    "w": REFERENCE["w"].round(1).astype(np.float16),
    "bias": REFERENCE["bias"],
    "steps": np.array(7),
    "new": gaussian(2),
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    save_file(REFERENCE, "a.safetensors")
    np.savez("b.npz", **ACTUAL)
    return ["a.safetensors", "b.npz"]


def test_two_checkpoints(files):
    report = diff(*files)
    rows = {row["name"]: row for row in report.rows}
    expected = statistics(REFERENCE["w"], ACTUAL["w"])
    assert {key: rows["w"][key] for key in expected} == pytest.approx(expected)
    assert {name: row["exact"] for name, row in rows.items()} == {"bias": True, "steps": True, "w": False}
    assert report.skipped == [
        {"name": "gone", "reason": "only in the reference"},
        {"name": "new", "reason": "only in the actual"},
    ]
    assert report.rows == diff(REFERENCE, ACTUAL).rows


def test_two_arrays_pair_up_whatever_their_names(tmp_path):
    x = gaussian(4, 32)
    q = fewbits.quantize(x, "mxfp4")
    np.save(tmp_path / "before.npy", x)
    np.save(tmp_path / "after.npy", fewbits.dequantize(q))
    for pair in [
        (x, q),
        (torch.from_numpy(x), tmp_path / "after.npy"),
        (tmp_path / "before.npy", tmp_path / "after.npy"),
    ]:
        assert [row["sqnr"] for row in diff(*pair).rows] == [pytest.approx(fewbits.measure(x, "mxfp4").sqnr)]


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_stored_quantized_tensor_is_decoded_and_gives_srmse_its_scale():
    codes = torch.quantize_per_tensor(torch.tensor([-14.0, 0, 36]), 0.5, 128, torch.quint8)
    assert codes.int_repr().tolist() == [100, 128, 200]
    (row,) = diff({"w": torch.tensor([-14.0, 0, 37]), "extra": None}, {"w": codes, "extra": None}).rows
    assert (row["max_error"], row["srmse"]) == (1, pytest.approx((1 / 3) ** 0.5 / 0.5))


def test_bare_integer_codes_get_a_warning():
    assert "without any scale: w" in diff({"w": gaussian(3)}, {"w": np.uint8([1, 2, 3])}).notes[0]


def test_names_pair_tensors_and_all_under_a_prefix():
    x = gaussian(4)
    reference, actual = {"a.w": x, "a.b": x, "c": x, "d": x + 1}, {"m.z.w": x, "m.z.b": x, "d": x}
    report = diff(reference, actual, names={"a": "m.z", "c": "d"})
    assert [(row["name"], row["actual_name"], row["exact"]) for row in report.rows] == [
        ("a.b", "m.z.b", True),
        ("a.w", "m.z.w", True),
        ("c", "d", True),
    ]
    assert report.skipped == [{"name": "d", "reason": "only in the reference"}]
    assert len(diff({"w": x}, {"module.w": x}, names={"": "module"}).rows) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: diff(np.ones(2), np.ones((2, 1))), ValueError, r"\(2,\) in reference, but \(2, 1\) in actual"),
        (lambda: diff({"a": np.ones(2)}, {"b": np.ones(2)}), ValueError, "nothing to compare.*reference: a.*actual: b"),
        (lambda: diff(REFERENCE, ACTUAL, include="z*"), ValueError, "nothing to compare.*not included"),
        (lambda: diff(REFERENCE, ACTUAL, names={"w": "typo"}), ValueError, "'typo', but actual has nothing"),
        (lambda: diff(REFERENCE, ACTUAL, names=["w"]), TypeError, "mapping"),
        (lambda: diff(REFERENCE, ACTUAL, inputs=[1]), TypeError, "two torch models"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_command_lists_what_is_on_one_side_and_fits_the_screen(files, capsys):
    assert run(["diff", *files]) == 0
    out = capsys.readouterr().out
    assert "only in the reference (gone)" in out and "only in the actual (new)" in out
    assert max(map(len, out.splitlines())) <= 80
    assert run(["diff", *files, "--name", "gone=new"]) == 0
    assert "only in" not in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "status"), [(["20"], 0), (["40"], 1), (["inf", "--exclude", "w"], 0), (["nan"], 2)])
def test_the_gate(files, flags, status, tmp_path):
    assert run(["diff", *files, "-o", "out.json", "--exclude", "gone", "--min-sqnr", *flags]) == status
    assert (tmp_path / "out.json").exists() == (status != 2)


@pytest.mark.parametrize(("before", "after"), [(1.0, np.nan), (np.nan, np.nan), (0.0, 1.0)])
def test_a_row_without_an_sqnr_fails_any_gate(files, before, after, capsys):
    np.save("x.npy", [before]), np.save("y.npy", [after])
    assert run(["diff", "x.npy", "y.npy", "--min-sqnr=-inf", "-o", "out.json"]) == 1
    assert "failed: 1 tensor" in capsys.readouterr().err
    with open("out.json") as file:
        assert json.load(file, parse_constant=pytest.fail)["rows"][0]["sqnr"] is None


def test_errors_name_the_files_and_the_tensor(files, capsys, tmp_path):
    np.savez("c.npz", w=gaussian(32, 8))
    (tmp_path / "m.circle").write_bytes(b"\x18\0\0\0CIR0" + bytes(64))
    assert [run(["diff", files[0], other]) for other in ("c.npz", "m.circle")] == [2, 2]
    first, second = capsys.readouterr().err.splitlines()
    assert first == "error: w has shape (8, 32) in a.safetensors, but (32, 8) in c.npz"
    assert "Circle model" in second


DOWN = "model.layers.1.mlp.down_proj"


def gate(reference, actual, *flags):
    return run(["diff", str(reference), str(actual), *map(str, flags or ("--min-sqnr", 10))])


def instead_of_the_weight(**parts):
    def change(weights):
        shape = weights.pop(f"{DOWN}.weight").shape
        weights.update({f"{DOWN}.{part}": torch.ones(shape).to(dtype) for part, dtype in parts.items()})

    return change


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({}, "missing from the actual"),
        ({"qweight": torch.int32, "qzeros": torch.int32, "scales": torch.float16}, "missing from the actual"),
        ({"weight": torch.int8, "SCB": torch.float32}, "that cannot be decoded"),
        ({"weight": torch.uint8, "weight.absmax": torch.float32}, "that cannot be decoded"),
        ({"weight": torch.int8}, "stored as integers with no known scale"),
    ],
)
def test_a_weight_that_was_not_compared_fails_any_gate(tmp_path, text, capsys, parts, cause):
    actual = edited_llama(tmp_path / "actual", instead_of_the_weight(**parts))
    for flags in (["--min-sqnr=-1000"], ["--max-kl", 1000, "--text", text, "--samples", 2, "--seq-len", 32]):
        assert gate(TINY_LLAMA, actual, *flags) == 1
        assert f"failed: 1 weight {cause}: {DOWN}.weight" in capsys.readouterr().err
    assert gate(TINY_LLAMA, actual, "--min-sqnr", 10, "--exclude", f"{DOWN}.*") == 0
    assert run(["diff", str(TINY_LLAMA), str(actual)]) == 0


def test_equal_codes_that_cannot_be_decoded_do_not_pass(tmp_path):
    model = edited_llama(tmp_path / "model", instead_of_the_weight(weight=torch.int8, SCB=torch.float32))
    assert gate(model, model) == 1


def test_a_missing_vector_fails_but_extra_tensors_and_buffers_do_not(tmp_path):
    buffers = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "embeddings.position_ids": torch.arange(8)[None],
        "h.0.attn.bias": torch.ones(1, 1, 8, 8),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
        f"{DOWN}.input_scale": torch.ones(1),
    }
    model = edited_llama(tmp_path / "buffers", lambda weights: weights.update(buffers))
    assert gate(model, TINY_LLAMA) == gate(TINY_LLAMA, model) == gate(model, model) == 0
    biased = edited_llama(tmp_path / "biased", lambda weights: weights.update({"h.0.attn.c_attn.bias": torch.ones(8)}))
    assert (gate(biased, TINY_LLAMA), gate(TINY_LLAMA, biased)) == (1, 0)


@pytest.mark.parametrize(("factor", "status"), [(1, 0), (2, 1)])
def test_a_missing_head_passes_only_if_it_equals_the_embedding(tmp_path, factor, status):
    def add_head(weights):
        weights["lm_head.weight"] = factor * weights["model.embed_tokens.weight"]

    reference = edited_llama(tmp_path / "reference", add_head, tie_word_embeddings=True)
    actual = edited_llama(tmp_path / "actual", lambda weights: weights.pop("lm_head.weight", None))
    assert gate(reference, actual) == status


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors"])
def test_our_own_export_passes(tmp_path, target):
    written = fewbits.export(TINY_LLAMA, "nvfp4", tmp_path / "out", target=target).path
    assert gate(TINY_LLAMA, written) == gate(written, TINY_LLAMA) == 0

"""A GGUF as the source, importance matrices, and split files."""

import struct

import gguf
import numpy as np
import pytest

from fewbits import analyze, diff, export
from tests.support import TINY_LLAMA, run_python
from tests.support.ggml_encoder import TYPES
from tests.support.llama_cpp import fields_of, gap, imatrix_of, llama, logits_in_llama_cpp, types_of, wide_model
from tests.support.runtimes import LLAMA_CPP, runs_in


def tensors_of(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}


def values_of(path):
    return {name: gguf.dequantize(each.data, each.tensor_type) for name, each in tensors_of(path).items()}


def assert_same_tensors(first, second):
    first, second = tensors_of(first), tensors_of(second)
    assert first.keys() == second.keys()
    assert all(first[name].data.tobytes() == second[name].data.tobytes() for name in first)


def mean_squares(imatrix):
    stored = values_of(imatrix)
    names = [name.removesuffix(".counts") for name in stored if name.endswith(".counts")]
    return {name: stored[f"{name}.in_sum2"] / stored[f"{name}.counts"].reshape(-1, 1) for name in names}


def older_form(path, entries):
    parts = [struct.pack("<i", len(entries))]
    for name, values in entries.items():
        parts += [struct.pack("<i", len(name)), name.encode(), struct.pack("<ii", 2, values.size)]
        parts.append((2 * values).astype("<f4").tobytes())
    path.write_bytes(b"".join(parts))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return wide_model(tmp_path_factory.mktemp("wide") / "model", "mixtral")


@pytest.fixture(scope="module")
def source(folder):
    return export(folder, "bf16", folder.with_name("bf16.gguf")).path


@pytest.fixture(scope="module")
def imatrix(source, text):
    return imatrix_of(source, text)


@pytest.mark.quick_cases("q4_0", "q8_0", "q2_k", "q4_k", "iq4_xs")
@pytest.mark.parametrize("name", TYPES)
@runs_in(LLAMA_CPP, lambda case: ("mixtral", case.name))
def test_each_type_runs_and_has_less_error_than_llama_quantizes(tmp_path, source, imatrix, name):
    ours = export(source, name, tmp_path / "ours.gguf", pure=True, imatrix=imatrix).path
    theirs = tmp_path / "theirs.gguf"
    llama("llama-quantize", "--pure", "--imatrix", imatrix, source, theirs, name.upper())
    exact, weights, types = values_of(source), mean_squares(imatrix), types_of(ours)
    assert {types[each] for each in weights if "gate_inp" not in each} == {name.upper()}
    assert types["token_embd.weight"] == name.upper()
    assert types["output.weight"] == ("Q8_0" if name == "q8_0" else "Q6_K")

    def error(path):
        decoded = values_of(path)
        return sum(np.sum(np.square(decoded[n] - exact[n]) * each[:, None]) for n, each in weights.items())

    assert error(ours) < error(theirs)
    # The same values as floats must give the same logits, but for llama.cpp's rounding of activations.
    floats = export(ours, "f16", tmp_path / "floats.gguf").path
    assert gap(logits_in_llama_cpp(ours)[0], logits_in_llama_cpp(floats)[0]) < 0.05


def test_keys_are_copied_and_the_imatrix_is_named(tmp_path, source, imatrix, text):
    before = fields_of(source)
    after = fields_of(export(source, "q4_k", tmp_path / "out.gguf", pure=True, imatrix=imatrix).path)
    changed = {key for key in before if before[key] != after[key] and not key.startswith("fewbits.")}
    assert changed == {"GGUF.kv_count", "general.file_type"} and "q4_k" in after["fewbits.recipe"]
    assert after["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_M
    named = [after[f"quantize.imatrix.{key}"] for key in ("file", "dataset", "entries_count", "chunks_count")]
    assert named == [imatrix.name, text.name, len(mean_squares(imatrix)), 4]


def test_both_forms_of_an_imatrix_and_both_sources_give_the_same_tensors(tmp_path, folder, source, imatrix):
    expected = export(source, "q3_k", tmp_path / "new.gguf", pure=True, imatrix=imatrix).path
    older = older_form(tmp_path / "imatrix.dat", mean_squares(imatrix))
    assert_same_tensors(export(source, "q3_k", tmp_path / "old.gguf", pure=True, imatrix=older).path, expected)
    ours = values_of(export(folder, "q3_k", tmp_path / "folder.gguf", pure=True, imatrix=imatrix).path)
    same = [np.mean(ours[name] == values) > 0.5 for name, values in values_of(expected).items() if "_exps" in name]
    assert same == [True] * 6


def test_analyze_weighs_errors_by_an_imatrix(source, imatrix):
    name, exact = "blk.0.attn_v.weight", values_of(source)
    (row,) = analyze(source, "q4_k", include=name, imatrix=imatrix).rows
    (plain,) = analyze(source, "q4_k", include=name).rows
    assert row["weighted_sqnr"] > row["sqnr"] < plain["sqnr"] and row["count"] == exact[name].size


def test_an_expert_that_was_never_seen_gets_equal_weights(tmp_path, source, imatrix):
    # The last layer's inputs would also change the head's importance.
    entries, name = mean_squares(imatrix), "blk.0.ffn_up_exps.weight"
    written = []
    for value in (0, 1 / 1.02):
        entries[name][2] = value
        written.append(
            export(source, "q4_k", tmp_path / f"{value}.gguf", pure=True, imatrix=older_form(tmp_path / "i", entries))
        )
    assert ["never saw 1 expert" in str(each.notes) for each in written] == [True, False]
    assert_same_tensors(*(each.path for each in written))


def test_an_imatrix_that_does_not_fit_is_refused(tmp_path, source, imatrix, text):
    entries, out = mean_squares(imatrix), tmp_path / "out.gguf"
    (tmp_path / "cut").write_bytes(imatrix.read_bytes()[:-2000])
    (tmp_path / "cut.dat").write_bytes(older_form(tmp_path / "whole", entries).read_bytes()[:-9])
    for model, path, cause in [
        (TINY_LLAMA, imatrix, "imatrix of another model"),
        (source, older_form(tmp_path / "a", {"blk.0.attn_q.weight": np.ones(64)}), "64 columns .* not 256"),
        (source, older_form(tmp_path / "b", {"blk.9.attn_q.weight": np.ones(256)}), "has no blk.9"),
        (source, older_form(tmp_path / "c", {"blk.0.attn_q.weight": np.full(256, np.nan)}), "not finite"),
        (source, tmp_path / "cut", "ends after"),
        (source, tmp_path / "cut.dat", "cut short"),
        (source, text, "not an imatrix"),
        (source, source, "not an imatrix"),
        (imatrix, imatrix, "is not a model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            export(model, "q4_0", out, imatrix=path)
    assert not [*tmp_path.glob("*out.gguf*")]


def test_a_quantized_source_is_copied_where_it_can_be(tmp_path, source):
    llama("llama-quantize", source, theirs := tmp_path / "theirs.gguf", "Q4_K_M")
    written = export(theirs, "q4_k", tmp_path / "out.gguf", pure=True)
    before, after = tensors_of(theirs), tensors_of(written.path)
    kept = {name for name in before if before[name].tensor_type == after[name].tensor_type}
    assert "blk.0.attn_q.weight" in kept and kept < {*before} and "already quantized" in str(written.notes)
    assert all(before[name].data.tobytes() == after[name].data.tobytes() for name in kept)
    assert all(row["exact"] or row["sqnr"] > 22 for row in diff(theirs, written.path).rows)


def test_a_split_export_runs_and_merges_into_the_whole_one(tmp_path, source):
    whole = export(source, "q5_k", tmp_path / "whole.gguf", pure=True)
    split = export(source, "q5_k", tmp_path / "split.gguf", pure=True, shard_size="500kB")
    parts = sorted(tmp_path.glob("split*"))
    assert split.path == parts[0] == tmp_path / f"split-00001-of-{len(parts):05}.gguf" and len(parts) > 2
    sizes = [part.stat().st_size for part in parts]
    assert max(sizes) <= 500_000 and sum(sizes) == split.nbytes
    assert logits_in_llama_cpp(split.path)[0].equal(logits_in_llama_cpp(whole.path)[0])
    llama("llama-gguf-split", "--merge", split.path, tmp_path / "merged.gguf")
    assert_same_tensors(tmp_path / "merged.gguf", whole.path)


def test_a_split_source_has_the_size_of_all_its_parts(tmp_path, source):
    first = export(source, "q8_0", tmp_path / "split.gguf", shard_size="500kB").path
    assert "larger than its source" not in str(export(first, "q6_k", tmp_path / "out.gguf"))


def test_a_split_source_must_be_whole(tmp_path, source):
    llama("llama-gguf-split", "--split-max-tensors", 9, source, tmp_path / "in")
    first, second, *_ = sorted(tmp_path.glob("in-*"))
    expected = export(source, "q4_0", tmp_path / "whole.gguf").path
    for number, part in enumerate((first, second)):
        assert_same_tensors(export(part, "q4_0", tmp_path / f"{number}.gguf").path, expected)
    second.write_bytes(second.read_bytes()[:-1000])
    with pytest.raises(ValueError, match=f"{second.name} is cut short"):
        export(first, "q4_0", tmp_path / "out.gguf")
    second.unlink()
    with pytest.raises((OSError, ValueError), match=second.name):
        export(first, "q4_0", tmp_path / "out.gguf")


def test_the_command_needs_no_torch(tmp_path, source, imatrix):
    program = "import sys; sys.modules['torch'] = None; import fewbits._cli as cli; sys.exit(cli.main())"
    done = run_python(
        "-c", program, "quantize", source, "-f", "Q4_K_M", "--imatrix", imatrix, "-o", tmp_path / "o.gguf"
    )
    assert (done.returncode, done.stderr) == (0, "") and (tmp_path / "o.gguf").exists()

"""Loading every GGUF in llama.cpp before it gets its name, and scoring it there."""

import shutil

import gguf
import numpy as np
import pytest

from fewbits import VerificationError, export
from fewbits._cli import run
from fewbits._engines.llama_cpp.lanes import scratch_folder
from fewbits._engines.llama_cpp.process import stop_idle_processes
from fewbits._export.resuming import resume_folder
from fewbits._targets.gguf import files
from fewbits._targets.gguf.header import key_writer, packed_keys
from tests.support import TINY_LLAMA, output_of
from tests.support.converted_families import converted
from tests.support.gguf_files import edited_gguf, layers_of, save_gguf

FEW = {"samples": 2, "seq_len": 32}
#: llama.cpp asserts that a model uses no more experts than it has.
ABORTS = {"llama.expert_used_count": (2, gguf.GGUFValueType.UINT32)}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return export(TINY_LLAMA, "bf16", tmp_path_factory.mktemp("tiny") / "tiny.gguf").path


def spoil_exports(monkeypatch, key, value):
    writer = key_writer()
    writer.add_uint32(key, value)
    own_keys = files._quantization_keys
    monkeypatch.setattr(files, "_quantization_keys", lambda *arguments: own_keys(*arguments) | packed_keys(writer))


def without_llama_cpp(monkeypatch):
    monkeypatch.setattr("fewbits._engines.llama_cpp.process.find_spec", lambda name: None)


@pytest.mark.parametrize("shard_size", [None, "200kB"])
def test_the_summary_names_the_llama_cpp_that_ran_it(tmp_path, shard_size):
    written = export(TINY_LLAMA, "q8_0", tmp_path / "out.gguf", shard_size=shard_size)
    assert "Loads: llama.cpp 0." in str(written) and written.loading.detail.endswith("runs the model")
    assert all(path.name.startswith("out") and path.read_bytes()[:4] == b"GGUF" for path in tmp_path.iterdir())


@pytest.mark.each_value
@pytest.mark.parametrize("largest_to_run", [0, 1e9])
@pytest.mark.parametrize("family", ["qwen3.5-experts", "gemma4", "nemotron-h", "bert"])
def test_any_family_is_checked_whether_or_not_its_weights_are_read(tmp_path, monkeypatch, family, largest_to_run):
    monkeypatch.setattr("fewbits._export.loading._LARGEST_TO_RUN", largest_to_run)
    loading = export(converted(family), "q8_0", tmp_path / "out.gguf").loading
    assert loading.is_checked and ("runs the model" in loading.detail) == bool(largest_to_run)


@pytest.mark.parametrize(
    ("key", "largest_to_run", "cause"),
    [
        ("llama.feed_forward_length", 1e9, "cannot load the export: .*ffn_gate.weight' has wrong shape"),
        ("llama.feed_forward_length", 0, "cannot load the export: .*ffn_gate.weight' has wrong shape"),
        ("llama.expert_used_count", 1e9, "aborted on the export: GGML_ASSERT"),
    ],
)
def test_a_file_that_fails_unlike_its_source_is_not_written(tmp_path, tiny, monkeypatch, key, largest_to_run, cause):
    monkeypatch.setattr("fewbits._export.loading._LARGEST_TO_RUN", largest_to_run)
    spoil_exports(monkeypatch, key, 2)
    with pytest.raises(VerificationError, match=cause):
        export(tiny, "q8_0", tmp_path / "out.gguf")
    assert not list(tmp_path.iterdir())


def test_an_abort_costs_one_line_and_no_finished_work(tmp_path, text, monkeypatch, capsys):
    command = ["quantize", str(TINY_LLAMA), "-f", "q8_0", "-o", str(tmp_path / "out.gguf"), "--text", str(text)]
    command += ["--samples", "2", "--seq-len", "32", "--effort", "fast"]
    with monkeypatch.context() as patch:
        spoil_exports(patch, "llama.expert_used_count", 2)
        assert run(command) == 1
    error, kept = capsys.readouterr().err.splitlines()[-2:]
    assert error.startswith("failed: llama.cpp aborted on the export") and kept.startswith("Finished work is kept")
    assert [path.name for path in tmp_path.iterdir()] == [".out.gguf.fewbits-resume"]
    assert run(command) == 0 and "Resuming the calibration" in capsys.readouterr().out


def test_a_killed_runs_activations_do_not_hold_the_disk_during_the_next(tmp_path):
    with resume_folder(tmp_path / "out.gguf") as work, scratch_folder(work.folder) as scratch:
        (scratch / "0").write_bytes(b"activations")
        shutil.copytree(work.folder, tmp_path / "killed")
    (tmp_path / "killed").rename(work.folder)
    with resume_folder(tmp_path / "out.gguf"):
        assert not scratch.exists()


def test_what_is_the_sources_doing_is_written_and_marked(tmp_path, tiny):
    draft_norm = {"blk.2.nextn.enorm.weight": np.ones(7, np.float32)}
    sources = {
        "the source fails too: llama.cpp aborted on": edited_gguf(tiny, tmp_path / "a.gguf", keys=ABORTS),
        "enorm.weight' has wrong shape": edited_gguf(converted("qwen3.5"), tmp_path / "b.gguf", draft_norm),
        "architecture novel, which llama.cpp 0.": save_gguf(tmp_path / "c.gguf", layers_of(1), architecture="novel"),
        "a projector only beside": save_gguf(tmp_path / "d.gguf", layers_of(1), architecture="clip"),
    }
    for cause, source in sources.items():
        written = export(source, "q8_0", source.with_suffix(".out.gguf"))
        assert not written.loading.is_checked and cause in written.loading.detail
        assert "Not checked in a runtime" in str(written) and written.path.read_bytes()[:4] == b"GGUF"


OTHER_BINDING = """
def llama_log_callback(function): return function
def llama_log_set(*arguments): ...
def llama_backend_init(): ...
"""


@pytest.mark.parametrize(
    ("version", "more", "cause"),
    [("0.3.9", "", "0.3.9 is too old"), ("0.9.0", "def llama_version(): return b'9'", "has no LLAMA_LOAD_MODE_MMAP")],
)
def test_another_programs_llama_cpp_python_does_not_stop_an_export(tmp_path, tiny, monkeypatch, version, more, cause):
    (tmp_path / "llama_cpp.py").write_text(f"__version__ = {version!r}{OTHER_BINDING}{more}")
    monkeypatch.syspath_prepend(tmp_path)
    stop_idle_processes()
    try:
        loading = export(tiny, "q8_0", tmp_path / "out.gguf").loading
    finally:
        stop_idle_processes()
    assert not loading.is_checked and cause in loading.detail and "fewbits[llama]" in loading.detail


def test_a_source_that_llama_cpp_cannot_run_on_text_is_refused_first(tmp_path, tiny, text, monkeypatch):
    monkeypatch.setattr("fewbits._export.pipeline.write", None)
    novel = save_gguf(tmp_path / "a.gguf", layers_of(1), {"tokenizer.ggml.model": "gpt2"}, architecture="novel")
    with pytest.raises(ValueError, match=r"architecture novel, which llama.cpp 0\..*llama-cpp-python 0\.3.* lacks"):
        export(novel, "q8_0", tmp_path / "out.gguf", text=text, **FEW)
    with pytest.raises(ValueError, match=r"^llama.cpp aborted on \S*b.gguf: GGML_ASSERT.*failed$"):
        export(
            edited_gguf(tiny, tmp_path / "b.gguf", keys=ABORTS), "q8_0", tmp_path / "out.gguf", eval_text=text, **FEW
        )
    assert len(list(tmp_path.iterdir())) == 2


def test_no_file_has_both_its_name_and_its_magic_while_it_is_run(tmp_path, tiny, text):
    seen = set()

    def look(done, total):
        seen.update((path.name, path.read_bytes()[:4]) for path in tmp_path.rglob("*") if path.is_file())

    export(tiny, "q8_0", tmp_path / "out.gguf", eval_text=text, progress=look, **FEW)
    assert {name for name, magic in seen if magic == b"GGUF"} == {"unchecked.partial"}


@pytest.mark.slow
def test_both_sources_get_one_score_which_is_near_that_of_transformers(tmp_path, tiny, text, monkeypatch):
    options = {"eval_text": text, "samples": 4, "seq_len": 64}
    from_gguf = export(tiny, "q4_0", tmp_path / "a.gguf", **options)
    from_folder = export(TINY_LLAMA, "q4_0", tmp_path / "b.gguf", shard_size="200kB", **options)
    assert from_folder.score == from_gguf.score and from_folder.scored_in == "llama.cpp"
    assert all(path.suffix == ".gguf" for path in tmp_path.iterdir())

    without_llama_cpp(monkeypatch)
    decoded = export(TINY_LLAMA, "q4_0", tmp_path / "c.gguf", **options)
    assert "in transformers:" in " ".join(str(decoded).split()) and "[llama] extra" in decoded.loading.detail
    # llama.cpp also rounds each product's inputs.
    assert decoded.kl != from_folder.kl == pytest.approx(decoded.kl, rel=0.1)


def test_an_embedding_model_gets_a_cosine(tmp_path, text):
    coarse, fine = (
        export(converted("bert"), name, tmp_path / f"{name}.gguf", eval_text=text, **FEW) for name in ("q4_0", "q8_0")
    )
    assert 0.9 < coarse.score.cosine < fine.score.cosine < 1 and coarse.kl is None
    assert f"cosine of {coarse.score.cosine:.6f}" in str(coarse) and "KL" not in str(coarse)
    assert gguf.GGUFReader(coarse.path).fields["fewbits.cosine"].contents() == coarse.score.cosine


def test_scoring_a_gguf_needs_no_torch(tmp_path, tiny, text):
    program = f"""
import sys, fewbits
written = fewbits.export({str(tiny)!r}, "q8_0", {str(tmp_path / "out.gguf")!r}, eval_text={str(text)!r}, samples=2)
print(written.kl > 0, *{{"torch", "transformers", "llama_cpp"}} & set(sys.modules))
"""
    assert output_of(program) == "True"


def test_doctor_shows_llama_cpp(capsys, monkeypatch):
    assert run(["doctor"]) == 0 and "(llama-cpp-python 0.3." in capsys.readouterr().out
    without_llama_cpp(monkeypatch)
    assert run(["doctor"]) == 0 and "llama.cpp not installed" in " ".join(capsys.readouterr().out.split())

"""Several schemes or sizes in one run: each file is what a run of its own writes, and the folder can be uploaded."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import gguf
import numpy as np
import pytest
from huggingface_hub import ModelCard

from fewbits import Plan, export
from fewbits._checkpoints import Checkpoint
from fewbits._cli import run
from fewbits._export import pipeline
from fewbits._targets.gguf import hub_names
from tests.support import TINY_LLAMA
from tests.support.llama_cpp import fields_of, imatrix_of, llama, types_of, wide_model

FEW = {"samples": 2, "seq_len": 32}
CARD = "---\nlicense: mit\nlibrary_name: transformers\n---\nTrained in {folder}.\n\n![logo](logo.png)\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = wide_model(tmp_path_factory.mktemp("source") / "Toy-1M", "granitemoe")
    (folder / "README.md").write_text(CARD.format(folder=folder))
    for name in ("LICENSE", "logo.png", "notes.txt"):
        (folder / name).write_text(name)
    return folder


@pytest.fixture(scope="module")
def sources(folder):
    return {"folder": folder, "gguf": export(folder, "bf16", folder.with_name("Toy-1M-BF16.gguf")).path}


@pytest.fixture(scope="module")
def size(sources):
    return sources["gguf"].stat().st_size * 3 // 10 // 1000 * 1000


@pytest.fixture(scope="module")
def on_text(text, other_text, tmp_path_factory):
    """Calibration takes all of a text this short, in consecutive samples, as llama-imatrix does."""
    short = tmp_path_factory.mktemp("text") / "short.txt"
    short.write_text(text.read_text()[:800])
    return {"text": short, "eval_text": other_text, "samples": 4, "seq_len": 128}


@pytest.fixture(scope="module", params=["folder", "gguf"])
def calibrated(request, sources, size, on_text, tmp_path_factory):
    source = sources[request.param]
    path = tmp_path_factory.mktemp("ladder") / "out"
    ladder = export(source, ["Q4_0", "BF16"], path, size=[size], **on_text)
    return SimpleNamespace(source=source, ladder=ladder)


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def picked_by_llama_cpp(folder, tag):
    """As `find_best_model` in its common/download.cpp."""
    models = [name for name in sorted(contents_of(folder)) if not re.search("mmproj|imatrix", name)]
    return next(name for name in models if re.search(f"{tag}[.-]", name, re.IGNORECASE))


def mean_squares_in(path):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    names = [name.removesuffix(".counts") for name in tensors if name.endswith(".counts")]
    counts = {name: tensors[f"{name}.counts"].reshape(-1, 1) for name in names}
    return {name: tensors[f"{name}.in_sum2"] / np.maximum(counts[name], 1) for name in names}, counts


@pytest.mark.slow
def test_a_later_rung_is_the_file_that_a_run_of_its_own_writes(calibrated, size, on_text, tmp_path):
    alone = export(calibrated.source, None, tmp_path / "alone.gguf", size=size, **on_text)
    *_, rung = calibrated.ladder.files.values()
    assert rung.path.read_bytes() == alone.path.read_bytes()
    assert (rung.score, rung.plan.schemes, rung.kept) == (alone.score, alone.plan.schemes, alone.kept)


@pytest.mark.quick_cases("folder")
def test_the_imatrix_is_llama_imatrixs_and_llama_quantize_reads_it(calibrated, sources, on_text, tmp_path):
    text = on_text["text"]
    reference = Path(shutil.copy(sources["gguf"], tmp_path))
    theirs = tmp_path / "imatrix.gguf"
    llama("llama-imatrix", "-m", reference, "-f", text, "-c", 128, "-t", 1, "--no-ppl", "-o", theirs)
    expected, expected_counts = mean_squares_in(theirs)
    found, counts = mean_squares_in(calibrated.ladder.imatrix)
    assert set(found) == {name for name in expected if "ffn_gate_inp" not in name}
    for name in found:
        # Rounding sends a few tokens to another expert.
        assert counts[name].sum() == expected_counts[name].sum()
        np.testing.assert_allclose(counts[name], expected_counts[name], atol=4)
        assert np.linalg.norm(found[name] - expected[name]) < 0.05 * np.linalg.norm(expected[name])

    # It refuses this type without an entry for every tensor.
    llama("llama-quantize", "--imatrix", calibrated.ladder.imatrix, reference, tmp_path / "theirs.gguf", "Q2_K_S", 1)
    assert fields_of(tmp_path / "theirs.gguf")["quantize.imatrix.dataset"] == text.name


@pytest.mark.quick_cases("folder")
def test_the_folder_is_ready_to_upload(calibrated, folder, size, on_text):
    text = on_text["text"]
    ladder = calibrated.ladder
    contents = contents_of(ladder.path)
    expected = {"README.md", "quality-by-size.svg", "Toy-1M-imatrix.gguf"}
    expected |= {f"Toy-1M-{tag}.gguf" for tag in ladder.files}
    if calibrated.source == folder:
        expected |= {"LICENSE", "logo.png"}
    assert set(contents) == expected and list(ladder.path.parent.iterdir()) == [ladder.path]
    assert re.fullmatch(rf"Q4_0 BF16 I?Q\d\w+_{size // 1000}kB", " ".join(ladder.files))
    for private in (str(folder.parent), str(text.parent), text.read_text()[100:160]):
        assert not any(private.encode() in content for content in contents.values())

    card = ModelCard.load(ladder.path / "README.md")
    assert (card.data.license, card.data.library_name) == ("mit", None) and "gguf" in card.data.tags
    for tag, file in ladder.files.items():
        assert picked_by_llama_cpp(ladder.path, tag) == file.path.name
        (row,) = [line for line in card.text.splitlines() if f"({file.path.name})" in line]
        assert f"| {file.overall_bits:.2f} | {fields_of(file.path)['fewbits.kl']:.4g} |" in row
    labels = {element.text for element in ElementTree.fromstring(contents["quality-by-size.svg"])}
    assert labels & set(ladder.files) == set(ladder.files) - {"BF16"}
    assert max(map(len, str(ladder).splitlines())) <= 80


@pytest.mark.slow
@pytest.mark.parametrize("route", ["folder", "gguf"])
def test_cut_off_twice_it_keeps_what_was_finished(route, text, tmp_path, monkeypatch):
    source = TINY_LLAMA if route == "folder" else export(TINY_LLAMA, "bf16", tmp_path / "tiny.gguf").path

    def ladder(name, progress=None):
        return export(source, ["Q4_0", "Q5_0"], tmp_path / name, text=text, effort="fast", progress=progress, **FEW)

    def in_calibration(done, total):
        if list(tmp_path.glob(".out.*/calibration-*/original/snapshot-*")):
            raise KeyboardInterrupt

    def write(rung, *arguments, real=pipeline.write):
        written.append(rung.tag)
        if written == ["Q4_0", "Q5_0"]:
            raise KeyboardInterrupt
        return real(rung, *arguments)

    expected = contents_of(ladder("whole").path)
    with pytest.raises(KeyboardInterrupt):
        ladder("out", in_calibration)
    # As if the cut had come between the rungs' snapshots: this one is behind the original.
    shutil.rmtree(min(tmp_path.glob(".out.*/calibration-*/layers")))
    written = []
    monkeypatch.setattr(pipeline, "write", write)
    with pytest.raises(KeyboardInterrupt):
        ladder("out")
    # The finished rung no longer has a second copy of its weights.
    assert not (tmp_path / "out").exists() and len(list(tmp_path.glob(".out.*/calibration-*/layers"))) == 1

    monkeypatch.setattr("fewbits._calibration.loop.solve", None)
    monkeypatch.setattr("fewbits._engines.llama_cpp.divergence.record", None)
    assert contents_of(ladder("out").path) == expected
    assert written == ["Q4_0", "Q5_0", "Q5_0"] and not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_without_text_it_passes_an_imatrix_on_and_claims_no_kl(sources, size, text, tmp_path, monkeypatch, capsys):
    reference = Path(shutil.copy(sources["gguf"], tmp_path))
    imatrix = imatrix_of(reference, text)
    command = ["quantize", str(reference), "--imatrix", str(imatrix), "--shard-size", "500kB"]
    ladder = [*command, "--size", str(size), "-f", "Q4_K_M", "-o", str(tmp_path / "out")]

    def write(rung, *arguments, real=pipeline.write):
        if rung.tag != "Q4_K_M":
            raise KeyboardInterrupt
        return real(rung, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "write", write)
        assert run(ladder) == 130
    damaged = max(tmp_path.glob(".out.*/writing-*/files/*.gguf"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "losses_from_noise", None)
        assert run(ladder) == 0 and "The KL was not measured" in capsys.readouterr().out

    contents = contents_of(tmp_path / "out")
    assert run([*command, "-f", "Q4_K_M", "-o", str(tmp_path / "Toy-1M-Q4_K_M.gguf")]) == 0
    parts = sorted(tmp_path.glob("*-Q4_K_M-*"))
    assert len(parts) > 1 and all(contents[part.name] == part.read_bytes() for part in parts)
    assert picked_by_llama_cpp(tmp_path / "out", "Q4_K_M") == parts[0].name
    assert b"not measured" in contents["README.md"] and b"| KL" not in contents["README.md"]
    assert not any(name.endswith(".svg") or str(text.parent).encode() in contents[name] for name in contents)
    passed_on = mean_squares_in(tmp_path / "out" / "Toy-1M-imatrix.gguf")
    for found, expected in zip(passed_on, mean_squares_in(imatrix), strict=True):
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-f Q4_K -f q4_k_m", "would both be the file for Q4_K_M"),
        ("-f int4 -f Q4_0", "would both be the file for Q4_0"),
        ("--size 1MB --size 1000kB", "would both be the file for 1MB"),
        ("-f Q8_0 --size 1kB", "cannot be reached"),
        ("-f W4A16 -f Q8_0", "a folder of GGUFs, and W4A16 is for compressed-tensors"),
        ("-f int4 -f int8 --target compressed-tensors", "a folder of GGUFs, and the target is"),
        ("-f Q4_0 -f Q8_0 -o out.gguf", "does not end in .gguf"),
        ("-f Q4_0 -f Q8_0 --bits 4", "--bits is not allowed with -f"),
        ("-f F16 -f BF16", "only converts"),
        ("-f Q4_0 -f Q8_0 -o taken", "never overwritten"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_work(arguments, cause, text, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "largest_magnitudes", None)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "README.md").touch()
    assert run(["quantize", str(TINY_LLAMA), "--text", str(text), "-o", "out", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_python_refuses_an_empty_ladder_and_a_plan_in_one(tmp_path):
    with pytest.raises(ValueError, match="at least one"):
        export(TINY_LLAMA, [], tmp_path / "out")
    with pytest.raises(ValueError, match="nor a plan"):
        export(TINY_LLAMA, ["Q8_0", Plan(schemes={})], tmp_path / "out")


def test_with_a_context_the_sizes_count_memory_and_a_preset_keeps_its_own(tmp_path):
    alone = export(TINY_LLAMA, None, tmp_path / "alone.gguf", size="1GB", context=128)
    limit = alone.memory.nbytes + alone.nbytes * 3 // 4
    ladder = export(TINY_LLAMA, "Q4_K_M", tmp_path / "out", size=[limit, "1GB"], context=128)
    preset, fitted, largest = ladder.files.values()
    assert preset.memory is None and fitted.nbytes + alone.memory.nbytes <= limit
    assert largest.path.read_bytes() == alone.path.read_bytes() and largest.memory == alone.memory
    assert "limit on memory" in (ladder.path / "README.md").read_text()


def test_a_pin_leaves_the_rung_that_only_converts_whole(tmp_path):
    pins = {"*ffn_up*": "q4_0"}
    ladder = export(TINY_LLAMA, ["Q8_0", "BF16"], tmp_path / "out", tensor_types=pins)
    assert "Q4_0" in types_of(ladder.files["Q8_0"].path).values()
    assert ladder.files["BF16"].path.read_bytes() == export(TINY_LLAMA, "BF16", tmp_path / "a.gguf").path.read_bytes()
    with pytest.raises(ValueError, match="--tensor-type has no rung"):
        export(TINY_LLAMA, ["F16", "BF16"], tmp_path / "floats", tensor_types=pins)


def test_the_disk_must_hold_all_the_rungs(tmp_path, monkeypatch):
    largest = export(TINY_LLAMA, "Q8_0", tmp_path / "alone.gguf").nbytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=largest + 1000))
    with pytest.raises(OSError, match="the ladder needs"):
        export(TINY_LLAMA, ["Q4_0", "Q8_0"], tmp_path / "out")


@pytest.mark.parametrize(
    ("label", "name", "expected"),
    [
        ("models/Qwen3-0.6B", None, "Qwen3-0.6B"),
        ("Llama-3.2-1B.Q8_0-00001-of-00002.gguf", "Llama", "Llama-3.2-1B"),
        ("ggml-model-f16.gguf", "Granite 4.0 (base)", "Granite-4.0-base"),
        ("small-imatrix-mtp", None, "small-IMATRIX-MTP"),
    ],
)
def test_a_name_says_nothing_that_would_mislead_llama_cpp(label, name, expected):
    source = Checkpoint(label, [], gguf=name and {"general.name": name})
    assert hub_names.base_name(source) == expected


def test_a_folder_of_the_hubs_cache_goes_by_its_models_name():
    folder = Path("/cache/models--owner--Toy-1M/snapshots/0123abcd")
    assert hub_names.base_name(Checkpoint(str(folder), [], folder=folder)) == "Toy-1M"


def test_a_size_in_a_name_is_a_true_limit():
    tags = [hub_names.tag_of_size(size) for size in (8 * 10**9, 4_500_000_000, 700 << 20, 1_234_567)]
    assert tags == ["8GB", "4500MB", "735MB", "1235kB"]

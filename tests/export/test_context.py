"""`--context`: the memory that is counted, against what llama.cpp allocates."""

import json
import subprocess
import sys
from dataclasses import replace

import gguf
import pytest

from fewbits import Plan, analyze, export, plan
from fewbits._checkpoints import open_source
from fewbits._cli import run
from fewbits._export import context, conversion
from fewbits._targets.gguf.memory_from_keys import ARCHITECTURES, memory_from_keys
from fewbits._targets.gguf.target import GgufTarget
from fewbits._targets.opening import model_for
from fewbits._targets.target import Output
from tests.support import ROOT, TINY_LLAMA
from tests.support.converted_families import DECODERS, converted, folder_of
from tests.support.families import save_family
from tests.support.gguf_files import edited_gguf, save_gguf
from tests.support.llama_cpp import fields_of
from tests.support.released_keys import RELEASED, metadata_of, save_keys
from tests.support.toy_checkout import checkout_for_toys

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="llama.cpp's breakdown is read as libstdc++ lays it out"
)

#: Less than a batch, no multiple of a cache's padding, and more than four of the toys' windows and a batch.
CONTEXTS = (1, 101, 700, 2048)
#: llama.cpp logs each size in hundredths of a MiB.
LOG_ROUNDING = 25_000
OWN_FAMILIES = ["llama", "mixtral", "qwen2", "qwen3", "phi3", "gemma3_text", "granitemoe", "granite-4", "gpt2"]


def allocations(cases):
    """For each file and context: the most that llama.cpp allocates, with llama-server's four slots or with one."""
    jobs = [(str(path), max(tokens, slots), slots) for path, tokens in cases for slots in (4, 1)]
    command = [sys.executable, ROOT / "tests" / "programs" / "allocate_in_llama_cpp.py"]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    sizes = json.loads(done.stdout)
    pairs = zip(cases, sizes[::2], sizes[1::2], strict=True)
    return {case: {part: max(four[part], one[part]) for part in four} for case, four, one in pairs}


def counted(source, tokens):
    return context.memory_for(model_for(open_source(source), GgufTarget, Output("out.gguf")), tokens)


def remove_llama_cpp(monkeypatch):
    monkeypatch.setattr(context, "is_installed", lambda: False)


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """By name: a source, and for each context what llama.cpp really allocates for a quantized file of it."""
    root = tmp_path_factory.mktemp("toys")
    sources = {name: converted(name) for name in DECODERS}
    for name in OWN_FAMILIES:
        sources[name] = save_family(root / name, name, max_position_embeddings=2048)
    files = {name: export(source, "q4_0", root / f"{name}.gguf").path for name, source in sources.items()}
    sizes = allocations([(file, tokens) for file in files.values() for tokens in CONTEXTS])
    return {name: (sources[name], {tokens: sizes[file, tokens] for tokens in CONTEXTS}) for name, file in files.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DECODERS, *OWN_FAMILIES])
def test_llama_cpp_is_asked_what_it_would_allocate(toys, name):
    source, allocated = toys[name]
    for tokens, sizes in allocated.items():
        memory = counted(source, tokens)
        assert 0 <= memory.cache - sizes["cache"] <= LOG_ROUNDING
        assert 0 <= memory.buffers - sizes["buffers"] <= LOG_ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DECODERS, *OWN_FAMILIES])
def test_without_llama_cpp_the_keys_give_its_cache_and_bound_its_buffers(toys, name, monkeypatch):
    remove_llama_cpp(monkeypatch)
    source, allocated = toys[name]
    for tokens, sizes in allocated.items():
        memory = counted(source, tokens)
        assert memory.cache == sizes["cache"]
        assert sizes["buffers"] <= memory.buffers <= 2.5 * sizes["buffers"] + 1e6


@pytest.mark.slow
def test_the_keys_also_serve_at_the_sizes_of_released_models(tmp_path):
    assert {name.partition(" ")[0] for name in RELEASED} == ARCHITECTURES
    # With almost no vocabulary, the room for logits cannot hide a layer that is counted short.
    models = [metadata_of(name, **changes) for name in RELEASED for changes in ({}, {"vocab_size": 32})]
    files = {save_keys(tmp_path / f"{number}.gguf", metadata): metadata for number, metadata in enumerate(models)}
    for (file, tokens), sizes in allocations([(file, tokens) for file in files for tokens in (3000, 131072)]).items():
        metadata = files[file]
        architecture = metadata["general.architecture"]
        memory = memory_from_keys(metadata, metadata[f"{architecture}.vocab_size"], tokens)
        assert memory.cache == sizes["cache"], architecture
        assert sizes["buffers"] <= memory.buffers <= 2 * sizes["buffers"] + 150e6, architecture


def test_the_file_gets_what_the_context_leaves(tmp_path):
    source = converted("gemma4")
    beside = counted(source, 1000).nbytes
    room = 1_800_000
    written = export(source, path=tmp_path / "out.gguf", size=beside + room, context=1000)
    (sizes,) = allocations([(written.path, 1000)]).values()
    assert 0.97 * room < written.path.stat().st_size <= beside + room - sum(sizes.values())
    assert written.plan.schemes == export(source, path=tmp_path / "plain.gguf", size=room).plan.schemes
    assert f"--size {beside + room} --context 1000" in fields_of(written.path)["fewbits.recipe"]


def test_llama_cpp_is_also_asked_for_a_split_file(tmp_path):
    written = export(TINY_LLAMA, path=tmp_path / "out.gguf", size="9MB", context=256, shard_size="200kB")
    assert written.path.name != "out.gguf" and written.memory == counted(TINY_LLAMA, 256)


def test_the_summary_divides_the_memory_and_serves_that_context(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    remove_llama_cpp(monkeypatch)
    assert run(["quantize", str(TINY_LLAMA), "--size", "10MB", "--context", "256", "-o", "out.gguf"]) == 0
    lines = capsys.readouterr().out.splitlines()
    (division,) = [line for line in lines if line.startswith("Memory for 256 tokens: ")]
    assert "(file 480 kB, cache 197 kB, buffers " in division
    assert "  llama-server -c 256 -m out.gguf" in lines


def test_the_serve_line_has_no_projector_since_that_was_not_counted(tmp_path):
    written = export(TINY_LLAMA, path=tmp_path / "out.gguf", size="10MB", context=256)
    lines = str(replace(written, projector=tmp_path / "mmproj-out.gguf")).splitlines()
    assert any("no room for the projector" in line for line in lines)
    assert not any("llama-server -c" in line and "mmproj" in line for line in lines)


def test_a_ladders_serve_line_turns_the_projector_off(tmp_path):
    ladder = export(TINY_LLAMA, path=tmp_path / "out", size=["10MB"], context=256)
    assert "llama-server -c 256 -hf" in str(ladder) and "--no-mmproj" not in str(ladder)
    assert str(replace(ladder, projector=tmp_path / "mmproj.gguf")).endswith("--no-mmproj")


def test_a_plan_keeps_its_context(tmp_path):
    report = analyze(TINY_LLAMA, ["mxfp4", "int8"])
    size = counted(TINY_LLAMA, 256).nbytes + 350_000
    chosen = plan(report, size=size, context=256)
    assert chosen.schemes == plan(report, size=350_000, target="gguf").schemes
    assert "Memory for 256 tokens" in str(chosen)

    chosen.save(tmp_path / "plan.json")
    written = export(TINY_LLAMA, Plan.load(tmp_path / "plan.json"), tmp_path / "out.gguf")
    assert written.memory == chosen.memory and written.nbytes + written.memory.nbytes <= size
    assert "llama-server -c 256 -m" in str(written)
    with pytest.raises(ValueError, match="the target is compressed-tensors"):
        plan(report, size=size, context=256, target="compressed-tensors")
    with pytest.raises(ValueError, match="--context makes --size count memory"):
        plan(report, bits=6, context=256)


@pytest.mark.parametrize("memory", [7, {"tokens": 5}, {"tokens": 0, "cache": 1, "buffers": 1}])
def test_a_plan_with_a_damaged_memory_is_refused(tmp_path, memory):
    (tmp_path / "plan.json").write_text(json.dumps({"version": 2, "tensors": [], "memory": memory}))
    with pytest.raises(ValueError, match="its memory needs tokens, cache and buffers"):
        Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-f Q4_K_M --context 256 -o out.gguf", "--context makes --size count memory"),
        ("--bits 5 --context 256 -o out.gguf", "--context makes --size count memory"),
        ("--size 9MB --context 256 -o out", "the target is compressed-tensors"),
        ("--size 9MB --context 0 -o out.gguf", "not 0"),
        ("--size 9MB --context -5 -o out.gguf", "not -5"),
        ("--size 9GB --context 100000 -o out.gguf", "is beyond the context of"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, capsys, words, cause):
    monkeypatch.chdir(tmp_path)
    assert run(["quantize", str(TINY_LLAMA), *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("tokens", [256.0, "256", True])
def test_a_context_is_a_whole_number(tmp_path, tokens):
    with pytest.raises(TypeError, match="whole number of tokens"):
        export(TINY_LLAMA, path=tmp_path / "out.gguf", size="9MB", context=tokens)


def test_the_least_size_that_a_refusal_names_is_the_least_that_does(tmp_path):
    with pytest.raises(ValueError, match=r"256 tokens take .* of cache") as refusal:
        export(TINY_LLAMA, path=tmp_path / "out.gguf", size="500kB", context=256)
    least = int(str(refusal.value).partition("--size ")[2].partition(",")[0])
    with pytest.raises(ValueError, match="cannot be reached"):
        export(TINY_LLAMA, path=tmp_path / "out.gguf", size=least - 1, context=256)
    written = export(TINY_LLAMA, path=tmp_path / "out.gguf", size=least, context=256)
    assert written.nbytes + written.memory.nbytes == least


def renamed(source, path, architecture):
    """The same model as another architecture."""
    fields = gguf.GGUFReader(source).fields
    old = fields["general.architecture"].contents()
    keys = {
        name.replace(f"{old}.", f"{architecture}."): (field.contents(), *field.types)
        for name, field in fields.items()
        if name.startswith((f"{old}.", "tokenizer."))
    }
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(source).tensors}
    return save_gguf(path, tensors, keys, architecture)


def test_any_other_architecture_needs_llama_cpp(tmp_path, monkeypatch):
    llama = export(TINY_LLAMA, "f16", tmp_path / "llama.gguf").path
    known = renamed(llama, tmp_path / "known.gguf", "minicpm")
    (sizes,) = allocations([(known, 256)]).values()
    assert 0 <= counted(known, 256).nbytes - sum(sizes.values()) <= 2 * LOG_ROUNDING
    with pytest.raises(ValueError, match=r"cannot count the memory .* the architecture novel, which llama.cpp"):
        counted(renamed(llama, tmp_path / "novel.gguf", "novel"), 256)
    remove_llama_cpp(monkeypatch)
    with pytest.raises(ImportError, match=r"needs llama.cpp for the architecture minicpm"):
        counted(known, 256)


def test_keys_that_make_no_sense_are_refused(tmp_path):
    keys = {"lfm2.block_count": (9, gguf.GGUFValueType.UINT32)}
    with pytest.raises(ValueError, match="head_count_kv has no count for layer 3"):
        counted(edited_gguf(converted("lfm2"), tmp_path / "long.gguf", keys=keys), 256)


def test_an_embedding_model_is_refused(tmp_path):
    with pytest.raises(ValueError, match="batch size decides its buffers"):
        export(converted("bert"), path=tmp_path / "out.gguf", size="1GB", context=256)


@pytest.mark.slow
def test_through_the_converter(tmp_path, monkeypatch):
    options = {"size": "30MB", "llama_cpp": checkout_for_toys(tmp_path)}
    written = export(folder_of("qwen3.5"), path=tmp_path / "out.gguf", context=2048, **options)
    assert written.memory == counted(converted("qwen3.5"), 2048)

    monkeypatch.setattr(conversion, "_convert", lambda *_: pytest.fail("the weights were converted"))
    with pytest.raises(ValueError, match="give at most 2048"):
        export(folder_of("qwen3.5"), path=tmp_path / "long.gguf", context=2049, **options)

"""Exports through llama.cpp's converter. A run of it takes seconds, so a test checks all that its run shows."""

import json
import os
import shutil
from functools import partial
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
import transformers

import fewbits
from fewbits import export
from fewbits._checkpoints import open_source
from fewbits._export.converter.view import view_of
from tests.support import LLAMA_CPP, TINY_LLAMA
from tests.support import converted_families as toys
from tests.support.converted_families import converted, folder_of
from tests.support.families import edit_weights, save_family
from tests.support.language_models import edit_json
from tests.support.llama_cpp import fields_of, gap, logits_in_llama_cpp, types_of
from tests.support.tokenizer_folders import save_gemma, save_tokenizer, trained_bytes
from tests.support.toy_checkout import checkout_for_toys

CARD = "---\nlicense: mit\nbase_model:\n- {path}\n- some-org/Base\n---\nTrained in {path}.\n"
GRANITE_WITH_MAMBA = {
    "layer_types": ["mamba", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 512,
    "mamba_n_heads": 8,
    "mamba_d_state": 32,
}
DENSE_NEMOTRON = toys.NEMOTRON_H | {"hybrid_override_pattern": "M-*-"}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    return checkout_for_toys(tmp_path_factory.mktemp("llama.cpp"))


def copy_of(name, tmp_path):
    return shutil.copytree(folder_of(name), tmp_path / "Toy-Chat")


def with_own_code(folder, trace):
    """Importing either of its classes leaves the file `trace`."""
    (folder / "own.py").write_text(f"open({str(trace)!r}, 'w').close()\nclass Config: ...\nclass Tokenizer: ...\n")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", "own.Tokenizer"]})
    return folder


def tensors_of(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def assert_runs_as_in_transformers(path, source):
    logits, tokens = logits_in_llama_cpp(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    assert gap(logits, model(input_ids=tokens, use_cache=False).logits[0, -1]) < 0.05


def test_a_folder_gives_the_weights_of_its_converted_file_under_its_own_name(tmp_path, checkout, monkeypatch):
    # For this family the converter has transformers trust the model's code.
    source = with_own_code(copy_of("nemotron-h", tmp_path), tmp_path / "trace")
    (source / "README.md").write_text(CARD.format(path=tmp_path / "runs" / "first"))
    monkeypatch.setenv("FEWBITS_LLAMA_CPP", str(checkout))
    monkeypatch.chdir(source)
    reports = []
    options = {"size": "2MB", "tensor_types": {"blk.0.ssm_in*": "q8_0"}}
    written = export(source, path=tmp_path / "out.gguf", progress=lambda *report: reports.append(report), **options)
    assert sorted(os.listdir(tmp_path)) == ["Toy-Chat", "out.gguf"]
    assert reports[0][0] == 0 and reports[0][1] == pytest.approx(converted("nemotron-h").stat().st_size, rel=0.05)

    fields = fields_of(written.path)
    assert fields["fewbits.recipe"].startswith("fewbits quantize Toy-Chat --size 2000000 ")
    assert "--llama-cpp DIR" in fields["fewbits.recipe"]
    assert (fields["general.name"], fields["general.license"]) == ("Toy Chat", "mit")
    assert fields["general.base_model.0.repo_url"].endswith("some-org/Base")
    for private in (tmp_path.name, "fewbits-", "model.gguf"):
        assert private.encode() not in written.path.read_bytes() and private not in str(written.plan)
    assert types_of(written.path)["blk.0.ssm_in.weight"] == "Q8_0"

    direct = export(converted("nemotron-h"), written.plan, tmp_path / "direct.gguf")
    np.testing.assert_equal(tensors_of(written.path), tensors_of(direct.path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        toys.Family("granitemoehybrid", toys.SIZES | GRANITE_WITH_MAMBA, float_type="f32"),
        toys.Family("nemotron_h", toys.SIZES | DENSE_NEMOTRON),
        toys.FAMILIES["qwen3.5"]._replace(has_draft_layer=False),
    ],
    ids=["granite with mamba", "dense nemotron", "a draft layer that was not saved"],
)
def test_what_the_converter_alone_gets_wrong_runs_rightly(tmp_path, checkout, family):
    source = toys.save_toy(tmp_path / "source", family)
    written = export(source, "q8_0", tmp_path / "out.gguf", llama_cpp=checkout, exclude="token_embd*")
    assert types_of(written.path)["token_embd.weight"] == family.float_type.upper()
    assert_runs_as_in_transformers(written.path, source)


@pytest.mark.slow
def test_a_tokenizer_that_needs_the_models_code_is_refused(tmp_path, checkout):
    source = with_own_code(copy_of("nemotron-h", tmp_path), tmp_path / "trace")
    (source / "tokenizer.json").unlink()
    with pytest.raises(ValueError, match=r"^[^\n]* without the model's own code, which fewbits never runs[^\n]*$"):
        export(source, "q8_0", tmp_path / "out.gguf", llama_cpp=checkout)
    assert os.listdir(tmp_path) == ["Toy-Chat"]


def test_the_view_has_no_code_and_names_none(tmp_path):
    source = with_own_code(copy_of("bert", tmp_path), tmp_path / "trace")
    nested = {"auto_map": {"AutoConfig": "other/repository--own.Config"}, "size": 3}
    edit_json(source / "config.json", text_config=nested, configuration_files=["config.4.0.json"])
    for name in ("preprocessor_config.json", "processor_config.json", "1_Pooling/config.json", "config.4.0.json"):
        (source / name).write_text(json.dumps({"parts": [nested]}))
    (source / "notes.txt").write_text("private")
    (source / "model.safetensors").rename(source / "weights.safetensors")
    with view_of(open_source(source), []) as view:
        files = {path.relative_to(view.folder).as_posix(): path for path in view.folder.rglob("*") if path.is_file()}
        assert not files.keys() & {"own.py", "notes.txt", "config.4.0.json"}
        assert not any(b"auto_map" in path.read_bytes() for path in files.values())
        assert "configuration_files" not in files["config.json"].read_text()
        assert json.loads(files["1_Pooling/config.json"].read_text()) == {"parts": [{"size": 3}]}
        assert files["model-00000.safetensors"].samefile(source / "weights.safetensors")


@pytest.fixture
def vision_model(tmp_path):
    source = save_family(tmp_path / "source", "gemma3", torch.bfloat16)
    save_gemma(source)
    processor = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 4}
    (source / "preprocessor_config.json").write_text(json.dumps(processor))
    return source


@pytest.mark.slow
def test_a_vision_model_of_our_own_families_gets_its_projector(tmp_path, vision_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    alone = export(vision_model, "q8_0", "alone.gguf")
    assert alone.projector is None and "--llama-cpp" in str(alone) and "--mmproj" not in str(alone)

    written = export(vision_model, "q8_0", "out.gguf", llama_cpp=LLAMA_CPP)
    assert sorted(os.listdir()) == ["alone.gguf", "mmproj-out.gguf", "out.gguf", "source"]
    assert written.path.read_bytes() == alone.path.read_bytes() and written.nbytes == alone.nbytes
    assert "\n  llama-server -m out.gguf --mmproj mmproj-out.gguf\n" in str(written)
    assert "left out" not in str(written)
    assert fields_of(written.projector)["clip.projector_type"] == "gemma3"
    assert types_of(written.projector)["v.blk.0.attn_q.weight"] == "BF16"

    written.path.unlink()
    with pytest.raises(FileExistsError, match=r"mmproj-out\.gguf already exists"):
        export(vision_model, "q8_0", "out.gguf", llama_cpp=LLAMA_CPP)
    assert export(vision_model, "q8_0", "out.gguf", llama_cpp=LLAMA_CPP, mmproj=False).projector is None


def stand_in(folder, main, start=""):
    """A checkout whose converter knows a few families, and runs `main` with its output's path in `out`."""
    for package in ("conversion", "gguf-py/gguf", "transformers"):
        (folder / package).mkdir(parents=True)
    for module in ("__init__", "dynamic_module_utils"):
        (folder / "transformers" / f"{module}.py").touch()
    script = f"""
import json, os, shutil, sys, types
{start}
class ModelBase:
    supports_mtp_export = False
    filter_tensors = None
    load_hparams = staticmethod(lambda folder, _: json.loads((folder / "config.json").read_text()))
class ModelType:
    TEXT, MMPROJ = 1, 2
gguf = types.SimpleNamespace(GGUFReader=lambda path: types.SimpleNamespace(tensors=[1]))
get_model_architecture = lambda settings, _: settings["architectures"][0]
def get_model_class(name, mmproj):
    if not name.startswith(("Bert", "Gemma3", "Lfm2", "Llama")):
        raise NotImplementedError
    return ModelBase
def main():
    out = sys.argv[sys.argv.index("--outfile") + 1]
    {main}
"""
    (folder / "convert_hf_to_gguf.py").write_text(script)
    return folder


@pytest.mark.parametrize(
    ("name", "start", "main", "error", "cause"),
    [
        ("bert", "import absent.part", "pass", ImportError, "needs absent. Install it with: pip install absent"),
        ("gemma4", "", "pass", ValueError, "does not know Gemma4ForCausalLM"),
        ("bert", "", "raise ValueError(f'a\\nb in {sys.argv[1]}')", ValueError, r"failed on \S+bert: a b in \S+bert$"),
        ("bert", "", "open(out, 'w'); assert not out", ValueError, "AssertionError at .*assert not out"),
        ("bert", "", "raise OSError(28, 'full')", OSError, "No space left on device for the converter"),
        ("bert", "", "os.kill(os.getpid(), 9)", ValueError, "killed, most likely for lack of memory"),
        ("bert", "", "sys.exit('it gave up')", ValueError, r"status 1 \(it gave up\)"),
    ],
    ids=["import", "architecture", "error", "assertion", "disk", "kill", "exit"],
)
def test_a_failure_costs_one_line_and_leaves_nothing(tmp_path, name, start, main, error, cause):
    checkout = stand_in(tmp_path / "checkout", main, start)
    with pytest.raises(error, match=cause) as caught:
        export(folder_of(name), "q8_0", tmp_path / "out.gguf", llama_cpp=checkout)
    assert "\n" not in str(caught.value) and os.listdir(tmp_path) == ["checkout"]


def test_a_ladder_has_one_projector_for_all_its_files(tmp_path, vision_model):
    checkout = stand_in(tmp_path / "checkout", "open(out, 'w').write('tower')")
    ladder = export(vision_model, ["q4_0", "q8_0"], tmp_path / "out", llama_cpp=checkout)
    assert list(ladder.path.glob("*mmproj*")) == [ladder.projector] and ladder.projector.read_text() == "tower"
    assert ladder.projector.name == "mmproj-source-BF16.gguf" and ladder.files["Q8_0"].projector == ladder.projector
    assert ladder.projector.name in (ladder.path / "README.md").read_text()


def test_a_model_and_its_projector_appear_together_or_not_at_all(tmp_path, vision_model):
    with pytest.raises(ValueError, match=r"on the projector .* add --no-mmproj"):
        export(vision_model, "q8_0", tmp_path / "out.gguf", llama_cpp=stand_in(tmp_path / "failing", "{}['mean']"))

    edit_weights(vision_model, lambda weights: weights["language_model.model.norm.weight"].fill_(torch.nan))
    with pytest.raises(ValueError, match="NaN"):
        export(vision_model, "q8_0", tmp_path / "out.gguf", llama_cpp=stand_in(tmp_path / "working", "open(out, 'w')"))
    assert sorted(os.listdir(tmp_path)) == ["failing", "source", "working"]


def test_our_own_family_goes_to_the_converter_only_for_a_tokenizer_that_we_do_not_know(tmp_path):
    checkout = stand_in(tmp_path / "checkout", "sys.exit('it ran')")
    source = shutil.copytree(TINY_LLAMA, tmp_path / "source")
    export(source, "q8_0", tmp_path / "known.gguf", llama_cpp=checkout)
    save_tokenizer(source, trained_bytes("other"))
    with pytest.raises(ValueError, match="it ran"):
        export(source, "q8_0", tmp_path / "unknown.gguf", llama_cpp=checkout)


def test_dense_modules_that_the_converter_drops_are_refused(tmp_path):
    source = copy_of("bert", tmp_path)
    (source / "modules.json").write_text(
        json.dumps([{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}])
    )
    checkout = stand_in(tmp_path / "checkout", f"shutil.copy({str(converted('bert'))!r}, out)")
    with pytest.raises(ValueError, match="without the module Dense"):
        export(source, "q8_0", tmp_path / "out.gguf", llama_cpp=checkout)


def test_a_converted_file_that_llama_cpp_cannot_load_is_refused(tmp_path):
    damaged = tmp_path / "damaged.gguf"
    damaged.write_bytes(converted("lfm2").read_bytes().replace(b"blk.0.shortconv.conv.", b"blk.0.shortconv.CONV."))
    checkout = stand_in(tmp_path / "checkout", f"shutil.copy({str(damaged)!r}, out)")
    with pytest.raises(ValueError, match=r"the converter's file is of no use: .*blk\.0\.shortconv\.conv"):
        export(folder_of("lfm2"), "q8_0", tmp_path / "out.gguf", llama_cpp=checkout)


@pytest.mark.slow
def test_a_run_on_text_goes_on_from_its_converted_file(tmp_path, text, caplog):
    source = copy_of("lfm2", tmp_path)
    runs = tmp_path / "runs"
    main = f"shutil.copy({str(converted('lfm2'))!r}, out); open({str(runs)!r}, 'a').write('x')"
    checkout = stand_in(tmp_path / "checkout", main)
    run = partial(export, source, "q4_0", tmp_path / "out.gguf", text=text, samples=2, seq_len=32, llama_cpp=checkout)

    def cut_off_after(conversions, done, total):
        if len(list(tmp_path.glob(".out.gguf.fewbits-resume/conversion-*/*/checksums.json"))) == conversions:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(progress=partial(cut_off_after, 1))
    edit_json(source / "tokenizer_config.json", chat_template="another")
    with pytest.raises(KeyboardInterrupt):
        run(progress=partial(cut_off_after, 2))
    assert runs.read_text() == "xx"

    with caplog.at_level("INFO", "fewbits"):
        written = run()
    assert runs.read_text() == "xx" and "Resuming the conversion" in caplog.text
    assert written.loading.is_checked and 0 < written.kl < 0.1 and not list(tmp_path.glob(".out*"))


def test_what_can_be_known_is_refused_before_the_converter_runs(tmp_path, monkeypatch):
    source = folder_of("lfm2")
    never = stand_in(tmp_path / "checkout", "pass", start="raise SystemExit('it ran')")
    out = tmp_path / "out.gguf"
    with pytest.raises(ValueError, match=r"is lfm2, .* --llama-cpp llama_cpp_python-.* pip download .*==0\.\d"):
        export(source, "q8_0", out)
    with pytest.raises(FileNotFoundError, match=r"--llama-cpp .* has no convert_hf_to_gguf\.py"):
        export(source, "q8_0", out, llama_cpp=tmp_path)
    with pytest.raises(ValueError, match="--llama-cpp makes a GGUF"):
        export(source, "int8", tmp_path / "folder", llama_cpp=never)
    plan = fewbits.plan(fewbits.analyze(source, ["q4_0", "q8_0"]), bits=6, target="gguf")
    with pytest.raises(ValueError, match="the plan names the tensors of"):
        export(source, plan, out, llama_cpp=never)
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"converting it, with the export, needs 4\.\d+ MB"),
    ):
        patch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=3_000_000))
        export(source, "q8_0", out, llama_cpp=never)

    monkeypatch.setenv("FEWBITS_LLAMA_CPP", str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match=r"FEWBITS_LLAMA_CPP .* has no"):
        export(source, "q8_0", out)
    export(TINY_LLAMA, "q8_0", out)


def test_the_advice_leads_to_the_converter():
    ladder = fewbits.analyze(folder_of("lfm2")).advice["ladders"][0]
    assert ladder["reason"].endswith("/vendor/llama.cpp -f Q4_K_M -o lfm2-Q4_K_M.gguf")

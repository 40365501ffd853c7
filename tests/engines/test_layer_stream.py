"""Running a model a layer at a time, against transformers running it whole."""

import sys

import pytest
import torch

import fewbits
from tests.support import TINY_LLAMA, output_of
from tests.support.families import DEEPSEEK, FAMILIES, load_family, save_family
from tests.support.language_models import CT, SHORT, divergence, original, random_model, tokens_of

CAUSAL = [name for name, family in FAMILIES.items() if "Causal" in family.auto or "Image" in family.auto]


@pytest.mark.quick_cases("llama", "qwen3_moe", "gemma3", "gpt2")
@pytest.mark.parametrize("name", CAUSAL)
def test_the_measured_kl_is_that_of_the_loaded_export(tmp_path, text, name):
    source = save_family(tmp_path / "source", name)
    written = fewbits.export(
        source, "mxfp4", tmp_path / "out", target=CT, text=text, eval_text=text, samples=8, seq_len=32
    )
    # transformers leaves experts that it decodes from mxfp4 in bfloat16.
    models = [load_family(folder, name).float() for folder in (source, written.path)]
    assert written.kl == pytest.approx(divergence(*models, tokens_of(source, text, 0, 8, 32)), rel=1e-3)
    audit = fewbits.diff(source, written.path, text=text, samples=2, seq_len=32)
    assert audit.kl == pytest.approx(divergence(*models, tokens_of(source, text, 0, 2, 32)), rel=1e-3)
    assert "held in memory" not in " ".join(written.notes)


@pytest.mark.slow
def test_layers_that_pass_more_than_hidden_states_are_run_together(tmp_path, text):
    settings = DEEPSEEK | {
        "index_head_dim": 16,
        "index_n_heads": 2,
        "indexer_types": ["full", "shared"],
        "index_topk": 8,
    }
    source = random_model(tmp_path / "source", "glm_moe_dsa", **settings)
    written = fewbits.export(
        source, "mxfp4", tmp_path / "out", target=CT, text=text, eval_text=text, samples=8, seq_len=32
    )
    expected = divergence(original(source), original(written.path).float(), tokens_of(source, text, 0, 8, 32))
    assert written.kl == pytest.approx(expected, rel=1e-3) and "held in memory" in " ".join(written.notes)
    assert fewbits.analyze(source, "mxfp4", text=text, samples=2, seq_len=32).totals[0]["kl"] > 0


def exhaust_a_gpu(*_):
    raise torch.OutOfMemoryError("CUDA error")


@pytest.mark.parametrize("exhaust", [lambda *_: torch.empty(1 << 60, dtype=torch.uint8), exhaust_a_gpu])
def test_running_out_of_memory_while_probing_is_reported(text, monkeypatch, exhaust):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", exhaust)
    monkeypatch.setattr(
        "fewbits._engines.transformers.stream.LayerStream._join_layers", lambda _: pytest.fail("the model was held")
    )
    with pytest.raises(MemoryError):
        fewbits.analyze(TINY_LLAMA, "mxfp4", text=text, samples=2, seq_len=16)


@pytest.mark.slow
def test_spilling_changes_nothing(tmp_path, text, monkeypatch):
    def run(name):
        written = fewbits.export(source, "nvfp4", tmp_path / name, target=CT, text=text, samples=40, seq_len=64)
        return (written.path / "model.safetensors").read_bytes(), written.kl

    source = save_family(tmp_path / "source", "llama")
    in_memory = run("memory")
    monkeypatch.setattr("fewbits._engines.memory._MOST_ACTIVATIONS", 1e6)
    assert run("disk") == in_memory


MEASURING = """
import fewbits._engines.transformers.opening as opening
from fewbits._cli import run

expected = []
opening.announce = lambda work, seconds, memory, disk, always: expected.append(memory)
assert not any(map(run, {commands}))
print(max(expected), 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_no_command_holds_the_whole_model(tmp_path, text):
    """The deep model's layers have 300 MB in float32, and 150 MB as stored."""

    def memory(depth):
        """Return the most bytes that a command expected, and the peak."""
        sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": depth}
        source, out = str(random_model(tmp_path / f"{depth}", dtype=torch.bfloat16, **sizes)), f"{tmp_path}/out{depth}"
        on_text = ["--text", str(text), "--samples", "2", "--seq-len", "32"]
        commands = [
            ["quantize", source, "-f", "mxfp4", "--target", CT, "-o", out, "--effort", "fast", *on_text],
            ["analyze", source, "-f", "mxfp4", *on_text],
            ["diff", source, out, *on_text],
        ]
        expected, peak = output_of(MEASURING.format(commands=commands)).split()[-2:]
        return float(expected), float(peak)

    # Compiling a kernel takes memory too.
    fewbits.export(random_model(tmp_path / "warm"), "mxfp4", tmp_path / "warmed", target=CT, text=text, **SHORT)
    shallow_expected, shallow_peak = memory(2)
    deep_expected, deep_peak = memory(24)
    assert deep_peak - shallow_peak < 80e6
    assert deep_peak <= deep_expected < shallow_expected + 80e6

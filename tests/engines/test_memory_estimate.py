"""The memory that a run with text expects, against what it then takes."""

import json
import sys

import pytest
import torch

import fewbits
from tests.support import TINY_LLAMA, output_of
from tests.support.language_models import random_model

MEASURING = """
import json, torch, fewbits, fewbits._engines.transformers.opening as opening

def status(field):
    return 1024 * int(open("/proc/self/status").read().partition(field + ":")[2].split()[0])

torch.set_num_threads(1)  # Each thread has buffers of its own.
expected = []
opening.announce = lambda work, seconds, memory, disk, always: expected.append(memory)
for source, scheme, path, options in json.loads({runs!r}):
    before = status("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
    fewbits.export(source, scheme, path, effort="fast", **options)
    print("measured", expected.pop(), before, status("VmHWM"))
"""
FEW_TOKENS = {"samples": 2, "seq_len": 32}
LONG_SAMPLES = {"samples": 2, "seq_len": 1024}
SINKS = {"head_dim": 16, "num_attention_heads": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 8}
#: By what takes most of its memory: a run's family, settings, scheme and options.
RUNS = {
    "libraries": ("llama", {}, "int8", FEW_TOKENS),
    "hessians": ("llama", {"intermediate_size": 5120}, "int8", FEW_TOKENS),
    "head": ("llama", {"vocab_size": 200_000, "hidden_size": 128}, "int8", FEW_TOKENS),
    "attention": ("bloom", {"num_attention_heads": 16}, "int8", LONG_SAMPLES),
    "attention with sinks": ("gpt_oss", SINKS, "int8", LONG_SAMPLES),
    "experts": ("qwen3_moe", EXPERTS, None, {"samples": 4, "seq_len": 512, "size": "6MB"}),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_expected_memory_is_at_least_the_peak(tmp_path, text):
    shared = {"dtype": torch.bfloat16, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    arguments = []
    for name, (family, settings, scheme, options) in RUNS.items():
        source = random_model(tmp_path / name, family, **shared, **settings)
        arguments.append((source, scheme, tmp_path / f"{name}-out", {"text": text} | options))
    output = output_of(MEASURING.format(runs=json.dumps(arguments, default=str)))
    figures = [[*map(float, line.split()[1:])] for line in output.splitlines() if line.startswith("measured")]

    for_libraries = figures[0][0]
    for name, (expected, before, peak) in zip(RUNS, figures, strict=True):
        # The experts' peak varies from run to run, and has come to 0.39 of the estimate.
        assert peak <= expected < 3.5 * peak, name
        # The margin on the libraries' memory would hide a missing term, which on a large model is gigabytes.
        if name != "libraries":
            assert peak - before < 1.2 * (expected - for_libraries), name


def test_too_little_memory_is_refused_before_the_model_is_loaded(text, monkeypatch):
    monkeypatch.setattr("fewbits._engines.memory.available_memory", lambda _: 5e8)
    monkeypatch.setattr("fewbits._engines.transformers.stream.LayerStream", None)
    with pytest.raises(ValueError, match="500 MB is free"):
        fewbits.analyze(TINY_LLAMA, text=text)

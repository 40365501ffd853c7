"""The memory that a run with text expects, against what it then takes."""

import json
import sys

import pytest
import torch
import transformers

import fewbits
from fewbits._architectures import architecture_of
from fewbits._engines.transformers.model_sizes import sizes_of
from fewbits._engines.transformers.needs import Work, needs_of
from tests.support import TINY_LLAMA, output_of
from tests.support.language_models import random_model

MEASURING = """
import json, fewbits, fewbits._engines.transformers.opening as opening
opening.announce = lambda work, seconds, memory, disk, always: print("expected", memory)
for source, scheme, path, options in json.loads({runs!r}):
    open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
    fewbits.export(source, scheme, path, effort="fast", **options)
    print("peak", 1024 * int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_expected_memory_is_at_least_the_peak(tmp_path, text):
    """Attention that holds all its scores, as gpt-oss's does; then a plan for a size, with experts."""
    shared = {"dtype": torch.bfloat16, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    sinks = {"head_dim": 16, "num_attention_heads": 16, "num_local_experts": 4, "num_experts_per_tok": 2}
    experts = {"hidden_size": 256, "moe_intermediate_size": 256, "num_experts": 32, "num_experts_per_tok": 8}
    runs = [
        ("bloom", {"num_attention_heads": 16}, "int8", {"samples": 2, "seq_len": 1024}),
        ("gpt_oss", sinks, "int8", {"samples": 2, "seq_len": 1024}),
        ("qwen3_moe", experts, None, {"samples": 4, "seq_len": 512, "size": "6MB"}),
    ]
    arguments = [
        (
            random_model(tmp_path / kind, kind, **shared, **settings),
            scheme,
            tmp_path / f"{kind}-out",
            {"text": text} | more,
        )
        for kind, settings, scheme, more in runs
    ]
    lines = output_of(MEASURING.format(runs=json.dumps(arguments, default=str))).splitlines()
    expected, peaks = ([float(line.split()[1]) for line in lines if line.startswith(w)] for w in ("expected", "peak"))
    assert len(peaks) == len(runs)
    for each, peak in zip(expected, peaks, strict=True):
        assert peak <= each < 2.5 * peak


def test_memory_is_judged_first_and_does_not_grow_with_depth(text, monkeypatch):
    layer = [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (14336, 4096), (14336, 4096), (4096, 14336)]
    config = transformers.LlamaConfig(num_attention_heads=32)

    def needed(depth):
        shapes = {f"model.layers.{n}.{part}.weight": shape for n in range(depth) for part, shape in enumerate(layer)}
        shapes["lm_head.weight"] = (128256, 4096)
        sizes = sizes_of(shapes, architecture_of("llama", shapes), config)
        return needs_of(sizes, config, Work(16, 512, calibrates=True, predicts=True, feeds_rows=True)).memory

    assert 4 * 14336**2 < needed(2) == needed(32) < 10e9
    monkeypatch.setattr("fewbits._engines.transformers.memory.available_memory", lambda _: 5e8)
    with pytest.raises(ValueError, match="500 MB is free"):
        fewbits.analyze(TINY_LLAMA, text=text)

"""FP8 with dynamic activations, without text, against llm-compressor's model-free route. It needs 16 GB of disk.

Usage: python fp8_streaming.py PEER_PYTHON, a Python that has llm-compressor.
"""

import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from scale import PEAK, WEIGHT
from timing import against, print_machine, print_table, run

HIDDEN, INNER, KEYS = 4096, 14336, 1024
LAYER = {
    **{f"self_attn.{part}_proj": (KEYS if part in "kv" else HIDDEN, HIDDEN) for part in "qkvo"},
    **{"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)},
    **{"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)},
}
PEER = """import os, sys
from llmcompressor import model_free_ptq
ignore, cores = ["lm_head", "model.embed_tokens"], len(os.sched_getaffinity(0))
model_free_ptq(*sys.argv[1:], scheme="FP8_DYNAMIC", ignore=ignore, device="cpu", max_workers=cores)
print(open("/proc/self/status").read())"""


def generate(folder, layers):
    """Layers of an 8B Llama, 436 MB each, a shard for each."""
    shards = [{f"model.layers.{n}.{part}.weight": shape for part, shape in LAYER.items()} for n in range(layers)]
    shards[0] |= {"model.embed_tokens.weight": (1024, HIDDEN), "lm_head.weight": (1024, HIDDEN)}
    shards[0] |= {"model.norm.weight": (HIDDEN,)}
    folder.mkdir()
    for number, shard in enumerate(shards):
        save_file({name: np.resize(WEIGHT, shape) for name, shape in shard.items()}, folder / f"{number}.safetensors")
    files = {name: f"{number}.safetensors" for number, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": layers, "vocab_size": 1024}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def measured(*command):
    """Seconds and peak MB of a command whose last argument is its output."""
    run("sync")
    output, seconds = run(*command)
    shutil.rmtree(command[-1])
    return seconds, int(re.search(r"VmHWM:\s*(\d+)", output)[1]) * 1024 / 1e6


def ours(source):
    arguments = "-f", "fp8_e4m3", "--activations", "fp8_e4m3", "-o", source.with_name("out")
    return measured(sys.executable, "-c", PEAK, "quantize", source, *arguments)


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as work:
        small, large = generate(Path(work, "small"), 2), generate(Path(work, "large"), 23)
        _, at_small, at_large = ours(small), ours(small), ours(large)
        theirs = measured(sys.argv[1], "-c", PEER, large, large.with_name("out"))
    cases = {"fewbits, 0.9 GB": at_small, "fewbits, 10 GB": at_large, "llm-compressor, 10 GB": theirs}
    print_table(["", "seconds", "peak MB"], [[name, f"{s:.1f}", f"{mb:.0f}"] for name, (s, mb) in cases.items()])
    print(
        f"\n{theirs[0] / at_large[0]:.1f} times as fast; the target is {against(theirs[0] / at_large[0], at_least=3)}"
    )

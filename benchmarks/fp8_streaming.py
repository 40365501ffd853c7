"""FP8 with dynamic activations, without text, against llm-compressor's model-free route. It needs 16 GB of disk."""

import argparse
import json
import shutil
import tempfile
from argparse import Namespace
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from figures import Table, parse_options
from generated_llama import LLAMA_8B
from peers import current_sources
from scale import WEIGHT
from timing import FEWBITS_WITH_PEAK, run, use_threads

THREADS = 2
VOCABULARY = 1024
PEER = f"""import sys
from llmcompressor import model_free_ptq
ignore = ["lm_head", "model.embed_tokens"]
model_free_ptq(*sys.argv[1:], scheme="FP8_DYNAMIC", ignore=ignore, device="cpu", max_workers={THREADS})
print(open("/proc/self/status").read())"""


@cache
def generated(work: Path, layers: int) -> Path:
    """Write layers of an 8B Llama, 436 MB each, with a shard for each."""
    hidden = LLAMA_8B.hidden
    shards = [
        {f"model.layers.{layer}.{part}.weight": shape for part, shape in LLAMA_8B.layer.items()}
        for layer in range(layers)
    ]
    shards[0] |= {
        "model.embed_tokens.weight": (VOCABULARY, hidden),
        "lm_head.weight": (VOCABULARY, hidden),
        "model.norm.weight": (hidden,),
    }
    folder = work / f"{layers}-layers"
    folder.mkdir()
    for number, shard in enumerate(shards):
        save_file({name: np.resize(WEIGHT, shape) for name, shape in shard.items()}, folder / f"{number}.safetensors")
    files = {name: f"{number}.safetensors" for number, shard in enumerate(shards) for name in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": LLAMA_8B.intermediate,
        "num_key_value_heads": LLAMA_8B.kv_heads,
        "num_hidden_layers": layers,
        "vocab_size": VOCABULARY,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def measured(source: Path, *command: object) -> dict[str, float]:
    """Run a command that takes its output as a last argument."""
    out = source.with_name("out")
    run("sync")
    done = run(*command, out)
    shutil.rmtree(out)
    gigabytes = sum(file.stat().st_size for file in source.iterdir()) / 1e9
    return {"gigabytes": gigabytes, "seconds": done.seconds, "peak": done.peak_megabytes}


def compare(options: Namespace, work: Path) -> None:
    def ours(layers: int) -> dict[str, float]:
        source = generated(work, layers)
        flags = "-f", "fp8_e4m3", "--activations", "fp8_e4m3"
        return measured(source, *FEWBITS_WITH_PEAK, "quantize", source, *flags, "-o")

    def theirs(layers: int) -> dict[str, float]:
        source = generated(work, layers)
        return measured(source, options.peer_python, "-c", PEER, source)

    def cells(program: str, found: dict[str, float]) -> list[str]:
        return [f"{program}, {found['gigabytes']:.2g} GB", f"{found['seconds']:.1f}", f"{found['peak']:,.0f}"]

    table = Table("fp8-streaming", options)
    current_sources()  # The peer has its bytecode too.
    ours(2)  # This may compile kernels.
    small = table.measure("small", ours, 2)
    large = table.measure("large", ours, options.layers)
    peer = table.measure("llm-compressor", theirs, options.layers)
    rows = [
        [*cells("fewbits", small), ""],
        [*cells("fewbits", large), f"{peer['seconds'] / large['seconds']:.1f}"],
        [*cells("llm-compressor", peer), ""],
    ]
    table.finish(["work", "seconds", "peak MB", "times as fast"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python that has llm-compressor")
    parser.add_argument("--layers", type=int, default=23, help="of the large checkpoint")
    options = parse_options(parser)
    use_threads(THREADS)
    with tempfile.TemporaryDirectory() as work:
        compare(options, Path(work))

"""A random bfloat16 Llama of any size, which `fewbits analyze` advises on as on a real one."""

import json
import math
import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download

import fewbits

#: A layer has the shapes of Llama 3.2 3B's.
HIDDEN = 3072
INTERMEDIATE = 8192
HEADS = 24
KV_HEADS = 8
KV_WIDTH = HIDDEN // HEADS * KV_HEADS
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV_WIDTH, HIDDEN),
    "self_attn.v_proj": (KV_WIDTH, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}


def generate_llama(folder, nbytes, *, tokenizer_of):
    """Write as many layers as come nearest to `nbytes`. `tokenizer_of` is the hub id of a Llama."""
    donor = Path(snapshot_download(tokenizer_of, allow_patterns=["config.json", "tokenizer*.json"]))
    folder.mkdir()
    for file in donor.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((donor / "config.json").read_text())

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], HIDDEN), "model.norm.weight": (HIDDEN,)}
    layers = max(1, round((nbytes - _bytes_of(shapes)) / _bytes_of(LAYER)))
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in LAYER.items()}
    config |= {
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": layers,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config))
    _write_random(folder / "model.safetensors", shapes)
    return folder


def _bytes_of(shapes):
    return sum(2 * math.prod(shape) for shape in shapes.values())


def _write_random(path, shapes):
    """Hold one tensor at a time. No two are alike, so the planner has no ties to make its work easy."""
    entries = {}
    end = 0
    for name, shape in shapes.items():
        start = end
        end += 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    generator = fewbits.random.Generator(0)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for shape in shapes.values():
            file.write(generator.normal(0, 0.02, shape, dtype=ml_dtypes.bfloat16).view(np.uint8))
        os.fsync(file.fileno())

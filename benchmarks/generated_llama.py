"""A random bfloat16 Llama of any size, which fewbits treats as a real one."""

import json
import math
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import fewbits

Shapes = dict[str, tuple[int, ...]]


class Width(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int

    @property
    def layer(self) -> Shapes:
        kv_width = self.hidden // self.heads * self.kv_heads
        return {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (self.hidden, self.hidden),
            "self_attn.k_proj": (kv_width, self.hidden),
            "self_attn.v_proj": (kv_width, self.hidden),
            "self_attn.o_proj": (self.hidden, self.hidden),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }


LLAMA_3B = Width(3072, 8192, heads=24, kv_heads=8)
LLAMA_8B = Width(4096, 14336, heads=32, kv_heads=8)
LLAMA_70B = Width(8192, 28672, heads=64, kv_heads=8)


def generate_llama(folder: Path, width: Width, layers: int, *, donor: Path, **settings: object) -> Path:
    """Write a Llama with the tokenizer of the Llama in `donor`, and its config but for the sizes and `settings`."""
    folder.mkdir()
    for file in donor.glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((donor / "config.json").read_text())
    config |= {
        "hidden_size": width.hidden,
        "intermediate_size": width.intermediate,
        "num_attention_heads": width.heads,
        "num_key_value_heads": width.kv_heads,
        "head_dim": width.hidden // width.heads,
        "num_hidden_layers": layers,
        **settings,
    }
    (folder / "config.json").write_text(json.dumps(config))

    embedding = (config["vocab_size"], width.hidden)
    shapes = {"model.embed_tokens.weight": embedding, "model.norm.weight": (width.hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = embedding
    for layer in range(layers):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in width.layer.items()}
    _write_random(folder / "model.safetensors", shapes)
    return folder


def _write_random(path: Path, shapes: Shapes) -> None:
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
            is_norm = len(shape) == 1
            mean = 1 if is_norm else 0
            file.write(generator.normal(mean, 0.02, shape, dtype=ml_dtypes.bfloat16).view(np.uint8))
        os.fsync(file.fileno())

"""How GGUF lays out the formats that we share with it, and what it calls a Llama's tensors."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._ops import Quantized


class Layout(NamedTuple):
    """A record is the scales of `blocks` blocks, and then their codes."""

    type_name: str
    blocks: int
    block_bytes: int
    scale_dtype: str
    #: Q4_0 counts up from -8, where we use two's complement.
    flipped_bits: int = 0

    @property
    def scale_bytes(self) -> int:
        return self.blocks * np.dtype(self.scale_dtype).itemsize


LAYOUTS = {
    "mxfp4": Layout("MXFP4", 1, 16, "u1"),
    "nvfp4": Layout("NVFP4", 4, 8, "u1"),
    "iq4_nl": Layout("IQ4_NL", 1, 16, "<f2"),
    "int4": Layout("Q4_0", 1, 16, "<f2", 0x88),
    "int8": Layout("Q8_0", 1, 32, "<f2"),
}
_MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    **{
        f"model.layers.#.{ours}": f"blk.#.{theirs}"
        for ours, theirs in {
            "input_layernorm": "attn_norm",
            "post_attention_layernorm": "ffn_norm",
            "self_attn.o_proj": "attn_output",
            **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
            **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
            **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        }.items()
    },
}
_FROM_GGUF = {theirs: ours for ours, theirs in _MODULES.items()}
_LOW_NIBBLES = 0x0F0F0F0F0F0F0F0F


def to_records(quantized: Quantized) -> NDArray[np.uint8]:
    """One row of records for each row of a matrix."""
    layout, codes, rows = LAYOUTS[quantized.scheme.format.name], quantized.codes, quantized.shape[0]
    if quantized.scheme.format.element.bits == 4:
        # Our byte j holds values 2j and 2j + 1. Theirs holds value j of each half of the block.
        halves = codes.view(f"<u{layout.block_bytes // 2}").reshape(-1, 2)
        even, odd = _exchange_nibbles(halves[:, 0], halves[:, 1])
        codes = (even.astype("<u2") | odd.astype("<u2") << 8).view(np.uint8) ^ layout.flipped_bits
    scales = quantized.scales.astype(layout.scale_dtype).view(np.uint8).reshape(-1, layout.scale_bytes)
    return np.concatenate([scales, codes.reshape(len(scales), -1)], axis=1).reshape(rows, -1)


def from_records(records: NDArray[np.uint8], format: str, shape: tuple[int, ...], tensor_scale: Any) -> Quantized:
    layout = LAYOUTS[format]
    records = records.reshape(-1, layout.scale_bytes + layout.blocks * layout.block_bytes)
    scales, codes = records[:, : layout.scale_bytes].copy(), records[:, layout.scale_bytes :] ^ layout.flipped_bits
    if format != "int8":
        pairs, word = codes.view("<u2").ravel(), f"<u{layout.block_bytes // 2}"
        halves = _exchange_nibbles(pairs.astype(np.uint8).view(word), (pairs >> 8).astype(np.uint8).view(word))
        codes = np.stack([half.view(word) for half in halves], axis=1).view(np.uint8)
    parts = codes.reshape(*shape[:-1], -1), scales.view(layout.scale_dtype).reshape(*shape[:-1], -1)
    return Quantized(*parts, shape=shape, scheme=format, tensor_scale=tensor_scale)


def gguf_name(name: str) -> str | None:
    return _renamed(name, _MODULES)


def transformers_name(name: str) -> str | None:
    return _renamed(name, _FROM_GGUF)


def is_rotated(name: str) -> bool:
    """Whether rotary embeddings turn this tensor's outputs."""
    return re.search(r"\.[qk]_proj\.(weight|bias)$", name) is not None


def reordered(rows: NDArray[Any], head: int, *, to_gguf: bool) -> NDArray[Any]:
    """A rotated pair is rows j and j + head / 2 in transformers, and neighbours in llama.cpp's Llama."""
    return (
        rows.reshape(-1, *((2, head // 2) if to_gguf else (head // 2, 2)), *rows.shape[1:])
        .swapaxes(1, 2)
        .reshape(rows.shape)
    )


def _exchange_nibbles(first: NDArray[Any], second: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The bytes of two arrays of words, with each high nibble of the first swapped for the low one of the second."""
    differing = (first >> 4 ^ second) & (_LOW_NIBBLES & np.iinfo(first.dtype).max)
    return (first ^ differing << 4).view(np.uint8), (second ^ differing).view(np.uint8)


def _renamed(name: str, modules: dict[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    layer = re.search(r"(?<=\.)\d+(?=\.)", module)
    renamed = modules.get(module.replace(layer[0], "#", 1) if layer else module)
    return f"{renamed.replace('#', layer[0] if layer else '')}.{kind}" if renamed else None

"""A Llama's config.json as GGUF metadata. Anything that llama.cpp would silently run differently is refused."""

import math
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._words import first_few

#: Settings that must have these values, which are also their defaults.
_FIXED = {"hidden_act": "silu", "partial_rotary_factor": 1, "rope_interleaved": False}
_FIXED_IN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


class Llama:
    def __init__(self, checkpoint: Checkpoint) -> None:
        config = self.config = checkpoint.config
        if (family := checkpoint.architecture.gguf) is None or not family.is_written:
            found = f"is {config.get('model_type')}" if config else "has no config.json"
            raise ValueError(f"gguf is written for the Llama architecture, and {checkpoint.label} {found}")
        self.family = family
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise ValueError(f"config.json has an unknown rope scaling: {rope}")
        self.rope, self.notes = config | rope, list[str]()
        self.rope_type = rope.get("rope_type") or rope.get("type") or "default"
        if self.rope_type not in ("default", "linear", "llama3", "yarn"):
            raise ValueError(f"gguf cannot hold the rope scaling {self.rope_type!r}; it takes linear, llama3 and yarn")
        for key, value in (_FIXED | (_FIXED_IN_YARN if self.rope_type == "yarn" else {})).items():
            if self.rope.get(key) not in (None, value):
                raise ValueError(f"gguf's Llama cannot hold {key}={self.rope[key]!r}")

        self.width, self.heads = self._count("hidden_size"), self._count("num_attention_heads")
        self.head, self.vocabulary = self._count("head_dim", self.width // self.heads), self._count("vocab_size")
        self.shared_heads = self._count("num_key_value_heads", self.heads)
        self.shapes = self._check_tensors(checkpoint)
        self.extra_tensors = {"rope_freqs.weight": self._llama3_divisors()} if self.rope_type == "llama3" else {}

    def describe(self, writer: gguf.GGUFWriter) -> None:
        context, default = self._count("max_position_embeddings", 2048), self.family.default_window
        has_window = default and self.config.get("sliding_window", default)
        if has_window and (window := self._count("sliding_window", default)) < context:
            self.notes.append(f"llama.cpp's Llama has no sliding window, so the context is cut to {window} tokens.")
            context = window
        writer.add_context_length(context)
        writer.add_vocab_size(self.vocabulary)
        writer.add_embedding_length(self.width)
        writer.add_block_count(self._count("num_hidden_layers"))
        writer.add_feed_forward_length(self._count("intermediate_size"))
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.shared_heads)
        writer.add_key_length(self.head)
        writer.add_value_length(self.head)
        writer.add_layer_norm_rms_eps(self._number("rms_norm_eps", 1e-6))
        writer.add_rope_dimension_count(self.head)
        writer.add_rope_freq_base(self._number("rope_theta", 10000))
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(self._number("factor"))
        if self.rope_type == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self._count("original_max_position_embeddings", context))

    def _number(self, key: str, default: float | None = None) -> float:
        value = default if self.rope.get(key) is None else self.rope[key]
        if type(value) not in (int, float) or not 0 < value < 2**31:  # type: ignore[operator]
            raise ValueError(f"config.json needs a positive {key}, not {value!r}")
        return float(value)  # type: ignore[arg-type]

    def _count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self._number(key, default))

    def _llama3_divisors(self) -> NDArray[Any]:
        """What each rotary frequency is divided by: 1 for the quick ones, the factor for the slow, a blend between."""
        low, high = self._number("low_freq_factor"), self._number("high_freq_factor")
        if not low < high:
            raise ValueError("config.json's low_freq_factor must be below its high_freq_factor")
        frequencies = self._number("rope_theta", 10000) ** -(np.arange(0, self.head, 2) / self.head)
        turns = self._number("original_max_position_embeddings") * frequencies / (2 * math.pi)
        unscaled = np.clip((turns - low) / (high - low), 0, 1)
        return 1 / (unscaled + (1 - unscaled) / self._number("factor"))

    def _check_tensors(self, checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
        """The tensors to write, which must be exactly those that the configuration describes."""
        width, inner, held = self.width, self._count("intermediate_size"), {t.name: t.shape for t in checkpoint.tensors}
        attention, keys = self.heads * self.head, self.shared_heads * self.head
        layer = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            **{
                f"self_attn.{part}_proj": (rows, width)
                for part, rows in zip("qkv", (attention, keys, keys), strict=True)
            },
            "self_attn.o_proj": (width, attention),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        shapes = {"model.embed_tokens.weight": (self.vocabulary, width), "model.norm.weight": (width,)}
        if not self.config.get("tie_word_embeddings"):
            shapes["lm_head.weight"] = (self.vocabulary, width)
        for number in range(min(self._count("num_hidden_layers"), len(held))):
            for module, shape in layer.items():
                shapes[f"model.layers.{number}.{module}.weight"] = shape
                if len(shape) > 1 and self.config.get("mlp_bias" if "mlp" in module else "attention_bias"):
                    shapes[f"model.layers.{number}.{module}.bias"] = shape[:1]
        for name, shape in shapes.items():
            if held.get(name) != shape:
                raise ValueError(
                    f"config.json calls for {name} of shape {shape}, but the checkpoint has {held.get(name)}"
                )
        if unknown := [
            name for name in held if name not in shapes and not name.endswith(("inv_freq", "lm_head.weight"))
        ]:
            raise ValueError(f"gguf's Llama has no place for {first_few(unknown)}")
        return shapes

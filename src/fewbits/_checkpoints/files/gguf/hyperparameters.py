"""A config.json as llama.cpp's keys, and as the tensors that llama.cpp then expects.

Anything that llama.cpp would silently run differently is refused.
"""

import math
from collections.abc import Mapping
from typing import Any

import gguf

from fewbits._architectures import InGguf
from fewbits._checkpoints.files.gguf.rope import describe_rope
from fewbits._checkpoints.files.gguf.settings import Settings

#: llama.cpp scales Gemma 3's attention by the head's size, but by the width over the heads if it has this many layers.
_LAYERS_OF_GEMMA_27B = 62
_MOST_LAYERS = 512


class Hyperparameters:
    def __init__(self, config: Mapping[str, Any], family: InGguf) -> None:
        settings = Settings.of_model(config, family)
        self.settings = settings
        self.family = family
        self.notes: list[str] = []

        self.width = settings.count("hidden_size")
        self.heads = settings.count("num_attention_heads")
        #: The number of key and value heads.
        self.shared_heads = self.heads
        #: The size of one head.
        self.head = self.width // self.heads
        self.layers = settings.count("num_hidden_layers")
        self.vocabulary = settings.count("vocab_size")
        self.experts = self._if_the_family_has("num_local_experts")
        self.shared_inner = self._if_the_family_has("shared_intermediate_size")
        if family.ropes is None:
            self.inner = settings.count("n_inner", 4 * self.width)
        else:
            self.shared_heads = settings.count("num_key_value_heads", self.heads)
            self.head = settings.count("head_dim", self.head)
            if self.shared_inner and not self.experts:  # The shared MLP is then the only one.
                self.inner = self.shared_inner
            else:
                self.inner = settings.count("intermediate_size")
        self.expert_inner = self._if_the_family_has("moe_intermediate_size") or self.inner

        is_rope_optional = "position_embedding_type" in family.defaults
        self.has_rope = not is_rope_optional or settings.get("position_embedding_type") == "rope"
        self.is_causal = bool(settings.get("is_causal", True))
        if self.experts and self.has_rope:
            self.architecture = family.architecture
        else:
            self.architecture = family.plain_architecture or family.architecture

    @property
    def query_factor(self) -> float:
        """What the queries must be multiplied by, for llama.cpp's fixed scale of attention to give the model's."""
        if "query_pre_attn_scalar" not in self.family.defaults:
            return 1.0
        assumed = self.width // self.heads if self.layers == _LAYERS_OF_GEMMA_27B else self.head
        return math.sqrt(assumed / self.settings.number("query_pre_attn_scalar"))

    def describe(self, writer: gguf.GGUFWriter) -> dict[str, Any]:
        """Write the keys, and return the tensors that go with them."""
        settings = self.settings
        family = self.family
        settings.require(self._fixed_settings(), self.architecture)
        if self.layers > _MOST_LAYERS:
            raise ValueError(f"config.json has num_hidden_layers={self.layers}; llama.cpp takes up to {_MOST_LAYERS}")
        if not family.has_free_head_size and self.head * self.heads != self.width:
            raise ValueError(
                f"llama.cpp's {self.architecture} cannot hold config.json's head_dim={self.head}; it needs "
                "hidden_size / num_attention_heads. Use --target compressed-tensors."
            )
        if not self.is_causal:
            writer.add_causal_attention(False)
        writer.add_context_length(self._describe_window(writer))
        writer.add_vocab_size(self.vocabulary)
        writer.add_embedding_length(self.width)
        writer.add_block_count(self.layers)
        writer.add_feed_forward_length(self.inner)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.shared_heads)
        writer.add_key_length(self.head)
        writer.add_value_length(self.head)
        if family.ropes is not None:
            writer.add_layer_norm_rms_eps(settings.number("rms_norm_eps"))
        for key, setting in family.keys.items():
            if settings.get(setting) is not None:
                writer.add_float32(f"{self.architecture}.{key}", settings.number(setting))
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(settings.count("num_experts_per_tok"))
            writer.add_expert_feed_forward_length(self.expert_inner)
            if self.shared_inner:
                writer.add_expert_shared_feed_forward_length(self.shared_inner)
        if "position_embedding_type" in family.defaults:
            writer.add_rope_scaling_finetuned(self.has_rope)
        if not self.has_rope:
            return {}
        return describe_rope(writer, settings, family, self.head, self._sliding_layers(), self.notes)

    def _fixed_settings(self) -> dict[str, tuple[Any, ...]]:
        """Return those of the family's fixed settings that make a difference in this model."""
        settings = self.settings
        fixed = {"per_layer_config": ({},), **self.family.fixed}
        # The weights of all experts together add up to one anyway.
        if settings.get("num_experts_per_tok") == self.experts:
            fixed.pop("norm_topk_prob", None)
        dense = settings.get("mlp_only_layers", [])
        if isinstance(dense, list) and not any(number in range(self.layers) for number in dense):
            fixed.pop("mlp_only_layers", None)
        return fixed

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of every tensor that llama.cpp needs, in the file's order. It may do without the head."""
        biased: set[str] = set()
        for setting, stems in self.family.biases.items():
            if setting is None or self.settings.get(setting):
                biased.update(stems)

        def with_biases(prefix: str, stems: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
            shapes = {}
            for stem, shape in stems.items():
                shapes[f"{prefix}{stem}.weight"] = shape
                if stem in biased:
                    shapes[f"{prefix}{stem}.bias"] = shape[:-1] or shape
            return shapes

        table = (self.vocabulary, self.width)
        layer = self._layer()
        shapes = with_biases("", {"token_embd": table})
        if self.family.ropes is None:
            shapes["position_embd.weight"] = self.settings.count("max_position_embeddings"), self.width
        for number in range(self.layers):
            shapes |= with_biases(f"blk.{number}.", layer)
        return shapes | with_biases("", {"output_norm": (self.width,), "output": table})

    def _layer(self) -> dict[str, tuple[int, ...]]:
        width = self.width
        queries = self.heads * self.head
        keys = self.shared_heads * self.head
        known = {
            "attn_q": (queries, width),
            "attn_k": (keys, width),
            "attn_v": (keys, width),
            "attn_qkv": (queries + 2 * keys, width),
            "attn_output": (width, queries),
            "attn_q_norm": (self.head,),
            "attn_k_norm": (self.head,),
            "attn_sinks": (self.heads,),
        }
        layer = {stem: known.get(stem, (width,)) for stem in self.family.layer}
        if not self.experts:
            return layer | self._mlp("", self.inner)
        stacks = {stem: (self.experts, *shape) for stem, shape in self._mlp("_exps", self.expert_inner).items()}
        shared = self._mlp("_shexp", self.shared_inner) if self.shared_inner else {}
        return layer | {"ffn_gate_inp": (self.experts, width)} | stacks | shared

    def _mlp(self, suffix: str, inner: int) -> dict[str, tuple[int, ...]]:
        # A gated MLP without a tensor for its gate has that in the same matrix as up.
        is_fused = "ffn_gate" not in self.family.mlp and "hidden_act" in self.family.fixed
        up_rows = 2 * inner if is_fused else inner
        shapes = {"ffn_gate": (inner, self.width), "ffn_up": (up_rows, self.width), "ffn_down": (self.width, inner)}
        return {stem + suffix: shapes[stem] for stem in self.family.mlp}

    def _describe_window(self, writer: gguf.GGUFWriter) -> int:
        """Return the context within which llama.cpp attends to the same tokens as transformers."""
        context = self.settings.count("max_position_embeddings")
        sliding = self._sliding_layers()
        window = self.settings.count("sliding_window") if any(sliding) else context
        # llama.cpp's window needs layers of both kinds.
        has_both_kinds = any(sliding) and not all(sliding)
        if self.family.window_period and has_both_kinds:
            period = sliding.index(False) + 1
            # Only recent builds read a list of layers, and older ones would take their default in silence.
            is_regular = sliding == [number % period < period - 1 for number in range(self.layers)]
            if is_regular:
                writer.add_sliding_window(window)
                writer.add_uint32(f"{self.architecture}.attention.sliding_window_pattern", period)
                # It looks only backward.
                return context if self.is_causal else self._cut_context(context, window)
            if window < context or "rope_local_base_freq" in self.family.defaults:
                raise ValueError(
                    f"llama.cpp's {self.architecture} cannot hold config.json's irregular layer_types; it needs a full "
                    "layer after each equal run of sliding ones. Use --target compressed-tensors."
                )
        if self.family.needs_window:
            writer.add_sliding_window(window)
        elif self.architecture == "phi3":
            # llama.cpp ignores it, but older builds tell Phi-3 from Phi-4 by it.
            writer.add_sliding_window(window if any(sliding) else 0)
        return self._cut_context(context, window)

    def _cut_context(self, context: int, window: int) -> int:
        if window < context:
            self.notes.append(
                f"llama.cpp has no sliding window for this model, so the context is cut to {window} tokens."
            )
        return min(window, context)

    def _sliding_layers(self) -> list[bool]:
        settings = self.settings
        defaults = self.family.defaults
        numbers = range(self.layers)
        is_switched_off = "use_sliding_window" in defaults and not settings.get("use_sliding_window")
        if "sliding_window" not in defaults or not settings.get("sliding_window") or is_switched_off:
            return [False] * self.layers
        if self.family.reads_layer_types and isinstance(kinds := settings.get("layer_types"), list):
            if len(kinds) != self.layers:
                raise ValueError(f"config.json has {len(kinds)} layer_types for num_hidden_layers={self.layers}")
            return [kind == "sliding_attention" for kind in kinds]
        if period := self.family.window_period:
            if "rope_local_base_freq" in defaults:  # Only Gemma has this setting.
                period = settings.count("sliding_window_pattern", period)
            return [number % period < period - 1 for number in numbers]
        first = self._if_the_family_has("max_window_layers")
        return [number >= first for number in numbers]

    def _if_the_family_has(self, key: str) -> int:
        """transformers ignores a setting that a family does not have."""
        return self.settings.count_or_zero(key) if key in self.family.defaults else 0

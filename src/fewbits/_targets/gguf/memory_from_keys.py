"""What llama.cpp allocates for a context, from a GGUF's keys. This serves where llama.cpp itself cannot be asked.

The cache is exact. The compute buffer depends on how ggml reuses memory within a graph, so it is an upper bound.
Keys do not show all that llama.cpp does for an architecture: list only those that a test holds to its allocations.
"""

from collections.abc import Mapping
from typing import Any

from fewbits._targets.memory import BATCH, SERVER_SLOTS, ContextMemory

#: Every layer keeps the whole context, even if the file states a window.
_FULL = (
    *("llama", "mistral3", "smollm3", "qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"),
    *("phi3", "granite", "granitemoe", "glm4", "glm4moe", "gpt2", "deepseek2"),
)
#: Layers slide, but for the last of each period. A key may give another period, or a flag for each layer.
_SLIDING_PERIODS = {"gemma3": 6, "gemma4": 6, "gpt-oss": 2}
#: A key says which layers have the gated delta rule in place of attention.
_GATED_DELTA = ("qwen3next", "qwen35", "qwen35moe")
#: A layer without key and value heads is recurrent. In these two, one that has an MLP has nothing else.
_NEMOTRON = ("nemotron_h", "nemotron_h_moe")
_SHORT_CONVOLUTION = ("lfm2", "lfm2moe")
_HYBRID = (*_NEMOTRON, *_SHORT_CONVOLUTION, "granitehybrid", "mamba2")
ARCHITECTURES = frozenset([*_FULL, *_SLIDING_PERIODS, *_GATED_DELTA, *_HYBRID])

#: A cache has a multiple of this many cells.
_CELLS = 256
_HALF = 2
_FLOAT = 4
#: For positions, indices and the padding of each tensor.
_SMALL_TENSORS = 100_000


class _Keys:
    """An architecture's keys, with llama.cpp's defaults. Draft layers are left out, as llama.cpp leaves them unused."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.architecture: str = metadata["general.architecture"]
        self.width = self.required("embedding_length")
        self.layers = range(self.required("block_count") - self.count("nextn_predict_layers"))
        if not self.layers:
            raise ValueError("it has only draft layers")

    def get(self, name: str) -> Any:
        return self._metadata.get(f"{self.architecture}.{name}")

    def count(self, name: str, layer: int = 0, default: int = 0) -> int:
        """Read a key that has one value for all layers, or one for each."""
        value = self.get(name)
        if value is None:
            return default
        if isinstance(value, list) and layer < len(value):
            value = value[layer]
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"its key {self.architecture}.{name} has no count for layer {layer}")
        return value

    def required(self, name: str) -> int:
        if count := self.count(name):
            return count
        raise ValueError(f"it lacks the key {self.architecture}.{name}")

    def heads(self, layer: int) -> int:
        return self.count("attention.head_count", layer)

    def kv_heads(self, layer: int) -> int:
        return self.count("attention.head_count_kv", layer, default=self.heads(layer))

    def head_size(self, part: str, layer: int) -> int:
        """`part` is "key" or "value"."""
        usual = self.width // self.required("attention.head_count")
        size = self.count(f"attention.{part}_length", default=usual)
        return self.count(f"attention.{part}_length_swa", default=size) if self.slides(layer) else size

    def slides(self, layer: int) -> bool:
        if not self.count("attention.sliding_window"):
            return False
        if self.architecture in _SHORT_CONVOLUTION:
            return self.architecture == "lfm2"
        if self.architecture not in _SLIDING_PERIODS:
            return False
        pattern = "attention.sliding_window_pattern"
        if isinstance(self.get(pattern), list):
            return bool(self.count(pattern, layer))
        period = self.count(pattern, default=_SLIDING_PERIODS[self.architecture])
        return period == 0 or (layer + 1) % period != 0

    def is_recurrent(self, layer: int) -> bool:
        if self.architecture in _GATED_DELTA:
            if self.get("attention.recurrent_layers") is not None:
                return bool(self.count("attention.recurrent_layers", layer))
            return (layer + 1) % (self.count("full_attention_interval") or 4) != 0
        return self.architecture in _HYBRID and not self.kv_heads(layer) and not self._is_only_mlp(layer)

    def attends(self, layer: int) -> bool:
        return not self.is_recurrent(layer) and not self._is_only_mlp(layer)

    def _is_only_mlp(self, layer: int) -> bool:
        return self.architecture in _NEMOTRON and self.count("feed_forward_length", layer) > 0


def memory_from_keys(metadata: Mapping[str, Any], vocabulary_size: int, tokens: int) -> ContextMemory:
    """The architecture must be one of `ARCHITECTURES`. Raise ValueError, with the cause, if its keys make no sense."""
    keys = _Keys(metadata)
    cells = _rounded_up(tokens, _CELLS)
    batch = min(tokens, BATCH)
    sliding_cells = min(cells, _rounded_up(SERVER_SLOTS * keys.count("attention.sliding_window") + batch, _CELLS))

    # The last layers of a Gemma 4 read the caches of earlier ones.
    shared_layers = keys.count("attention.shared_kv_layers") if keys.architecture == "gemma4" else 0
    cache = 0
    for layer in keys.layers[: len(keys.layers) - shared_layers]:
        if keys.is_recurrent(layer):
            cache += _FLOAT * SERVER_SLOTS * _state_size(keys)
        elif keys.attends(layer):
            cache += _HALF * _cell_size(keys, layer) * (sliding_cells if keys.slides(layer) else cells)

    masked_cells = 0
    if any(map(keys.attends, keys.layers)):
        masked_cells += cells
    if any(map(keys.slides, keys.layers)):
        masked_cells += sliding_cells
    # Most of llama.cpp's programs reserve logits for a whole batch, though llama-server wants only one token's a slot.
    bytes_by_token = _HALF * masked_cells + _FLOAT * (vocabulary_size + _activations_by_token(keys))
    compute = _rounded_up(batch, SERVER_SLOTS) * bytes_by_token + _bytes_for_states(keys) + _SMALL_TENSORS
    output = _FLOAT * SERVER_SLOTS * vocabulary_size
    return ContextMemory(tokens, cache, compute + output)


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _cell_size(keys: _Keys, layer: int) -> int:
    """Count the values that a layer caches for one token. With latent attention the values are part of the keys."""
    size = keys.head_size("key", layer)
    if not _has_latent_cache(keys):
        size += keys.head_size("value", layer)
    return keys.kv_heads(layer) * size


def _has_latent_cache(keys: _Keys) -> bool:
    return keys.architecture == "deepseek2" and keys.count("attention.key_length_mla") > 0


def _state_size(keys: _Keys) -> int:
    """Count the values that a recurrent layer keeps for one slot: its convolution's last inputs, and its state."""
    if keys.architecture in _SHORT_CONVOLUTION:
        return keys.width * (keys.required("shortconv.l_cache") - 1)
    last_inputs = (keys.required("ssm.conv_kernel") - 1) * _convolved_channels(keys)
    return last_inputs + keys.required("ssm.state_size") * keys.required("ssm.inner_size")


def _convolved_channels(keys: _Keys) -> int:
    if keys.architecture in _SHORT_CONVOLUTION:
        return keys.width
    return keys.count("ssm.inner_size") + 2 * keys.count("ssm.group_count") * keys.count("ssm.state_size")


def _bytes_for_states(keys: _Keys) -> int:
    """A recurrent layer works on copies of its states."""
    if not any(map(keys.is_recurrent, keys.layers)):
        return 0
    return 2 * _FLOAT * SERVER_SLOTS * _state_size(keys)


def _activations_by_token(keys: _Keys) -> int:
    """Count the floats of the widest step, and those that are carried past it. ggml reuses them for the other steps."""
    # The input, the residual stream, its norm and a step's output.
    carried = 5 * keys.width
    # A Gemma 4 has another input for each layer, and some vision models one for each of a few layers.
    carried += 3 * len(keys.layers) * keys.count("embedding_length_per_layer_input")
    carried += 3 * keys.width * _image_inputs(keys)
    return carried + max(max(_floats_to_mix(keys, layer), _floats_in_mlp(keys, layer)) for layer in keys.layers)


def _image_inputs(keys: _Keys) -> int:
    if keys.get("deepstack_mapping") is None:
        return keys.count("n_deepstack_layers")
    return len(set(keys.get("deepstack_mapping")) - {-1})


def _floats_to_mix(keys: _Keys, layer: int) -> int:
    if keys.is_recurrent(layer):
        return 4 * _convolved_channels(keys)
    if not keys.attends(layer):
        return 0
    head = keys.head_size("key", layer) + keys.head_size("value", layer)
    return 2 * (keys.heads(layer) + keys.kv_heads(layer)) * head


def _floats_in_mlp(keys: _Keys, layer: int) -> int:
    """Each MLP holds its gate, its up projection and their product."""
    dense_width = keys.count("feed_forward_length", layer)
    if not keys.count("expert_count"):
        return 3 * dense_width
    expert_width = keys.count("expert_feed_forward_length", layer) or dense_width
    shared_width = keys.count("expert_shared_feed_forward_length") or expert_width * keys.count("expert_shared_count")
    routed = keys.count("expert_used_count", layer) * (3 * expert_width + 2 * keys.width)
    return max(3 * dense_width, routed + 3 * shared_width + 4 * keys.count("expert_count"))

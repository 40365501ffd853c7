"""The memory and disk that a run with text needs, judged before the model is loaded.

The factors count the tensors that are alive at a stage's peak. They were fitted, with a margin, to peaks measured on a
CPU, on models in which one term at a time dominates.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from fewbits._engines.memory import BATCH_TOKENS, LOGITS, Needs
from fewbits._engines.own_text import WRITING_BATCH, WRITING_LENGTH
from fewbits._engines.transformers.model_sizes import ModelSizes, setting_of

#: Bytes for torch, transformers, datasets and our kernels.
_BASE = 0.8e9
#: oneDNN keeps code for its last 1,024 shapes of product. Each expert gets another number of tokens, which fills that.
_PRODUCT_CACHE = 0.65e9
#: Rows of a Hessian that factoring it holds beside two whole ones: bands on their way, and the libraries' buffers.
_HESSIAN_WORKSPACE = 4096


class Work(NamedTuple):
    """What a run does, as far as that decides its memory and disk."""

    samples: int
    length: int
    calibrates: bool = False
    #: The quantized models that are calibrated together. Each has its own hidden states.
    rungs: int = 1
    #: Whether a backward pass gives the gradients of the weights, or those of the projections' outputs.
    predicts: bool = False
    feeds_rows: bool = False
    #: The schemes whose errors a prediction holds for a layer.
    schemes: int = 1
    has_fused_attention: bool = True
    #: Bytes that the caller will write.
    more_disk: float = 0

    @property
    def goes_backward(self) -> bool:
        return self.predicts or self.feeds_rows

    @property
    def batch_tokens(self) -> int:
        samples_in_batch = max(1, BATCH_TOKENS // self.length)
        return self.length * min(self.samples, samples_in_batch)


def needs_of(sizes: ModelSizes, config: Any, work: Work) -> Needs:
    """Estimate the memory and disk of this work. `config` is the decoder's."""
    peak = max(sizes.layer + _in_a_layer(sizes, config, work), _at_the_head(sizes, work))
    memory = _fixed(sizes) + 4 * peak

    tokens = work.samples * work.length
    activations = 4 * tokens * 2 * sizes.hidden
    disk = work.more_disk
    if work.calibrates:
        activations = 4 * tokens * ((11 + work.rungs + 2 * sizes.routed) * sizes.hidden + sizes.widest)
        disk += 4 * tokens * (3 + work.rungs) * sizes.hidden
    elif work.predicts:
        activations += 2 * work.schemes * sizes.layer
    if work.feeds_rows:
        disk += 2 * sizes.all_moments
    layer_inputs = 4 * tokens * sizes.hidden * sizes.layers if work.goes_backward else 0
    return Needs(memory, activations, disk, layer_inputs)


def as_one_layer(sizes: ModelSizes) -> ModelSizes:
    """Size a model that is held whole. The score holds it twice, and a backward pass keeps all its activations."""
    return replace(sizes, layer=2 * sizes.whole, by_token=sizes.by_token * sizes.layers, moments=sizes.all_moments)


def memory_to_write(sizes: ModelSizes, config: Any, itemsize: int) -> float:
    """Return the bytes in which a model writes its own text. It is then held whole, with its keys and values."""
    heads = setting_of(config, "num_attention_heads") or 1
    head_size = setting_of(config, "head_dim") or sizes.hidden // heads
    key_heads = setting_of(config, "num_key_value_heads") or heads
    cache_by_token = 2 * sizes.layers * key_heads * head_size
    held = itemsize * (1.1 * sizes.whole + WRITING_BATCH * WRITING_LENGTH * cache_by_token)
    # Each tensor is read in float32 first.
    passing = 4 * max(sizes.head, sizes.parameter, 5 * WRITING_BATCH * sizes.vocabulary)
    return _fixed(sizes) + held + passing


def _fixed(sizes: ModelSizes) -> float:
    return _BASE + _PRODUCT_CACHE if sizes.routed else _BASE


def _in_a_layer(sizes: ModelSizes, config: Any, work: Work) -> float:
    """Count the values beside the layer's own weights."""
    mixing = work.batch_tokens * _mixing_by_token(config, work)
    batch = work.batch_tokens * sizes.by_token
    forward = 2 * batch + mixing
    backward = 3 * batch + mixing
    stages = [forward + sizes.parameter]
    if work.calibrates:
        hessians = 2 * sizes.widest**2 + _HESSIAN_WORKSPACE * sizes.widest
        factoring = hessians + 3 * sizes.matrix
        rounding = 7 * sizes.matrix
        stages.append(forward + max(factoring, rounding))
    if work.feeds_rows:
        stages.append(backward + 2 * sizes.moments + sizes.parameter)
    if work.predicts:
        # The squares of the layer's gradients, and one parameter's gradient as it is being summed.
        squares = sizes.layer + 3 * sizes.parameter
        # The same pass sums the gradients' moments.
        moments = sizes.moments if work.feeds_rows else 0
        stages.append(backward + squares + moments)
    return max(stages)


def _mixing_by_token(config: Any, work: Work) -> float:
    """Count the values that attention, or what stands in its place, holds for each token."""
    scores = setting_of(config, "num_attention_heads") * work.length
    # torch's fused kernel declines values of another size than the keys, as in DeepSeek's attention.
    if not work.has_fused_attention or setting_of(config, "kv_lora_rank"):
        attention = 5.0 * scores
    elif work.calibrates or work.predicts:
        attention = 0.7 * scores  # `plain_attention` keeps half of them, in bfloat16.
    else:
        attention = 0
    masks = 6 * work.length

    # Without their own kernels, Mamba 2 and the gated delta rule run a chunk of tokens at a time.
    chunk = setting_of(config, "mamba_chunk_size", "chunk_size")
    state = setting_of(config, "mamba_d_state", "ssm_state_size", "state_size")
    mamba_heads = setting_of(config, "mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads")
    mamba = mamba_heads * (8 * chunk + 6 * state)
    delta_rule = 45 * setting_of(config, "linear_num_value_heads") * setting_of(config, "linear_value_head_dim")
    return masks + max(attention, mamba, delta_rule)


def _at_the_head(sizes: ModelSizes, work: Work) -> float:
    logits = min(work.length * sizes.vocabulary, max(128 * sizes.vocabulary, LOGITS))
    if not work.calibrates:
        return 2 * sizes.head + 5 * logits
    # The head may be calibrated too: it is held with its repaired copy and its codes, and rounded in chunks.
    return 2.5 * sizes.head + max(5 * logits, 7 * min(sizes.head, 1 << 24))

"""Stored tensors that are not a model's weights, so that a file may leave them out."""

import re

from fewbits._checkpoints.tensor import Tensor

#: Scales for what a runtime quantizes as it runs: activations and the KV cache.
RUNTIME_SCALE = re.compile(r"(^|\.)((input|output|[qkv]|kv)_(global_)?scale|input_zero_point)$|[._]activation_scale$")
#: Tables that a loader computes from the configuration, and counters.
_BUFFER = re.compile(
    r"(^|\.)(\w*inv_freq|(cos|sin)_cached|rope\.freqs|freqs_cis|rope_(freqs|factors_long|factors_short)\.weight"
    r"|position_ids|token_type_ids|masked_bias|causal_mask|num_batches_tracked)$"
)
_MASK = re.compile(r"(attn|attention)\.bias$")


def is_weight(tensor: Tensor) -> bool:
    # GPT-2 and its kin store the causal mask under the name of a bias, as [1, 1, positions, positions].
    is_mask = len(tensor.shape) == 4 and _MASK.search(tensor.name)
    return not (is_mask or _BUFFER.search(tensor.name) or RUNTIME_SCALE.search(tensor.name))

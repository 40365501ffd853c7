"""Stored tensors that are not a model's weights, so that a file may leave them out."""

import re

from fewbits._architectures import is_buffer
from fewbits._checkpoints.tensor import Tensor

#: Scales for what a runtime quantizes as it runs: activations and the KV cache.
RUNTIME_SCALE = re.compile(
    r"(^|\.)((input|output|[qkv]|kv)_(global_)?scale|input_zero_point|input_scale_ub)$"
    r"|[._]activation_scale$|_proj_input_scale$|\.[kv]_proj\.[kv]_bias$"
)
#: Zero points for the same.
RUNTIME_ZERO_POINT = re.compile(r"\.(output|[qkv])_zero_point$")


def is_weight(tensor: Tensor) -> bool:
    # GPT-2 and its kin store the causal mask under the name of a bias, as [1, 1, positions, positions].
    is_bias = tensor.name.endswith(".bias") and len(tensor.shape) == 1
    return is_bias or not (is_buffer(tensor.name) or RUNTIME_SCALE.search(tensor.name))

"""The importance of the head's columns, for an imatrix that lacks it. llama-imatrix never covers a tied head.

The last layer and the head read nearly the same residual stream, each through its own norm. So the one's inputs
give the other's, and with them the few columns that have hundreds of times the usual power.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import layer_of

Floats = NDArray[np.float32]
#: From a GGUF's name to that vector, if the model has it.
VectorReader = Callable[[str], Floats | None]

#: A layer's norms from the last to the first, each with the projections that may read it.
_READERS = {
    "ffn_norm": ("ffn_up", "ffn_up_shexp", "ffn_up_exps", "ffn_gate_up_exps"),
    "attn_norm": ("attn_q", "attn_qkv", "attn_q_a", "ssm_in"),
}
#: A tied head is also looked up, and there all columns count alike. That is about this share of its cost.
_OF_LOOKUPS = 0.1


def estimated_head_inputs(by_expert: Mapping[str, Floats], read_vector: VectorReader) -> Floats | None:
    """Return the mean square of each of the head's inputs, or None if the model's norms do not tell."""
    head_gain = _gain("output_norm", read_vector)
    if head_gain is None:
        return None
    last_layer = max((layer_of(name) or 0 for name in by_expert), default=0)
    for norm, readers in _READERS.items():
        gain = _gain(f"blk.{last_layer}.{norm}", read_vector)
        if gain is None or gain.shape != head_gain.shape:
            continue
        for reader in readers:
            inputs = by_expert.get(f"blk.{last_layer}.{reader}.weight")
            if inputs is not None and inputs.shape[1:] == gain.shape and inputs.any():
                return _through_other_norm(inputs.mean(0, dtype=np.float64), gain, head_gain)
    return None


def with_lookups(head_inputs: Floats) -> Floats:
    """Return the importance of an embedding that is also the head."""
    return head_inputs + np.float32(_OF_LOOKUPS * head_inputs.mean(dtype=np.float64))


def _gain(norm: str, read_vector: VectorReader) -> NDArray[np.float64] | None:
    """Return the mean square of a norm's outputs, if its normalized inputs all have a mean square of one."""
    weight = read_vector(f"{norm}.weight")
    if weight is None:
        return None
    gain: NDArray[np.float64] = np.square(weight, dtype=np.float64)
    bias = read_vector(f"{norm}.bias")
    if bias is not None and bias.shape == gain.shape:
        gain += np.square(bias, dtype=np.float64)
    return gain if np.isfinite(gain).all() else None


def _through_other_norm(
    inputs: NDArray[np.float64], gain: NDArray[np.float64], other_gain: NDArray[np.float64]
) -> Floats | None:
    # A column that the norm shuts tells nothing, and counts as an average one.
    stream = np.divide(inputs, gain, out=np.ones_like(gain), where=gain > 0)
    # One column can at most have all of a normalized stream's power.
    powers = stream.clip(max=len(stream)) * other_gain
    if not powers.any():
        return None
    return np.asarray(powers / powers.mean(), np.float32)

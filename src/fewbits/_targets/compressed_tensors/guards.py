"""Config groups that quantize nothing, and are there to steer transformers.

vLLM gives each module the group whose targets match it, so it passes these by. transformers 5.27 instead decodes all
experts with the first group that has "experts" in a pattern, and under `dequantize=True` all other weights with the
first group that has not. Where that would give noise without an error, one of these groups makes it raise.
"""

from typing import Any

_INT8 = {"type": "int", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": "channel"}
#: compressed-tensors still takes this name, but has no code for it.
_UNDECODABLE = "marlin-24"
#: Every model has a module of this class. As a target that is also ignored, it makes a load neither change nor warn.
IDLE_TARGET = "ModuleList"
#: transformers prints a pattern that matches no module.
_REASON = "re:transformers misreads these experts, so serve this model with vLLM"


def against_merging() -> dict[str, Any]:
    """Make transformers fail as it merges the experts. This goes first."""
    return {"not_for_transformers": {"targets": [_REASON], "format": _UNDECODABLE, "weights": _INT8}}


def against_loading() -> dict[str, Any]:
    """Make transformers fail as it reads the config, for experts that it would report as missing and draw at random.

    No group is tried on those, so this one has a key that transformers rejects by name, and vLLM does not look for.
    """
    group = {"targets": [_REASON], "format": _UNDECODABLE, "weights": _INT8}
    return {"not_for_transformers": group | {"only_vllm_reads_these_experts": True}}


def against_dequantizing(*, has_packed_weights: bool) -> dict[str, Any]:
    """Make `dequantize=True` fail, by a format that asks for a tensor which some weight lacks. This goes first."""
    format = "dense" if has_packed_weights else "pack-quantized"
    return {"not_for_dequantize": {"targets": [IDLE_TARGET], "format": format, "weights": _INT8}}


def against_packing() -> dict[str, Any]:
    """Make `dequantize=False` fail. This goes last, and only in a model that vLLM does not load."""
    return {"only_for_dequantize": {"targets": ["Embedding"], "format": _UNDECODABLE, "weights": _INT8}}


def for_unquantized_experts() -> dict[str, Any]:
    """Have transformers merge experts that are stored one by one as they are, which it does only under FP8."""
    targets = ["re:the experts are not quantized"]
    weights = _INT8 | {"type": "float"}
    return {"unquantized_experts": {"targets": targets, "format": "float-quantized", "weights": weights}}

"""Read from a checkpoint's config how its runtime quantizes activations and the KV cache, whoever wrote it."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.group_arguments import input_arguments
from fewbits._checkpoints.decoders.quantized_weights import options_in
from fewbits._checkpoints.runtime_rounding import ActivationQuantizer, cache_sites, with_scales_read
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG
from fewbits._files import read_json_object
from fewbits._formats import ACTIVATIONS, FP8_CACHE, ActivationScheme

_STATIC_FP8 = ACTIVATIONS["fp8_e4m3:block=tensor"]
#: The scheme of a linear layer's inputs, by ModelOpt's `quant_algo`.
_MODELOPT_INPUTS = {
    "FP8": _STATIC_FP8,
    "NVFP4": ACTIVATIONS["nvfp4"],
    "NVFP4_AWQ": ACTIVATIONS["nvfp4"],
    **dict.fromkeys((None, "W4A16_NVFP4", "W4A16_AWQ", "W8A16")),
}


def stated_rounding(checkpoint: Checkpoint) -> dict[str, ActivationQuantizer] | None:
    """Return each site's scheme and scale, or None if fewbits cannot imitate a scheme or lacks a scale for it."""
    options = stated_options(checkpoint)
    method = str(options.get("quant_method"))
    try:
        if method.startswith("compressed"):
            return _with_folded_steps(_of_compressed_tensors(checkpoint, options), checkpoint)
        if method.startswith("modelopt"):
            sites = _of_modelopt(checkpoint, options | options.get("quantization", {}))
            return _with_folded_steps(sites, checkpoint)
        if method in ("fp8", "fbgemm_fp8"):
            return with_scales_read(dict.fromkeys(checkpoint.decoded, _fp8_scheme(options)), checkpoint)
    except (LookupError, TypeError, ValueError, AttributeError, re.error):
        return None
    # bitsandbytes' int8, MXFP8 releases and AutoRound's `act_bits` quantize activations in ways of their own.
    quantizes_inputs = options.get("load_in_8bit") or method == "mxfp8" or options.get("act_bits") not in (None, 16, 32)
    if quantizes_inputs and checkpoint.decoded:
        return None
    return {}


def _fp8_scheme(options: dict[str, Any]) -> ActivationScheme:
    if options.get("activation_scheme") == "static":
        return _STATIC_FP8
    if options.get("weight_block_size"):
        return ACTIVATIONS["fp8_e4m3:block=128"]
    return ACTIVATIONS["fp8_e4m3"]


def _with_folded_steps(
    sites: dict[str, ActivationQuantizer] | None, checkpoint: Checkpoint
) -> dict[str, ActivationQuantizer] | None:
    """The runtime scales or rotates some inputs before it rounds them, which decoding has moved into the weights."""
    if sites is None:
        return None
    for name in checkpoint.folded.keys() & sites.keys():
        if (factors := checkpoint.folded[name]) is None:
            return None
        sites[name] = sites[name]._replace(input_factors=factors.read().converted(np.float32))
    return sites


def stated_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the quantization_config, from config.json if the checkpoint has dropped it.

    It is dropped if no weight is quantized, but the KV cache may be quantized all the same.
    """
    if checkpoint.is_quantized or not checkpoint.config or checkpoint.folder is None:
        return options_in(checkpoint.config)
    return options_in(read_json_object(checkpoint.folder / CONFIG))


def _of_compressed_tensors(checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, ActivationQuantizer] | None:
    groups = list(options.get("config_groups", {}).values())
    if any(group.get("output_activations") for group in groups):
        return None
    if any(group.get("input_activations") and not group.get("weights") for group in groups):
        return None
    sites = {}
    if any(group.get("input_activations") for group in groups):
        for name in checkpoint.decoded:
            if arguments := _group_of(name, groups, checkpoint).get("input_activations"):
                sites[name] = _scheme_with(arguments)
    # Only decoder layers are run with rounding.
    if Role.HEAD in map(checkpoint.architecture.role, sites):
        return None
    if arguments := options.get("kv_cache_scheme"):
        if arguments["strategy"] == "attn_head":
            arguments = arguments | {"strategy": "tensor"}
        scheme = _scheme_with(arguments)
        sites |= dict.fromkeys(_caches(checkpoint), scheme)
    return with_scales_read(sites, checkpoint)


def _group_of(weight: str, groups: list[dict[str, Any]], checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the first config group that names the weight's module, or else the first for all linear layers."""
    modules = (weight.removesuffix(".weight"), checkpoint.architecture.module_name(weight))
    matching = []
    for group in groups:
        if any(matches_target(target, module) for target in group["targets"] for module in modules):
            matching.append(group)
    if not matching:
        matching = [group for group in groups if "Linear" in group["targets"]]
    return matching[0]


def _caches(checkpoint: Checkpoint) -> list[str]:
    if sites := cache_sites(checkpoint, checkpoint.architecture):
        return sites
    raise LookupError


def matches_target(target: str, module: str) -> bool:
    if target.startswith("re:"):
        return re.match(target.removeprefix("re:"), module) is not None
    return target == module


def _scheme_with(arguments: dict[str, Any]) -> ActivationScheme:
    for scheme in ACTIVATIONS.values():
        if all(arguments.get(key) == value for key, value in input_arguments(scheme).items() if key != "scale_dtype"):
            return scheme
    raise LookupError


def _of_modelopt(checkpoint: Checkpoint, options: dict[str, Any]) -> dict[str, ActivationQuantizer]:
    """ModelOpt's scales are all multipliers. The cache's lie in the projections, and are 1 where it stores none."""
    scheme = _MODELOPT_INPUTS[options.get("quant_algo")]
    sites = {}
    for name in checkpoint.decoded:
        if scheme is not None:
            sites[name] = ActivationQuantizer(scheme, _number(checkpoint[name.removesuffix("weight") + "input_scale"]))
    if cache := options.get("kv_cache_quant_algo") or options.get("kv_cache_scheme"):
        if cache != "FP8" and (cache["type"], cache["num_bits"]) != ("float", 8):
            raise LookupError
        for site in _caches(checkpoint):
            attention, _, part = site.rpartition(".")
            stored = checkpoint.get(f"{attention}.{part[0]}_proj.{part}")
            sites[site] = ActivationQuantizer(FP8_CACHE, _number(stored) if stored else np.ones(1, np.float32))
    return sites


def _number(tensor: Tensor) -> NDArray[np.float32]:
    return tensor.reshaped(1).read().converted(np.float32)

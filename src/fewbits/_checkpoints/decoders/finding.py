"""Find the quantized weights of a checkpoint, and replace each one's codes and scales by one tensor of real values.

The tensors' names, dtypes and shapes decide what is quantized. The configuration alone does not: merging an adapter
into a quantized model gives plain weights, but leaves its quantization_config behind.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders import bitsandbytes, gpt_oss, gptq_awq
from fewbits._checkpoints.decoders.choose_layout import WEIGHT_PARTS, decoded_weight
from fewbits._checkpoints.decoders.input_scales import with_input_scales_folded
from fewbits._checkpoints.decoders.parts import Parts
from fewbits._checkpoints.decoders.transforms import with_transforms_folded
from fewbits._checkpoints.decoders.unknown_methods import gguf_rotation, unknown_in_words, unknown_method, unknown_steps
from fewbits._checkpoints.matrices import transposed
from fewbits._checkpoints.non_weights import RUNTIME_SCALE, RUNTIME_ZERO_POINT, is_weight
from fewbits._checkpoints.tensor import Tensor
from fewbits._words import counted

_OPTIONS = "quantization_config"
#: Early releases of compressed-tensors wrote the second name, which vLLM still reads.
_OPTION_KEYS = (_OPTIONS, "compression_config")
#: A weight's codes, scales or zero points, in the layouts that we decode and in torchao's.
_PART = re.compile(
    r"(^|\.)(_?weight_(packed|qdata|shape|g_idx|\w*scale\w*|zero_point)|\w+_scale_inv|\w*pre_quant_scale"
    r"|qweight|qzeros|g_idx|SCB|weight\.(absmax|quant_\w+|nested_\w+).*)$"
)
_SCALES = ("weight_scale", "weight_scale_inv", "scale")
#: What follows the name of a stack of experts in the name of its scales.
_STACK_SCALES = ("_scale_inv", "_scale", "_weight_scale")
#: Prefixes of the dtypes that can hold codes. Wider integers and booleans are indices and masks.
_CODE_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float8", "packed")
#: A decoded weight, and the parts of its module that it replaces.
_Found = tuple[Tensor, list[str]]


def with_weights_decoded(checkpoint: Checkpoint) -> Checkpoint:
    """Parts that cannot be decoded stay, with "packed" before their dtype, so that nothing takes them for weights."""
    label = checkpoint.label
    options = options_in(checkpoint.config)
    found = _decoded(checkpoint, options)
    found = with_input_scales_folded(found, options)
    found = with_transforms_folded(found, options)
    undecoded = _undecoded(found) | _unread_side_tensors(found)
    # Integers or FP8 with no scale that we know are codes only if the configuration says that there are some.
    has_codes = bool(undecoded or (options and any(map(may_be_codes, found.tensors))))
    steps = (*found.unknown_methods, *unknown_steps(options))
    is_quantized = bool(found.decoded or found.folded or has_codes or steps)

    config = checkpoint.config
    unknown = (*unknown_method(options), *steps, *gguf_rotation(checkpoint))
    notes = [*found.notes, *(unknown_in_words(name, label) for name in unknown)]
    if found.decoded:
        notes.append(f"Decoded {counted(len(found.decoded), 'quantized tensor')} of {label}.")
    elif has_codes:
        layout = f" ({named})" if (named := gptq_awq.layout_in(options) or options.get("quant_method")) else ""
        notes.append(f"{label} is already quantized, in a layout{layout} that fewbits cannot decode.")
    elif options and not is_quantized:
        config = without_options(config)
        notes.append(f"Ignored the {_OPTIONS} of {label}: its weights are not quantized.")
    tensors = [
        tensor._replace(dtype=f"packed {tensor.dtype}") if name in undecoded or RUNTIME_SCALE.search(name) else tensor
        for name, tensor in found.items()
    ]
    is_quantized = is_quantized or checkpoint.is_quantized
    return replace(
        found, tensors=tensors, config=config, notes=notes, is_quantized=is_quantized, unknown_methods=unknown
    )


def _decoded(checkpoint: Checkpoint, options: dict[str, Any]) -> Checkpoint:
    tensors = dict(checkpoint)
    stored_parts = {}
    for module, parts in _by_module(tensors).items():
        for weight, used in _weights_in(module, parts, options, checkpoint):
            for part in used:
                del tensors[module + part]
            tensors[weight.name] = weight
            stored_parts[weight.name] = {part: parts[part] for part in used}
    return replace(checkpoint, tensors=[*tensors.values()], decoded=[*stored_parts], stored_parts=stored_parts)


def options_in(config: dict[str, Any]) -> dict[str, Any]:
    """Return the quantization_config. A multimodal model may have it in its text_config or another sub-config."""
    for section in (config, *config.values()):
        for key in _OPTION_KEYS:
            if isinstance(section, dict) and (options := section.get(key)):
                return options if isinstance(options, dict) else {"quant_method": options}
    return {}


def without_options(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key not in _OPTION_KEYS}
    return {key: without_options(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group tensors by their name up to and including its last dot, or that before a `.weight.`."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        start = name.rfind(".weight." if ".weight." in name else ".") + 1
        modules.setdefault(name[:start], {})[name[start:]] = tensor
    return modules


def _weights_in(module: str, parts: Parts, options: dict[str, Any], checkpoint: Checkpoint) -> list[_Found]:
    found, name = list[_Found](), "weight"
    try:
        if weight := gptq_awq.decoded_weight(module + name, parts, options) or bitsandbytes.decoded_weight(
            module + name, parts
        ):
            # These libraries turn GPT-2's Conv1D into a linear layer.
            weight = transposed(weight) if checkpoint.architecture.is_transposed(weight.name) else weight
            return [(weight, [part for part in parts if part in (*gptq_awq.PARTS, *bitsandbytes.PARTS)])]
        for name in parts:
            found += _weight_with_codes(name, module, parts, options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{checkpoint.label}: cannot decode {module}{name.removesuffix('_packed')}: {error}") from None
    return found


def _weight_with_codes(name: str, module: str, parts: Parts, options: dict[str, Any]) -> Iterator[_Found]:
    """Yield the weight whose codes are `parts[name]`, if that is what they are and we know the layout."""
    codes = parts[name]
    if name == ("weight_packed" if "weight_packed" in parts else "weight"):
        scales = next((parts[part] for part in _SCALES if part in parts), None)
        if scales is not None and codes.dtype.startswith(("uint8", "int8", "int32", "float8")):
            used = [part for part in parts if part in WEIGHT_PARTS]
            yield decoded_weight(f"{module}weight", codes, scales, parts, options), used
        elif name == "weight_packed" and options.get("quant_method") == "compressed-tensors":
            raise ValueError("it has no weight_scale")
    elif name.endswith("_blocks") and codes.dtype == "uint8":
        stem = name.removesuffix("_blocks")
        if (scale := f"{stem}_scales") in parts:
            yield gpt_oss.decoded_experts(module + stem, codes, parts[scale]), [name, scale]
    elif codes.dtype.startswith(("int8", "float8")) and not name.startswith("weight"):
        # A stack of experts is a bare parameter, such as gate_up_proj, so its scales are named after it.
        for scale in [name + suffix for suffix in _STACK_SCALES if name + suffix in parts][:1]:
            yield decoded_weight(module + name, codes, parts[scale], {}, options), [name, scale]


def _undecoded(tensors: Mapping[str, Tensor]) -> set[str]:
    """The names of the codes and scales that are left once all known layouts are decoded."""
    names = set()
    for name, tensor in tensors.items():
        if part := _PART.search(name):
            names.add(name)
            # bitsandbytes keeps its codes under the weight's own name, and may even store them as floats.
            weight = tensors.get(f"{name[: part.end(1)]}weight")
            if weight is not None and (may_be_codes(weight) or part[2] == "weight.absmax"):
                names.add(weight.name)
        elif name.endswith("scales") and f"{name.removesuffix('scales')}qweight" in tensors:
            names.add(name)
        elif tensor.dtype.startswith(("int", "uint")) and may_be_codes(tensor):
            scales = {name + suffix for suffix in _STACK_SCALES if name + suffix in tensors}
            if scales:
                names |= {name, *scales}
    return names


def _unread_side_tensors(checkpoint: Checkpoint) -> set[str]:
    """A linear layer has a weight and a bias. Whatever else a quantizer put in it, its runtime does something with."""
    layers = {
        name.removesuffix(".weight")
        for name in checkpoint.decoded
        if name.endswith(".weight") and checkpoint.architecture.role(name).is_projection
    }
    names = set()
    for name in checkpoint if layers else ():
        parts = name.split(".")
        for depth in range(1, len(parts)):
            if ".".join(parts[:depth]) in layers and parts[depth:] not in (["weight"], ["bias"]):
                names.add(name)
    return {name for name in names if not (RUNTIME_SCALE.search(name) or RUNTIME_ZERO_POINT.search(name))}


def may_be_codes(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(_CODE_DTYPES) and len(tensor.shape) >= 2 and is_weight(tensor)

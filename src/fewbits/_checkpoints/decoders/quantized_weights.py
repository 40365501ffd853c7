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
    """Decode every weight whose layout is known, and fold the runtime's own steps into the weights.

    Parts that cannot be decoded stay, with "packed" before their dtype, so that nothing takes them for weights.
    """
    label = checkpoint.label
    options = options_in(checkpoint.config)
    found = _decoded(checkpoint, options)
    found = with_input_scales_folded(found, options)
    found = with_transforms_folded(found, options)
    undecoded = _undecoded(found) | _unread_side_tensors(found)
    # Integers or FP8 with no scale that we know are codes only if the configuration says that there are some.
    has_codes = bool(undecoded)
    if options and any(map(may_be_codes, found.tensors)):
        has_codes = True
    steps = (*found.unknown_methods, *unknown_steps(options))
    is_quantized = bool(found.decoded or found.folded or has_codes or steps)

    config = checkpoint.config
    unknown = (*unknown_method(options), *steps, *gguf_rotation(checkpoint))
    notes = list(found.notes)
    for name in unknown:
        notes.append(unknown_in_words(name, label))
    if found.decoded:
        notes.append(f"Decoded {counted(len(found.decoded), 'quantized tensor')} of {label}.")
    elif has_codes:
        layout = gptq_awq.layout_in(options) or options.get("quant_method")
        which = f" ({layout})" if layout else ""
        notes.append(f"{label} is already quantized, in a layout{which} that fewbits cannot decode.")
    elif options and not is_quantized:
        config = without_options(config)
        notes.append(f"Ignored the {_OPTIONS} of {label}: its weights are not quantized.")

    tensors = []
    for name, tensor in found.items():
        if name in undecoded or RUNTIME_SCALE.search(name):
            tensor = tensor._replace(dtype=f"packed {tensor.dtype}")
        tensors.append(tensor)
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
        if not isinstance(section, dict):
            continue
        for key in _OPTION_KEYS:
            if options := section.get(key):
                return options if isinstance(options, dict) else {"quant_method": options}
    return {}


def without_options(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the config that has no quantization_config at any depth."""
    kept = {}
    for key, value in config.items():
        if key not in _OPTION_KEYS:
            kept[key] = without_options(value) if isinstance(value, dict) else value
    return kept


def _by_module(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group tensors by their name up to and including its last dot, or that before a `.weight.`."""
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        separator = ".weight." if ".weight." in name else "."
        part_start = name.rfind(separator) + 1
        module = modules.setdefault(name[:part_start], {})
        module[name[part_start:]] = tensor
    return modules


def _weights_in(module: str, parts: Parts, options: dict[str, Any], checkpoint: Checkpoint) -> list[_Found]:
    found: list[_Found] = []
    name = "weight"  # An error names the part that was being decoded.
    try:
        weight = gptq_awq.decoded_weight(module + name, parts, options)
        if weight is None:
            weight = bitsandbytes.decoded_weight(module + name, parts)
        if weight is not None:
            # These libraries turn GPT-2's Conv1D into a linear layer.
            if checkpoint.architecture.is_transposed(weight.name):
                weight = transposed(weight)
            used = [part for part in parts if part in gptq_awq.PARTS or part in bitsandbytes.PARTS]
            return [(weight, used)]
        for name in parts:
            found += _weight_with_codes(name, module, parts, options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{checkpoint.label}: cannot decode {module}{name.removesuffix('_packed')}: {error}") from None
    return found


def _weight_with_codes(name: str, module: str, parts: Parts, options: dict[str, Any]) -> Iterator[_Found]:
    """Yield the weight whose codes are `parts[name]`, if that is what they are and we know the layout."""
    codes = parts[name]
    weight_codes = "weight_packed" if "weight_packed" in parts else "weight"
    if name == weight_codes:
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
        for suffix in _STACK_SCALES:
            scale = name + suffix
            if scale in parts:
                yield decoded_weight(module + name, codes, parts[scale], {}, options), [name, scale]
                return


def _undecoded(tensors: Mapping[str, Tensor]) -> set[str]:
    """Name the codes and scales that are left once all known layouts are decoded."""
    names = set()
    for name, tensor in tensors.items():
        if part := _PART.search(name):
            names.add(name)
            # bitsandbytes keeps its codes under the weight's own name, and may even store them as floats.
            module = name[: part.end(1)]
            weight = tensors.get(f"{module}weight")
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
    """Name what a quantizer put in a linear layer beside its weight and bias. Its runtime does something with that."""
    layers = set()
    for name in checkpoint.decoded:
        if name.endswith(".weight") and checkpoint.architecture.role(name).is_projection:
            layers.add(name.removesuffix(".weight"))
    if not layers:
        return set()

    names = set()
    for name in checkpoint:
        parts = name.split(".")
        for depth in range(1, len(parts)):
            module = ".".join(parts[:depth])
            if module in layers and parts[depth:] not in (["weight"], ["bias"]):
                names.add(name)
    return {name for name in names if not (RUNTIME_SCALE.search(name) or RUNTIME_ZERO_POINT.search(name))}


def may_be_codes(tensor: Tensor) -> bool:
    return tensor.dtype.startswith(_CODE_DTYPES) and len(tensor.shape) >= 2 and is_weight(tensor)

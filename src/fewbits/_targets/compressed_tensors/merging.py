"""How transformers 5.27 reads the experts of a compressed-tensors folder.

It holds a layer's experts in stacks, and fills those by a route of its own. That route takes one scheme for all the
model's experts, and knows fewer formats than the one for linear layers.
"""

from collections.abc import Collection, Mapping

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints.runtime_rounding import ActivationSchemes
from fewbits._formats import TILED, ActivationScheme, Format, Scheme


def is_merged_expert(architecture: Architecture, name: str) -> bool:
    """Whether transformers decodes this weight into a stack of experts, and not into a module of its own.

    The few other weights that it converts as it loads them take the same route, and so count too.
    """
    if name in architecture.modules:
        return architecture.modules[name].is_converted
    return architecture.role(name) is Role.EXPERT and architecture.experts.loading in ("merged", None)


def merges_wrongly(format: Format, inputs: ActivationScheme | None = None) -> bool:
    """The route ignores global scales, zero points and tiles, misreads MXFP8's scales, and fails on unpacked int8."""
    if format.name == "int8" and inputs is not None:
        return True
    return format.name in ("nvfp4", "mxfp8_e4m3", "uint4") or format.block == TILED


def unquantized_parts(names: Collection[str], architecture: Architecture, schemes: Mapping[str, Scheme]) -> list[str]:
    """List the kept weights of single experts that transformers would merge. It does not load a draft layer."""
    parts = [name for name in names if name not in schemes and architecture.experts.stack_of(name)]
    return [name for name in parts if is_merged_expert(architecture, name) and not architecture.is_in_draft(name)]


def why_misread(
    names: Collection[str], architecture: Architecture, schemes: Mapping[str, Scheme], rounding: ActivationSchemes
) -> str | None:
    """Say which experts of this export transformers would not read right, if any."""
    if architecture.experts.loading == "stacks" and any(map(architecture.experts.stack_of, schemes)):
        return f"the quantized experts of {architecture.name}"
    merged = {name: scheme.format for name, scheme in schemes.items() if is_merged_expert(architecture, name)}
    for name, format in merged.items():
        if merges_wrongly(format, rounding.get(name)):
            return f"experts in {Scheme(format)}" + (" with --activations" if format.name == "int8" else "")
    formats = set(merged.values())
    if len(formats) > 1:
        return "experts in a mix of formats"
    # Beside FP8 ones, it passes a weight that has no scale through as it is.
    if any(format.name != "fp8_e4m3" for format in formats) and unquantized_parts(names, architecture, schemes):
        return "experts of which only some are quantized"
    return None

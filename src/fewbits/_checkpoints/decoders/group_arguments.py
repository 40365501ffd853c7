"""A format as the `weights` or `input_activations` of a compressed-tensors config group."""

from typing import Any

from fewbits._formats import E8M0, TILE, TILED, ActivationScheme, Format, Integer


def input_arguments(scheme: ActivationScheme) -> dict[str, Any]:
    format = scheme.rounding.format
    # NVFP4's block scales are found as it runs, and its global scale is stored.
    arguments = format_arguments(format) | {"dynamic": "local" if format.has_tensor_scale else not scheme.is_static}
    return arguments | {"strategy": "token"} if format.block == "row" else arguments


def format_arguments(format: Format) -> dict[str, Any]:
    kind = "int" if isinstance(format.element, Integer) else "float"
    arguments = {
        "type": kind,
        "num_bits": format.element.bits,
        "symmetric": not format.has_zero_points,
        "dynamic": False,
    }
    if format.block == TILED:
        return arguments | {"strategy": "block", "block_structure": [TILE, TILE]}
    if isinstance(format.block, str):
        return arguments | {"strategy": "channel" if format.block == "row" else "tensor"}
    if format.has_tensor_scale:
        scale = {"scale_dtype": "torch.float8_e4m3fn"}
        return arguments | {"strategy": "tensor_group", "group_size": format.block, **scale}
    scale = {"scale_dtype": "torch.uint8"} if format.scale_type == E8M0 else {}
    return arguments | {"strategy": "group", "group_size": format.block, **scale}

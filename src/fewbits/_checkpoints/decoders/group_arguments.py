"""Describe a format as the `weights` or `input_activations` of a compressed-tensors config group."""

from typing import Any

from fewbits._formats import E8M0, TILE, TILED, ActivationScheme, Format, Integer


def input_arguments(scheme: ActivationScheme) -> dict[str, Any]:
    format = scheme.rounding.format
    arguments = format_arguments(format)
    if format.has_tensor_scale:
        # NVFP4's block scales are found as it runs, and its global scale is stored.
        arguments["dynamic"] = "local"
    else:
        arguments["dynamic"] = not scheme.is_static
    if format.block == "row":
        arguments["strategy"] = "token"
    return arguments


def format_arguments(format: Format) -> dict[str, Any]:
    kind = "int" if isinstance(format.element, Integer) else "float"
    arguments: dict[str, Any] = {
        "type": kind,
        "num_bits": format.element.bits,
        "symmetric": not format.has_zero_points,
        "dynamic": False,
    }
    if format.block == TILED:
        arguments.update(strategy="block", block_structure=[TILE, TILE])
    elif format.block == "row":
        arguments.update(strategy="channel")
    elif isinstance(format.block, str):
        arguments.update(strategy="tensor")
    elif format.has_tensor_scale:
        arguments.update(strategy="tensor_group", group_size=format.block, scale_dtype="torch.float8_e4m3fn")
    elif format.scale_type == E8M0:
        arguments.update(strategy="group", group_size=format.block, scale_dtype="torch.uint8")
    else:
        arguments.update(strategy="group", group_size=format.block)
    return arguments

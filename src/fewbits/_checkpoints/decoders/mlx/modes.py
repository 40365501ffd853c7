"""The `quantization` of an MLX config: the mode, bits and group size of each module."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fewbits._formats import AFFINE_BLOCKS, Format

QUANTIZATION = "quantization"
AFFINE = "affine"


class Mode(NamedTuple):
    """The fields have the names of the config's keys."""

    group_size: int
    bits: int
    mode: str


#: The modes whose codes are floats. Each has one width and one group size.
FLOAT_MODES = {"mxfp4": Mode(32, 4, "mxfp4"), "nvfp4": Mode(16, 4, "nvfp4"), "mxfp8": Mode(32, 8, "mxfp8")}
_USUAL_AFFINE = Mode(64, 4, AFFINE)
_AFFINE_BITS = (1, 2, 3, 4, 5, 6, 8)


def mode_of(format: Format) -> Mode:
    if format.has_biases:
        return Mode(int(format.block), format.element.bits, AFFINE)
    return FLOAT_MODES[format.name.partition("_")[0]]


def stated_mode(quantization: Mapping[str, Any], module: str) -> Mode | None:
    """Return None if the config says that the module is not quantized. A module's entry inherits nothing."""
    entry = quantization.get(module, True)
    if not entry:
        return None
    stated = entry if isinstance(entry, Mapping) else quantization
    name = str(stated.get("mode", AFFINE))
    usual = FLOAT_MODES.get(name, _USUAL_AFFINE)
    mode = Mode(stated.get("group_size") or usual.group_size, stated.get("bits") or usual.bits, name)
    is_affine = name == AFFINE and mode.group_size in AFFINE_BLOCKS and mode.bits in _AFFINE_BITS
    if not is_affine and mode != FLOAT_MODES.get(name):
        raise ValueError(f"config.json gives it {in_words(mode)}, which MLX does not have")
    return Mode(int(mode.group_size), int(mode.bits), name)


def in_words(mode: Mode) -> str:
    return f"{mode.mode} codes of {mode.bits} bits in groups of {mode.group_size}"

"""llm-compressor's names, with the meanings that the package compressed-tensors gives them."""

from fewbits._formats import ACTIVATIONS, Scheme
from fewbits._targets.presets import SchemePreset

#: With 128, these are the groups that vLLM takes on every GPU.
_SMALLER_GROUPS = (64, 32)

PRESETS = {
    preset.name.lower(): preset
    for preset in (
        SchemePreset("W4A16", Scheme("int4:scale=search,block=128"), smaller_blocks=_SMALLER_GROUPS),
        SchemePreset("NVFP4A16", Scheme("nvfp4:scale=search")),
        SchemePreset("W8A16", Scheme("int8:block=128"), smaller_blocks=_SMALLER_GROUPS),
        SchemePreset("W8A8", Scheme("int8:block=row"), ACTIVATIONS["int8"]),
        SchemePreset("FP8_DYNAMIC", Scheme("fp8_e4m3"), ACTIVATIONS["fp8_e4m3"]),
        SchemePreset("FP8_BLOCK", Scheme("fp8_e4m3:block=128x128"), ACTIVATIONS["fp8_e4m3:block=128"]),
        SchemePreset("FP8", Scheme("fp8_e4m3:block=tensor"), ACTIVATIONS["fp8_e4m3:block=tensor"]),
    )
}

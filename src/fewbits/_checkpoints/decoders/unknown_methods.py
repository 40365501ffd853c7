"""Name what a quantized model's runtime may do to it, beyond what fewbits decodes."""

import re
from collections.abc import Mapping
from typing import Any

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.gptq_awq import AUTO_ROUND
from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION, read_header

#: The methods whose tensors and settings we can follow. Others may rotate a weight, or scale its inputs.
_METHODS = re.compile(r"compressed[-_]tensors|(fbgemm_)?fp8|mxfp[48]|modelopt\w*|gptq|awq|bitsandbytes\w*")
#: Settings under which a runtime rotates activations, or adds a low-rank correction: AutoRound's and GPTQModel's.
_STEPS = ("rotation_config", "spinquant_config", "hadamard_config", "rotation", "adapter")


def unknown_method(options: Mapping[str, Any]) -> list[str]:
    """List the `quant_method` of a quantization_config, unless we know it."""
    method = options.get("quant_method")
    is_known = method is None or method in AUTO_ROUND or _METHODS.fullmatch(str(method))
    return [] if is_known else [str(method)]


def unknown_steps(options: Mapping[str, Any]) -> list[str]:
    return [key for key in _STEPS if options.get(key)]


def gguf_rotation(checkpoint: Checkpoint) -> list[str]:
    is_rotated = any(key.startswith(f"{GGUF_ROTATION}.") for key in checkpoint.gguf or ())
    return [GGUF_ROTATION] if is_rotated else []


def unknown_in_words(name: str, label: str) -> str:
    if name == GGUF_ROTATION:
        return (
            f"{label} has rotated weights ({name}). They are not comparable with the original's, and only a runtime "
            "that reads those keys runs them rightly."
        )
    return f"{label} uses {name}, which fewbits cannot undo, so its tensors may not be comparable with the original's."


def unknown_between(first: Checkpoint, second: Checkpoint) -> list[str]:
    """List what keeps two checkpoints from being compared. GGUFs that are rotated alike can be."""
    # A GGUF that was given transformers' names has been read again, and has only its keys to say so.
    names = dict.fromkeys(
        [*first.unknown_methods, *gguf_rotation(first), *second.unknown_methods, *gguf_rotation(second)]
    )
    if gguf_rotation(first) and gguf_rotation(second) and _rotation_keys(first) == _rotation_keys(second):
        del names[GGUF_ROTATION]
    return list(names)


def _rotation_keys(checkpoint: Checkpoint) -> dict[str, bytes]:
    """Read the keys from the file, since the checkpoint's metadata leaves out the long table of signs."""
    keys = read_header(checkpoint.files[0], checkpoint.label).keys
    return {name: content for name, content in keys.items() if name.startswith(GGUF_ROTATION)}

"""Tensors that a GGUF has no place for. They are left out if the model gives the same without them."""

import re
from collections.abc import Mapping

import numpy as np

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf.hyperparameters import Hyperparameters
from fewbits._checkpoints.files.gguf.placement import Placement
from fewbits._checkpoints.tensor import Tensor
from fewbits._words import first_few

#: transformers' classes that end in a language model's head, or in none. Any other has a head of its own.
_LANGUAGE_MODEL = re.compile(r"(?!.*(Heads|Reward|Value))\w+(ForCausalLM|ForConditionalGeneration|Model)")


def drop_unused(
    matrices: Checkpoint,
    architecture: Architecture,
    model: Hyperparameters,
    found: dict[str, Placement],
    shapes: Mapping[str, tuple[int, ...]],
) -> list[str]:
    """Remove them from `found`, or refuse the model. Return notes."""
    extra = [
        name
        for name in matrices
        if architecture.role(name) not in (Role.BUFFER, Role.VISION)
        and (name not in found or any(part.name not in shapes for part in found[name].parts))
    ]
    if not extra:
        return []
    for setting, pattern in model.family.lacking_biases.items():
        biases = [name for name in extra if re.search(pattern, name)]
        if model.settings.get(setting) and not all(_is_zero(matrices[name]) for name in biases):
            model.settings.require({setting: (False,)}, model.architecture)
    # transformers' own language models ignore a tensor that config.json does not call for.
    if user := _possible_user(matrices):
        raise ValueError(
            f"llama.cpp's {model.architecture} has no place for {first_few(extra)}, which config.json's {user} may "
            "need. Use --target compressed-tensors."
        )
    for name in extra:
        found.pop(name, None)
    return [f"Left out, since the model that config.json describes gives the same without: {first_few(extra)}."]


def _possible_user(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.config
    classes = config.get("architectures")
    if isinstance(classes, list) and not all(_LANGUAGE_MODEL.fullmatch(str(name)) for name in classes):
        return f"architectures={classes}"
    if "AutoModel" in str(config.get("auto_map")):
        return "auto_map, the model's own code,"
    if config.get("quantization_config"):
        return "quantization_config"
    return None


def _is_zero(tensor: Tensor) -> bool:
    return all(tensor.slabs().each(lambda slab, start: not np.any(slab.converted(np.float32))))

"""A folder for MLX, as the model that transformers would have: decoded, and with mlx-lm's `sanitize` undone."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from fewbits._architectures import Architecture
from fewbits._architectures.mlx.families import mlx_family, model_type_in_transformers
from fewbits._architectures.mlx.placement import (
    is_in_tower,
    is_turned_convolution,
    is_unknown_stack,
    joined_heads,
    placement_of,
    released_tensors,
)
from fewbits._architectures.mlx.record import MlxFamily
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.mlx.codes import Stored, parts_of_modules, stored_tensors
from fewbits._checkpoints.decoders.mlx.gathering import gathered, in_own_shape, with_heads_joined
from fewbits._checkpoints.decoders.mlx.modes import QUANTIZATION
from fewbits._checkpoints.decoders.quantized_weights import options_in, without_options
from fewbits._checkpoints.decoders.unknown_methods import unknown_in_words
from fewbits._checkpoints.experts import stacked, stacks_of_parts
from fewbits._checkpoints.matrices import transposed
from fewbits._checkpoints.tensor import Tensor
from fewbits._words import counted, first_few

#: Writers put the metadata first.
_SAVED_BY_MLX = re.compile(rb'\{\s*"__metadata__":\s*\{[^}]*"format":\s*"mlx"')
_START_OF_HEADER = 1024
#: With these settings mlx-lm rounds activations, or runs the folder's own code.
_UNKNOWN_STEPS = ("quantize_activations", "model_file")


def is_for_mlx(checkpoint: Checkpoint) -> bool:
    """Tell by the codes, or for a model that is not quantized by its files' metadata."""
    if any("scales" in parts for parts in parts_of_modules(checkpoint).values()):
        return True
    if not checkpoint.config or options_in(checkpoint.config).get("quant_method"):
        return False
    first = next((path for path in checkpoint.files if path.suffix == ".safetensors"), None)
    return first is not None and _is_saved_by_mlx(first)


def from_mlx(checkpoint: Checkpoint) -> Checkpoint:
    """Return the model as its family is released. What cannot be traced back keeps its name, and is noted."""
    label = checkpoint.label
    if not checkpoint.config:
        return _with_codes_marked(checkpoint)
    stored = stored_tensors(checkpoint)
    count = sum(each.is_decoded for each in stored.values())
    config = {key: value for key, value in without_options(checkpoint.config).items() if key != QUANTIZATION}
    if "model_type" in config:
        config["model_type"] = model_type_in_transformers(config)
    model = replace(checkpoint, config=config, is_mlx=True, is_quantized=count > 0)

    family = mlx_family(config)
    try:
        restored = list(_restored(_with_latent_weights(stored), family, model.architecture))
    except ValueError as error:
        raise ValueError(f"{label} is damaged: {error}") from None
    tensors = [each.tensor for each in restored]
    model = replace(model, tensors=tensors, decoded=[each.tensor.name for each in restored if each.is_decoded])

    unknown = [key for key in _UNKNOWN_STEPS if config.get(key)]
    unknown += dict.fromkeys(_module_of(each) for each in tensors if _is_unknown_stack(each, model.architecture))
    if family.has_altered_values:
        unknown.append(f"mlx-lm's changes to {config['model_type']}")
    notes = [*checkpoint.notes, *(unknown_in_words(name, label) for name in unknown)]
    if count:
        notes.append(f"Decoded {counted(count, 'quantized tensor')} of {label}.")
    if unread := [tensor.name for tensor in tensors if tensor.dtype.startswith("packed")]:
        notes.append(f"fewbits does not know the order of the axes of {first_few(unread, 1)} in {label}.")
    model = replace(model, notes=notes, unknown_methods=tuple(unknown))
    return _with_experts_stacked(model) if family.names.is_released_in_stacks else model


def _is_saved_by_mlx(path: Path) -> bool:
    with path.open("rb") as file:
        return _SAVED_BY_MLX.match(file.read(_START_OF_HEADER), 8) is not None


def _with_codes_marked(checkpoint: Checkpoint) -> Checkpoint:
    """Shapes alone do not tell four bits in groups of 64 from eight in groups of 32."""
    names = {tensor.name for parts in parts_of_modules(checkpoint).values() for tensor in parts.values()}
    tensors = [_marked(tensor) if tensor.name in names else tensor for tensor in checkpoint.tensors]
    note = f"{checkpoint.label} is quantized for MLX, and cannot be decoded without its config.json."
    return replace(checkpoint, tensors=tensors, notes=[*checkpoint.notes, note], is_quantized=True)


def _marked(tensor: Tensor) -> Tensor:
    """Keep anything from taking it for a weight."""
    return tensor._replace(dtype=f"packed {tensor.dtype}")


def _with_latent_weights(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    joined = dict(stored)
    for path in stored:
        if names := joined_heads(path):
            values, whole = names
            if values not in stored:
                raise ValueError(f"it lacks {values}")
            joined[whole] = with_heads_joined(whole, joined.pop(path), joined.pop(values))
    return joined


def _restored(stored: Mapping[str, Stored], family: MlxFamily, architecture: Architecture) -> Iterator[Stored]:
    # mlx-lm shifts norms in the step that turns convolutions, so the one shows the other.
    if not any(is_turned_convolution(path, own.shape) for path, own in stored.items()):
        family = replace(family, names=family.names._replace(shifted_norms=None))
    seen = set()
    for path, own in stored.items():
        tensor = in_own_shape(own)
        if is_in_tower(path, architecture):
            # MLX has a convolution's channels last, and only a tower's own code says which tensors those are.
            yield own._replace(tensor=_marked(tensor) if len(own.shape) > 2 else tensor)
            continue
        released = released_tensors(path, own.shape, family)
        if not released:
            yield own._replace(tensor=tensor)
        for name, shape in released.items():
            if name not in seen:
                seen.add(name)
                yield _one_restored(name, shape, path, stored, family, architecture)


def _one_restored(
    name: str,
    shape: tuple[int, ...],
    path: str,
    stored: Mapping[str, Stored],
    family: MlxFamily,
    architecture: Architecture,
) -> Stored:
    own = stored[path]
    placement = placement_of(name, shape, family)
    if len(placement.pieces) == 1 and placement.expert is None:
        # One tensor is all of it. mlx-lm also takes a convolution that has not been turned yet.
        placement = placement._replace(shape=own.shape)
        stored = {path: own._replace(tensor=in_own_shape(own))}
    tensor = gathered(name, shape, placement, stored)
    if family.is_tested and len(shape) == 2 and name.endswith(".weight") and architecture.is_transposed(name):
        tensor = transposed(tensor)
    return Stored(tensor.shape, tensor, own.is_decoded)


def _is_unknown_stack(tensor: Tensor, architecture: Architecture) -> bool:
    return is_unknown_stack(tensor.name, tensor.shape) and not is_in_tower(tensor.name, architecture)


def _module_of(stack: Tensor) -> str:
    """Return the name of the module above the stack's own, such as switch_mlp."""
    return stack.name.rsplit(".", 3)[-3] if stack.name.count(".") > 1 else stack.name


def _with_experts_stacked(model: Checkpoint) -> Checkpoint:
    experts = model.architecture.experts

    def as_released(stack: str) -> str:
        for older_end, usual_end in experts.older_names.items():
            if stack.endswith(usual_end):
                return stack.removesuffix(usual_end) + older_end
        return stack

    in_stacks = stacked(model, experts, stacks_of_parts(model, experts))
    tensors = [tensor._replace(name=as_released(tensor.name)) for tensor in in_stacks.tensors]
    decoded = dict.fromkeys(as_released(experts.stack_of(name) or name) for name in model.decoded)
    return replace(model, tensors=tensors, decoded=list(decoded))

"""Which of a model's tensors are quantized, unless a plan says otherwise."""

from collections.abc import Mapping

from fewbits._architectures import Role, embeds_tower_input
from fewbits._checkpoints import Tensor
from fewbits._checkpoints.selection import reason_to_leave_tensor_out, select
from fewbits._formats import FloatType
from fewbits._planning.request import Selection
from fewbits._targets.model import Outline

_EMBEDDING_AND_HEAD = (Role.EMBEDDING, Role.HEAD)


def weights_to_quantize(model: Outline, selection: Selection, *, embedding_and_head: bool) -> list[Tensor]:
    """Return the projections, and whatever was asked for by name, in the order of their layers."""
    selected, _ = select(model.source, list(selection.include), list(selection.exclude), selection.aliases)
    chosen = []
    of_towers = []
    for tensor in selected:
        role = model.target.architecture.role(tensor.name)
        if selection.names(tensor.name):
            chosen.append(tensor)
        elif not is_weight(model, tensor):
            continue
        elif role.is_projection or (embedding_and_head and role in _EMBEDDING_AND_HEAD):
            chosen.append(tensor)
        elif role is Role.VISION and not embeds_tower_input(tensor.name):
            of_towers.append(tensor)
    # A tower is kept for the sake of the language model. Where there is none, the tower is the model.
    return chosen or of_towers


def left_out_by_globs(model: Outline, selection: Selection) -> dict[str, str]:
    """Return the reason for each tensor that the globs leave out."""
    include = list(selection.include)
    exclude = list(selection.exclude)
    if not include and not exclude:
        return {}
    reasons = {
        name: reason_to_leave_tensor_out(name, include, exclude, selection.aliases.get(name, ()))
        for name in model.source
    }
    return {name: reason for name, reason in reasons.items() if reason}


def why_unplanned(model: Outline, tensor: Tensor) -> str:
    """Say why a plan keeps this tensor as it is stored."""
    return model.target.options(tensor.name, tensor.shape).reason or "the plan gives no scheme"


def pinned_floats(model: Outline, selection: Selection) -> dict[str, FloatType]:
    """Return the weights that are pinned to another float, and so are not quantized."""
    floats = {name: each for name, each in selection.pinned.items() if isinstance(each, FloatType)}
    for name, dtype in floats.items():
        if model.target.fallback_for(model, name, dtype) is None:
            raise ValueError(f"cannot convert {name} to {dtype.name}: {model.target.runtimes} takes it only as it is")
    return floats


def why_converted(dtypes: Mapping[str, FloatType]) -> dict[str, str]:
    return {name: f"converted to {dtype.name}" for name, dtype in dtypes.items()}


def nothing_to_quantize(model: Outline) -> ValueError:
    return ValueError(f"{model.source.label} has no linear layer's weight left to quantize")


def is_weight(model: Outline, tensor: Tensor) -> bool:
    """Tell whether this is a matrix that inputs are multiplied by, or a stack of those."""
    if len(tensor.shape) == 3 and model.target.architecture.role(tensor.name) is Role.EXPERT:
        return True
    # In a GGUF, any stack of matrices is multiplied as one.
    dimensions = (2, 3) if model.source.gguf is not None else (2,)
    return len(tensor.shape) in dimensions and tensor.name.endswith(".weight")

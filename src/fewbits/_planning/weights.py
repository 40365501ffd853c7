"""Which of a model's tensors are quantized, unless a plan says otherwise."""

from fewbits._architectures import Role
from fewbits._checkpoints import Tensor
from fewbits._checkpoints.selection import reason_to_leave_tensor_out, select
from fewbits._planning.request import Selection
from fewbits._targets.model import Outline

_EMBEDDING_AND_HEAD = (Role.EMBEDDING, Role.HEAD)


def weights_to_quantize(model: Outline, selection: Selection, *, embedding_and_head: bool) -> list[Tensor]:
    """Return the projections, and whatever `include` gives by its exact name, in the order of their layers."""
    selected, _ = select(model.source, list(selection.include), list(selection.exclude), {})
    named = set(selection.include)
    chosen = []
    of_towers = []
    for tensor in selected:
        role = model.target.architecture.role(tensor.name)
        if tensor.name in named:
            chosen.append(tensor)
        elif not _is_weight(tensor, role, is_in_gguf=model.source.gguf is not None):
            continue
        elif role.is_projection or (embedding_and_head and role in _EMBEDDING_AND_HEAD):
            chosen.append(tensor)
        elif role is Role.VISION and "embed" not in tensor.name:
            of_towers.append(tensor)
    # A tower is kept for the sake of the language model. Where there is none, the tower is the model.
    return chosen or of_towers


def left_out_by_globs(model: Outline, selection: Selection) -> dict[str, str]:
    """Return the reason for each tensor that the globs leave out."""
    include = list(selection.include)
    exclude = list(selection.exclude)
    if not include and not exclude:
        return {}
    reasons = {name: reason_to_leave_tensor_out(name, include, exclude) for name in model.source}
    return {name: reason for name, reason in reasons.items() if reason}


def why_unplanned(model: Outline, tensor: Tensor) -> str:
    """Say why a plan keeps this tensor as it is stored."""
    return model.target.options(tensor.name, tensor.shape).reason or "the plan gives no scheme"


def nothing_to_quantize(model: Outline) -> ValueError:
    return ValueError(f"{model.source.label} has no linear layer's weight left to quantize")


def _is_weight(tensor: Tensor, role: Role, *, is_in_gguf: bool) -> bool:
    if len(tensor.shape) == 3 and role is Role.EXPERT:
        return True
    # In a GGUF, any stack of matrices is multiplied as one.
    dimensions = (2, 3) if is_in_gguf else (2,)
    return len(tensor.shape) in dimensions and tensor.name.endswith(".weight")

"""Where mlx-lm's model holds each tensor, and the way back.

The tensors go by transformers' names, with experts one by one and every matrix [out, in].
"""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fewbits._architectures.architecture import Architecture, Role
from fewbits._architectures.mlx.families import text_settings
from fewbits._architectures.mlx.record import MlxFamily, Names
from fewbits._architectures.names import layer_of

Shape = tuple[int, ...]

#: These depend on the class that saved the model.
_WRAPPERS = re.compile(r"^((model|language_model|transformer|gpt_neox|backbone)\.)*")
_HEAD = re.compile(r"(lm_head|embed_out)\.")
_ONE_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)\.weight")
_CONVOLUTION = re.compile(r"\.conv(1d)?\.weight$")
_KEYS_OR_VALUES = re.compile(r"\.self_attn\.(k_proj|v_proj|k_norm)\.")
_GATE_AND_UP = ("gate_proj", "up_proj")
#: Latent attention's weight that makes keys and values, and the two stacks by head that mlx-lm cuts it into.
_LATENT = ".kv_b_proj.weight"
_LATENT_KEYS = ".embed_q.weight"
_LATENT_VALUES = ".unembed_out.weight"


class Piece(NamedTuple):
    """Some rows of a tensor, which lie one after another in one of mlx-lm's."""

    name: str
    rows: range
    #: How many rows come before them there. A stack counts as one matrix, with its experts one below the other.
    first: int = 0


class Placement(NamedTuple):
    pieces: tuple[Piece, ...]
    #: The shape of each piece's tensor, or of one expert in it.
    shape: Shape
    expert: int | None = None
    #: Whether the pieces count single values, and not rows.
    is_flat: bool = False
    #: Whether mlx-lm holds one plus each value.
    is_shifted: bool = False


def placement_of(name: str, shape: Shape, family: MlxFamily) -> Placement:
    rows = range(shape[0] if shape else 1)
    if not family.is_tested:
        return Placement((Piece(name, rows),), shape)
    names = family.names
    path = _in_mlx(name, names)
    if expert := _ONE_EXPERT.fullmatch(path):
        return _in_stack(f"{expert[1]}.{names.experts}", int(expert[2]), expert[3], shape, names)
    for end, halves in names.cuts.items():
        if path.endswith(end) and shape:
            return _in_halves([path.removesuffix(end) + half for half in halves], shape, names)
    if _CONVOLUTION.search(path) and len(shape) == 3 and shape[1] == 1:
        # MLX has the channels last. Each filter reads one, so no value moves.
        shape = (shape[0], shape[2], 1)
    is_shifted = names.shifted_norms is not None and re.search(names.shifted_norms, path) is not None
    return Placement((Piece(path, rows),), shape, is_shifted=is_shifted)


def released_tensors(path: str, shape: Shape, family: MlxFamily) -> dict[str, Shape]:
    """Name the tensors of which one of mlx-lm's holds pieces, as the family's releases do, with their shapes.

    Return none for a tensor that does not have the name and the shape that mlx-lm gives it.
    """
    if is_turned_convolution(path, shape):
        shape = (shape[0], 1, shape[1])
    found = _candidates(path, shape, family.names) if family.is_tested else {path: shape}
    for name, own in found.items():
        if path not in [piece.name for piece in placement_of(name, own, family).pieces]:
            return {}
    return found


def is_turned_convolution(name: str, shape: Shape) -> bool:
    return _CONVOLUTION.search(name) is not None and len(shape) == 3 and shape[1] > shape[2] == 1


def is_unknown_stack(name: str, shape: Shape) -> bool:
    """Whether this has the form that mlx-lm gives to a stack of matrices, and no model of transformers has."""
    return len(shape) == 3 and name.endswith(".weight") and re.search(r"conv|(in|out)put_linear", name) is None


def is_cut_by_head(name: str) -> bool:
    """Whether mlx-lm transposes a part of this weight as it loads it. It would have to quantize that again."""
    return name.endswith(_LATENT)


def joined_heads(path: str) -> tuple[str, str] | None:
    """For the keys' half of a weight that `is_cut_by_head`: return the name of the values' half, and the weight's."""
    if not path.endswith(_LATENT_KEYS):
        return None
    attention = path.removesuffix(_LATENT_KEYS)
    return attention + _LATENT_VALUES, attention + _LATENT


def is_in_tower(name: str, architecture: Architecture) -> bool:
    return architecture.role(name) is Role.VISION


def why_left_out(name: str, architecture: Architecture, family: MlxFamily, config: Mapping[str, Any]) -> str | None:
    """Say what this tensor belongs to, if mlx-lm's model has no place for it."""
    if is_in_tower(name, architecture):
        return Role.VISION.value
    if architecture.is_in_draft(name):
        return Role.DRAFT.value
    if architecture.role(name) is Role.BUFFER:
        return Role.BUFFER.value
    if family.names.drops_unused_keys and _KEYS_OR_VALUES.search(name):
        text = text_settings(config)
        layers = text.get("num_hidden_layers")
        sharing = text.get("num_kv_shared_layers")
        if isinstance(layers, int) and isinstance(sharing, int) and (layer_of(name) or 0) >= layers - sharing:
            return "keys and values that no layer reads"
    return None


def _in_mlx(name: str, names: Names) -> str:
    inner = _WRAPPERS.sub("", name)
    if head := _HEAD.match(inner):
        return names.head.in_mlx + inner[head.end() :]
    inner = f".{inner}"
    for old, new in (*names.as_released.items(), *names.renames.items()):
        inner = inner.replace(old, new)
    return names.decoder.in_mlx + inner[1:]


def _as_released(path: str, names: Names) -> str:
    if path.startswith(names.head.in_mlx):
        return names.head.released + path.removeprefix(names.head.in_mlx)
    inner = "." + path.removeprefix(names.decoder.in_mlx)
    for released, in_mlx in names.renames.items():
        inner = inner.replace(in_mlx, released)
    return names.decoder.released + inner[1:]


def _in_stack(module: str, expert: int, part: str, shape: Shape, names: Names) -> Placement:
    height = shape[0]
    if not (names.is_interleaved and part in _GATE_AND_UP):
        piece = Piece(f"{module}.{names.expert_parts.get(part, part)}.weight", range(height), expert * height)
        return Placement((piece,), shape, expert)

    # The two parts are only the upper and the lower half of an expert's rows, of which the even ones are the gate's.
    above = _GATE_AND_UP.index(part) * height
    pieces = []
    for parity, projection in enumerate(_GATE_AND_UP):
        rows = range((above + parity) % 2, height, 2)
        first = expert * height + len(range(parity, above, 2))
        pieces.append(Piece(f"{module}.{projection}.weight", rows, first))
    return Placement(tuple(pieces), shape, expert)


def _in_halves(paths: list[str], shape: Shape, names: Names) -> Placement:
    if names.is_interleaved:
        pieces = [Piece(path, range(parity, math.prod(shape), 2)) for parity, path in enumerate(paths)]
        return Placement(tuple(pieces), (*shape[:-1], shape[-1] // 2), is_flat=True)
    height = shape[0] // 2
    pieces = [Piece(path, range(half * height, (half + 1) * height)) for half, path in enumerate(paths)]
    return Placement(tuple(pieces), (height, *shape[1:]))


def _candidates(path: str, shape: Shape, names: Names) -> dict[str, Shape]:
    stack = re.fullmatch(rf"(.*)\.{re.escape(names.experts)}\.(\w+)\.weight", path)
    if stack and len(shape) == 3:
        part = next((own for own, in_mlx in names.expert_parts.items() if in_mlx == stack[2]), stack[2])
        parts = _GATE_AND_UP if names.is_interleaved and part in _GATE_AND_UP else (part,)
        experts = _as_released(f"{stack[1]}.experts", names)
        return {f"{experts}.{expert}.{each}.weight": shape[1:] for expert in range(shape[0]) for each in parts}
    for end, halves in names.cuts.items():
        for half in halves:
            if path.endswith(half) and shape:
                whole = (*shape[:-1], 2 * shape[-1]) if names.is_interleaved else (2 * shape[0], *shape[1:])
                return {_as_released(path.removesuffix(half) + end, names): whole}
    return {_as_released(path, names): shape}

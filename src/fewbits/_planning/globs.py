"""What the globs of `--include`, `--exclude` and `--tensor-type` mean for one model."""

from fewbits._architectures import Role, is_position_table
from fewbits._checkpoints import Tensor
from fewbits._checkpoints.selection import Aliases, matches, modules_above
from fewbits._formats import FloatType, Scheme
from fewbits._planning.request import Selection
from fewbits._planning.weights import is_weight, left_out_by_globs
from fewbits._targets.model import Outline
from fewbits._words import closest_to

#: What transformers calls the embedding and the head of a GGUF.
_IN_TRANSFORMERS = {"token_embd.weight": "model.embed_tokens.weight", "output.weight": "lm_head.weight"}


def resolved_globs(model: Outline, selection: Selection) -> Selection:
    """Fill in `aliases` and `pinned`, and add to `include` the exact names of the unusual weights that it asks for.

    A glob that matches nothing is refused, since what it was to spare or to pin would be quantized like the rest.
    """
    if not (selection.include or selection.exclude or selection.tensor_types):
        return selection
    aliases = _aliases(model)
    include = list(selection.include)
    for glob in selection.include:
        matched = _matched_by(glob, model, aliases, "--include")
        if not _projections_among(matched, model):
            # `*embed*` can only be meant for weights that are usually kept, which an exact name takes.
            include += _likeliest_meant(matched, model)
    for glob in selection.exclude:
        _matched_by(glob, model, aliases, "--exclude")
    selection = selection._replace(include=include, aliases=aliases)
    return selection._replace(pinned=_pinned(model, selection))


def _pinned(model: Outline, selection: Selection) -> dict[str, Scheme | FloatType]:
    """Where several globs match a weight the first counts, as in llama-quantize."""
    left_out = left_out_by_globs(model, selection) if selection.tensor_types else {}
    pinned: dict[str, Scheme | FloatType] = {}
    for glob, tensor_type in selection.tensor_types.items():
        matched = _matched_by(glob, model, selection.aliases, "--tensor-type")
        weights = _projections_among(matched, model) or _likeliest_meant(matched, model)
        if not weights:
            raise ValueError(f"--tensor-type {glob!r} matches no weight of a linear layer, only {matched[0].name}")
        written = [name for name in weights if model.writes(name)]
        if not written:
            raise ValueError(f"--tensor-type {glob!r} matches only weights that {model.target.name} does not hold")
        selected = [name for name in written if name not in left_out]
        if not selected:
            raise ValueError(f"--tensor-type {glob!r} matches only weights that --include or --exclude leaves out")
        for name in selected:
            pinned.setdefault(name, tensor_type)
    return pinned


def _projections_among(tensors: list[Tensor], model: Outline) -> list[str]:
    role = model.target.architecture.role
    return [tensor.name for tensor in tensors if role(tensor.name).is_projection and is_weight(model, tensor)]


def _likeliest_meant(tensors: list[Tensor], model: Outline) -> list[str]:
    """Return the language model's own matrices, or else a tower's or draft's, or else position tables.

    vLLM and llama.cpp read position tables only unquantized.
    """
    matrices = [tensor.name for tensor in tensors if _is_matrix(tensor)]
    weights = [name for name in matrices if not is_position_table(name)]
    is_only_a_tower = not _projections_among(model.source.tensors, model)
    aside = () if is_only_a_tower else (Role.VISION, Role.DRAFT)
    own = [name for name in weights if model.target.architecture.role(name) not in aside]
    return own or weights or matrices


def _aliases(model: Outline) -> Aliases:
    """Return each tensor's names in transformers' model and in the target, with the modules that hold those."""
    architecture = model.target.architecture
    names = {}
    for name in model.source:
        loaded = f"{architecture.module_name(name)}.{name.rpartition('.')[2]}"
        names[name] = [loaded, *model.names_in_target(name)]
        if name in _IN_TRANSFORMERS:
            names[name].append(_IN_TRANSFORMERS[name])
    if embedding := _tied_embedding(model):
        names[embedding].append("lm_head.weight")
    return {
        name: [alias for other in others if other != name for alias in (other, *modules_above(other))]
        for name, others in names.items()
    }


def _tied_embedding(model: Outline) -> str | None:
    """Where no head is written, the table with the most tokens also serves as that."""
    tensors = [tensor for tensor in model.source.tensors if model.writes(tensor.name)]
    roles = {tensor.name: model.target.architecture.role(tensor.name) for tensor in tensors}
    embeddings = [each for each in tensors if roles[each.name] is Role.EMBEDDING and _is_matrix(each)]
    if Role.HEAD in roles.values() or not embeddings:
        return None
    return max(embeddings, key=lambda tensor: (tensor.shape[0], -tensor.shape[1])).name


def _matched_by(glob: str, model: Outline, aliases: Aliases, option: str) -> list[Tensor]:
    matched = [
        tensor
        for tensor in model.source.tensors
        if matches([tensor.name, *modules_above(tensor.name), *aliases[tensor.name]], [glob])
    ]
    if not matched:
        raise ValueError(
            f"{option} {glob!r} matches no tensor or module. A glob must match a whole name, such as "
            f"{_name_like(glob, model)}"
        )
    return matched


def _name_like(glob: str, model: Outline) -> str:
    known = [*model.source, *(each for name in model.source for each in model.names_in_target(name))]
    # llama-quantize's patterns match any part of a name, so its users leave out the stars.
    holders = [name for name in known if f".{glob}" in name]
    if holders:
        return f"{holders[0]}: try '*{glob}*'"
    return closest_to(glob, known) or known[0]


def _is_matrix(tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight")

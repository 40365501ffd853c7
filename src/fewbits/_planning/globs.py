"""What `--include` and `--exclude` mean for one model, as names of its tensors."""

from collections.abc import Mapping, Sequence

from fewbits._architectures import Architecture, Role, is_position_table
from fewbits._checkpoints.selection import matches, modules_above
from fewbits._planning.request import Selection
from fewbits._targets.model import Outline
from fewbits._words import closest_to

#: What transformers calls a GGUF's ends.
_GGUF_ALIASES = {"token_embd.weight": "model.embed_tokens.weight", "output.weight": "lm_head.weight"}


def resolved_globs(model: Outline, selection: Selection) -> Selection:
    """Add to the globs the exact names of the tensors that they mean, beyond those that they match as stored.

    A glob that matches nothing is refused, since what it was to spare would be quantized.
    """
    include = selection.include
    exclude = selection.exclude
    if not include and not exclude:
        return selection
    shapes = model.source.shapes
    architecture = model.target.architecture
    loaded_names = _loaded_names(shapes, architecture)
    included = [*include]
    excluded = [*exclude]
    for glob in include:
        as_stored, as_loaded = _matched_by(glob, loaded_names, "--include")
        projections = [name for name in (*as_stored, *as_loaded) if architecture.role(name).is_projection]
        if any(len(shapes[name]) > 1 for name in projections):
            included += [name for name in as_loaded if name in projections and len(shapes[name]) > 1]
        else:
            # `*embed*` can only be meant for weights that are usually kept, which an exact name takes.
            matrices = [name for name in (*as_stored, *as_loaded) if _is_matrix(name, shapes[name])]
            included += _most_likely_meant(matrices, shapes, architecture)
    for glob in exclude:
        excluded += _matched_by(glob, loaded_names, "--exclude")[1]
    return selection._replace(include=included, exclude=excluded)


def _most_likely_meant(
    matched: list[str], shapes: Mapping[str, Sequence[int]], architecture: Architecture
) -> list[str]:
    """Return the language model's own weights, or else a tower's or draft's, or else position tables.

    vLLM and llama.cpp read position tables only unquantized.
    """
    weights = [name for name in matched if not is_position_table(name)]
    is_only_a_tower = not any(architecture.role(name).is_projection for name in shapes if len(shapes[name]) > 1)
    aside = () if is_only_a_tower else (Role.VISION, Role.DRAFT)
    own = [name for name in weights if architecture.role(name) not in aside]
    return own or weights or matched


def _loaded_names(shapes: Mapping[str, Sequence[int]], architecture: Architecture) -> dict[str, list[str]]:
    """For each stored tensor, its names in transformers' model. There a tied embedding is also the head."""
    roles = {name: architecture.role(name) for name in shapes}
    is_tied = Role.HEAD not in roles.values()
    names = {name: [f"{architecture.module_name(name)}.{name.rpartition('.')[2]}"] for name in shapes}
    for name, alias in _GGUF_ALIASES.items():
        if name in names:
            names[name].append(alias)
    embeddings = [name for name, role in roles.items() if role is Role.EMBEDDING and _is_matrix(name, shapes[name])]
    if is_tied and embeddings:
        of_tokens = max(embeddings, key=lambda name: (shapes[name][0], -shapes[name][1]))
        names[of_tokens].append("lm_head.weight")
    return names


def _matched_by(glob: str, loaded_names: Mapping[str, list[str]], option: str) -> tuple[list[str], list[str]]:
    """The tensors that it matches by their stored names, and those that it matches only by their loaded ones."""
    as_stored, as_loaded = [], []
    for name, others in loaded_names.items():
        if _matches_tensor(glob, name):
            as_stored.append(name)
        elif any(_matches_tensor(glob, other) for other in others):
            as_loaded.append(name)
    if not as_stored and not as_loaded:
        example = closest_to(glob, loaded_names) or next(iter(loaded_names))
        raise ValueError(
            f"{option} {glob!r} matches no tensor or module. A glob must match a whole name, such as {example}"
        )
    return as_stored, as_loaded


def _matches_tensor(glob: str, name: str) -> bool:
    return matches([name, *modules_above(name)], [glob])


def _is_matrix(name: str, shape: Sequence[int]) -> bool:
    return len(shape) == 2 and name.endswith(".weight")

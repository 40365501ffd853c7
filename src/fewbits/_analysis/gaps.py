"""Telling the harmless gaps in a diff of checkpoints from those that must fail a gate."""

from collections.abc import Collection

from fewbits._analysis.differences import is_model
from fewbits._analysis.pairing import Pairing
from fewbits._architectures import Architecture, Role
from fewbits._architectures.mlx.families import mlx_family
from fewbits._architectures.mlx.placement import is_in_tower, why_left_out
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.decoders.unknown_methods import unknown_between
from fewbits._checkpoints.matrices import as_matrices, matrices_of
from fewbits._checkpoints.non_weights import is_weight
from fewbits._checkpoints.selection import holds_numbers
from fewbits._checkpoints.tensor import have_equal_values
from fewbits._report import Row
from fewbits._report.gaps import ADDED, NOT_NUMBERS, ONLY_ACTUAL, ONLY_REFERENCE, UNKNOWN_METHOD

TIED = f"{ONLY_REFERENCE}, and tied to a tensor that both have"
_NOT_A_WEIGHT = "not a weight"


def with_gaps_judged(
    skipped: list[Row], reference: Checkpoint, actual: Checkpoint, pairs: Collection[tuple[Tensor, Tensor]]
) -> list[Row]:
    """Change the reason of each entry that loses no weight, or that adds one, for `uncompared_weights`."""
    shared = {partner.name for _, partner in pairs}
    ends = [tensor for tensor in reference.tensors if _is_head_or_embedding(tensor, reference.architecture)]
    missing = {entry["name"] for entry in skipped if entry["reason"] == ONLY_REFERENCE}
    unused = _unused(reference) if missing and actual.gguf is not None else set()
    not_in_mlx = _not_in_mlx(missing, reference, actual) if actual.is_mlx else set()

    def judged(entry: Row) -> Row:
        name, reason = entry["name"], entry["reason"]
        if reason == ONLY_ACTUAL and _changes_output(actual[name], reference, actual, shared):
            return entry | {"reason": ADDED}
        if reason not in (ONLY_REFERENCE, NOT_NUMBERS):
            return entry
        tensor = reference[name]
        if not is_weight(tensor):
            return entry | {"reason": f"{reason}, and {_NOT_A_WEIGHT}"}
        if reason == NOT_NUMBERS:
            return entry
        if actual.gguf is not None and reference.gguf is None and reference.architecture.role(name) is Role.VISION:
            return entry | {"reason": f"{reason}, and for llama.cpp in a file of its own"}
        if name in not_in_mlx:
            return entry | {"reason": f"{reason}, and of no use to mlx-lm"}
        if name in unused or _is_zero_bias(tensor):
            return entry | {"reason": f"{reason}, and without effect"}
        if _is_head_or_embedding(tensor, reference.architecture):
            # The values decide: transformers uses a stored head that differs, even if the config says that it is tied.
            for twin in ends:
                if twin.name not in missing and twin.shape == tensor.shape and have_equal_values(tensor, twin):
                    return entry | {"reason": TIED, "tied_to": twin.name}
        return entry

    return [judged(entry) for entry in skipped]


def unknown_methods(reference: Checkpoint, actual: Checkpoint, pairing: Pairing) -> list[Row]:
    """Such a runtime may do more to a weight than its tensors say."""
    methods = unknown_between(reference, actual)
    return [{"name": method, "reason": UNKNOWN_METHOD} for method in methods if method not in pairing.exclude]


def are_codes_and_values(first: Tensor, second: Tensor) -> bool:
    """Whether one side has a weight as floats and the other as bare integers, whose scale we do not know."""
    kinds = {"float" if "float" in tensor.dtype else "integer" for tensor in (first, second)}
    return len(kinds) == 2 and is_weight(first)


def _changes_output(tensor: Tensor, reference: Checkpoint, actual: Checkpoint, shared: Collection[str]) -> bool:
    """For a tensor that only the actual has. Loaders other than llama.cpp pass over a module that the model lacks."""
    if not is_weight(tensor) or tensor.name.endswith("_zero_point"):
        return False
    parts = tensor.name.split(".")
    is_in_shared_module = any(".".join([*parts[:depth], "weight"]) in shared for depth in range(1, len(parts)))
    is_always_loaded = actual.gguf is not None or actual.architecture.role(tensor.name) is Role.HEAD
    return (is_in_shared_module or (is_always_loaded and is_model(reference))) and not _is_zero_bias(tensor)


def _is_zero_bias(tensor: Tensor) -> bool:
    """GPTQ's packers give every layer a bias, of zeros if it had none."""
    return tensor.name.endswith(".bias") and holds_numbers(tensor) and not tensor.read().widened().any()


def _unused(model: Checkpoint) -> set[str]:
    """The tensors that an export to GGUF leaves out, since the model's config does not call for them."""
    from fewbits._checkpoints.files.gguf.hyperparameters import Hyperparameters
    from fewbits._checkpoints.files.gguf.placement import placements
    from fewbits._targets.gguf.unused_tensors import drop_unused

    architecture = model.architecture
    if architecture.gguf is None:
        return set()
    matrices = as_matrices(model, architecture)
    try:
        sizes = Hyperparameters(model.config, architecture.gguf)
        placed = placements(matrices, architecture, architecture.gguf, sizes.head)
        drop_unused(matrices, architecture, sizes, placed, sizes.shapes())
    except ValueError:  # The model may need them.
        return set()
    return {tensor.name for tensor in model.tensors if placed.keys().isdisjoint(matrices_of(tensor, architecture))}


def _not_in_mlx(names: Collection[str], reference: Checkpoint, actual: Checkpoint) -> set[str]:
    """Choose the tensors for which mlx-lm has no place. A folder that has a tower all the same must have all of it."""
    architecture = reference.architecture
    family = mlx_family(reference.config)
    if any(is_in_tower(name, architecture) for name in actual):
        names = [name for name in names if not is_in_tower(name, architecture)]
    return {name for name in names if why_left_out(name, architecture, family, reference.config)}


def _is_head_or_embedding(tensor: Tensor, architecture: Architecture) -> bool:
    is_floating = tensor.dtype.startswith(("float", "bfloat"))
    return is_floating and architecture.role(tensor.name) in (Role.HEAD, Role.EMBEDDING)

"""Telling the harmless gaps in a diff of checkpoints from those that must fail a gate."""

from fewbits._analysis.pairing import Pairing
from fewbits._architectures import Architecture, Role
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.non_weights import is_weight
from fewbits._ops import compare
from fewbits._report import Row
from fewbits._report.gaps import NOT_NUMBERS, ONLY_REFERENCE, UNKNOWN_METHOD

_TIED, _NOT_A_WEIGHT = "tied to a tensor that both have", "not a weight"


def with_harmless_gaps_named(
    skipped: list[Row], reference: Checkpoint, actual: Checkpoint, pairing: Pairing
) -> list[Row]:
    """Extend the reason of each entry that loses no weight, so that `uncompared_weights` passes over it."""
    shared = [tensor for name, tensor in reference.items() if pairing.partner_of(name) in actual]

    def explained(entry: Row) -> Row:
        if entry["reason"] in (ONLY_REFERENCE, NOT_NUMBERS):
            tensor = reference[entry["name"]]
            if not is_weight(tensor):
                return entry | {"reason": f"{entry['reason']}, and {_NOT_A_WEIGHT}"}
            if entry["reason"] == ONLY_REFERENCE and _is_tied(tensor, shared, reference.architecture):
                return entry | {"reason": f"{entry['reason']}, and {_TIED}"}
        return entry

    # Such a runtime may do more to a weight than its tensors say.
    unknown = [side.unknown_method for side in (reference, actual) if side.unknown_method]
    methods = [{"name": method, "reason": UNKNOWN_METHOD} for method in unknown if method not in pairing.exclude]
    return [*map(explained, skipped), *methods]


def are_codes_and_values(first: Tensor, second: Tensor) -> bool:
    """Whether one side has a weight as floats and the other as bare integers, whose scale we do not know."""
    kinds = {"float" if "float" in tensor.dtype else "integer" for tensor in (first, second)}
    return len(kinds) == 2 and is_weight(first)


def _is_tied(tensor: Tensor, others: list[Tensor], architecture: Architecture) -> bool:
    """The values decide: transformers uses a stored head that differs, even if the config says that it is tied."""
    if not _is_head_or_embedding(tensor, architecture):
        return False
    twins = (other for other in others if other.shape == tensor.shape and _is_head_or_embedding(other, architecture))
    return any(_are_equal(tensor, twin.held()) for twin in twins)


def _is_head_or_embedding(tensor: Tensor, architecture: Architecture) -> bool:
    return tensor.dtype.startswith(("float", "bfloat")) and architecture.role(tensor.name) in (
        Role.HEAD,
        Role.EMBEDDING,
    )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return all(first.slabs().each(lambda slab, start: compare(slab, second.rows_like(slab, start)).exact))

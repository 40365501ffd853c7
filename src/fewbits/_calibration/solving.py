"""From what a group of projections was seen to get, to their quantized weights."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from fewbits._arrays import as_array
from fewbits._calibration.gptq import GptqOptions, round_transposed, round_weight, rounding_block
from fewbits._calibration.hessian import HessianCholesky, HessianSum, damping
from fewbits._calibration.repair import Observation, Repair
from fewbits._calibration.row_feedback import RowFeedback
from fewbits._calibration.token_weights import capped
from fewbits._checkpoints.tensor import Encoding
from fewbits._engines.precision import float32
from fewbits._ops import Quantized
from fewbits._ops.slabs import quantize_slab


class Projection(NamedTuple):
    name: str
    #: The loaded weight, or a view of it, as [out, in].
    weight: torch.Tensor
    encoding: Encoding
    is_transposed: bool = False
    #: The second moments of the gradient at its output, in blocks.
    gradient_moments: list[torch.Tensor] | None = None


def solve(
    projections: Sequence[Projection], observations: Iterable[Observation], refinements: int
) -> list[tuple[Projection, Quantized]]:
    """The projections share their input."""
    weights = [projection.weight for projection in projections]
    width, device = weights[0].shape[1], weights[0].device
    moments, repair = HessianSum(width), Repair(weights)
    for seen in observations:
        seen = seen if seen.weights is None else seen._replace(weights=capped(seen.weights, seen.inputs))
        weighted = seen.inputs.float() if seen.weights is None else seen.inputs.float() * seen.weights
        repair.add(seen, weighted)
        # Products that are rounded to bfloat16 can leave a Hessian that is not positive definite.
        with float32(device):
            moments.add(weighted)

    results = []
    with float32(device):
        hessian, unit = moments.normalized()
        hessian.diagonal().add_(damping(width, moments.count))
        alike: dict[tuple[object, ...], list[Projection]] = {}
        for each in projections:
            scheme, tensor_scale, exponent, *_ = each.encoding
            is_apart = each.is_transposed or each.gradient_moments is None
            alike.setdefault((scheme, tensor_scale, exponent, each.name * is_apart), []).append(each)
        blocks = {
            key: 1 if same[0].is_transposed else rounding_block(same[0].encoding.scheme, width)
            for key, same in alike.items()
        }
        for number, block in enumerate(sizes := sorted(set(blocks.values())), 1):
            factored = HessianCholesky(hessian if number == len(sizes) else hessian.clone(), block)
            repaired = dict(
                zip((each.name for each in projections), repair.applied(weights, factored, unit), strict=True)
            )
            for same in (same for key, same in alike.items() if blocks[key] == block):
                results += _round_together(same, [repaired.pop(each.name) for each in same], factored, refinements)
    return results


def _round_together(
    projections: list[Projection], weights: list[torch.Tensor], hessian: HessianCholesky, refinements: int
) -> list[tuple[Projection, Quantized]]:
    """As one matrix, since feedback across rows leaves few rows to round at a time."""
    first, whole = projections[0], torch.cat(weights) if len(weights) > 1 else weights[0]
    how = GptqOptions(first.encoding.scheme._by_rows, first.encoding.tensor_scale, refinements)
    if how.scheme != first.encoding.scheme:
        how = how._replace(scales=torch.cat([*map(_shared_scales, weights, (each.encoding for each in projections))]))
    whole = whole * 2.0**-first.encoding.exponent if first.encoding.exponent else whole
    if first.is_transposed:
        return [(first, round_transposed(whole.T.contiguous(), hessian, how))]
    blocks = [block for each in projections for block in each.gradient_moments or ()]
    result = round_weight(whole, hessian, how, RowFeedback(blocks, whole.shape[1]) if blocks else None)
    bounds = pairwise(accumulate(map(len, weights), initial=0))
    return [(each, result._rows(*rows)) for each, rows in zip(projections, bounds, strict=True)]


def _shared_scales(weight: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The bits of the float32 scales that plain rounding gives."""
    plain = quantize_slab(as_array(weight.cpu(), "weight"), 0, encoding.scheme, None, 0, None, None, encoding.largest)
    return torch.tensor(plain.scales).view(torch.int32)

"""The solver: from what a group of projections was seen to get, to their quantized weights.

It knows nothing of what ran the model.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import torch

from fewbits._arrays import as_array
from fewbits._calibration.gptq import GptqOptions, blocking_for, round_transposed, round_weight
from fewbits._calibration.hessian import Blocking, HessianCholesky, HessianSum, damping
from fewbits._calibration.repair import Observation, Repair
from fewbits._calibration.row_feedback import RowFeedback
from fewbits._calibration.token_weights import capped
from fewbits._checkpoints.tensor import Encoding
from fewbits._engines.precision import float32
from fewbits._ops import Quantized
from fewbits._ops.backends import rounds_on
from fewbits._ops.products import product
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
    """Quantize projections that share their input."""
    weights = [projection.weight for projection in projections]
    width = weights[0].shape[1]
    device = weights[0].device

    repair = Repair(weights)
    hessian, mean_diagonal = _damped_hessian(observations, repair, width, device)

    names = [projection.name for projection in projections]
    stacks_by_block = _stacks_by_block(projections, width)
    results = []
    with float32(device):
        for blocking in sorted(stacks_by_block):
            # Factoring uses the matrix up, so all but the last blocking take a copy.
            is_last = blocking == max(stacks_by_block)
            cholesky = HessianCholesky(hessian if is_last else hessian.clone(), blocking)
            repaired = dict(zip(names, repair.applied(weights, cholesky, mean_diagonal), strict=True))
            for stack in stacks_by_block[blocking]:
                results += _round_stack(stack, [repaired.pop(each.name) for each in stack], cholesky, refinements)
    return results


def solve_in_parts(
    parts: Iterator[Projection], observations: Iterable[Observation], refinements: int
) -> Iterator[Quantized]:
    """Quantize a weight some rows at a time. A head as float32 can be larger than all else in memory."""
    first = next(parts)
    width = first.weight.shape[1]
    device = first.weight.device
    repair = Repair([first.weight], may_be_of_outputs=False)
    hessian, mean_diagonal = _damped_hessian(observations, repair, width, device)
    with float32(device):
        cholesky = HessianCholesky(hessian, blocking_for(first.encoding.scheme, width))
        step = repair.step(cholesky, mean_diagonal)
    for part in chain([first], parts):
        with float32(device):
            repaired = part.weight if step is None else product(part.weight, step).add_(part.weight)
            ((_, quantized),) = _round_stack([part], [repaired], cholesky, refinements)
        yield quantized


def _damped_hessian(
    observations: Iterable[Observation], repair: Repair, width: int, device: torch.device
) -> tuple[torch.Tensor, float]:
    """Return the Hessian, and the mean diagonal that it was divided by. `repair` gets the observations too."""
    hessian_sum = HessianSum(width)
    for seen in observations:
        weighted_inputs = seen.inputs.float()
        if seen.token_weights is not None:
            token_weights = capped(seen.token_weights, seen.inputs)
            seen = seen._replace(token_weights=token_weights)
            weighted_inputs = weighted_inputs * token_weights
        repair.add(seen, weighted_inputs)
        # Products that are rounded to bfloat16 can leave a Hessian that is not positive definite.
        with float32(device):
            hessian_sum.add(weighted_inputs)
    hessian, mean_diagonal = hessian_sum.normalized()
    hessian.diagonal().add_(damping(width, hessian_sum.tokens))
    return hessian, mean_diagonal


def _stacks_by_block(projections: Sequence[Projection], width: int) -> dict[Blocking, list[list[Projection]]]:
    """Sort the projections into stacks that are rounded as one matrix, by how many columns go together in them.

    Feedback across rows leaves few rows to round at a time, so projections that have it, and one encoding, are stacked.
    """
    stacks: dict[Hashable, list[Projection]] = {}
    for projection in projections:
        encoding = projection.encoding
        key: Hashable
        if projection.is_transposed or projection.gradient_moments is None:
            key = projection.name
        else:
            key = (encoding.scheme, encoding.tensor_scale, encoding.exponent)
        stacks.setdefault(key, []).append(projection)

    by_block: dict[Blocking, list[list[Projection]]] = {}
    for stack in stacks.values():
        blocking = Blocking(1) if stack[0].is_transposed else blocking_for(stack[0].encoding.scheme, width)
        by_block.setdefault(blocking, []).append(stack)
    return by_block


def _round_stack(
    projections: list[Projection], weights: list[torch.Tensor], hessian: HessianCholesky, refinements: int
) -> list[tuple[Projection, Quantized]]:
    first = projections[0]
    device = first.weight.device
    # A transposed weight is rounded a row at a time, which only the CPU does.
    if device.type != "cpu" and (first.is_transposed or not rounds_on(device, first.encoding.scheme)):
        # All of it moves at once. Otherwise every panel would go there and back, and the device would wait for each.
        hessian = hessian.on_cpu(refinements)
        weights = [weight.cpu() for weight in weights]
        with torch.device("cpu"):
            return _round_where_they_are(projections, weights, hessian, refinements)
    return _round_where_they_are(projections, weights, hessian, refinements)


def _round_where_they_are(
    projections: list[Projection], weights: list[torch.Tensor], hessian: HessianCholesky, refinements: int
) -> list[tuple[Projection, Quantized]]:
    first = projections[0]
    encoding = first.encoding
    stacked = torch.cat(weights) if len(weights) > 1 else weights[0]
    options = GptqOptions(encoding.scheme._by_rows, encoding.tensor_scale, refinements)
    if options.scheme != encoding.scheme:
        scales = [_shared_scales(weight, each.encoding) for weight, each in zip(weights, projections, strict=True)]
        options = options._replace(scales=torch.cat(scales))
    if encoding.exponent:
        stacked = stacked * 2.0**-encoding.exponent
    if first.is_transposed:
        return [(first, round_transposed(stacked.T.contiguous(), hessian, options))]

    moments = [block.to(stacked.device) for projection in projections for block in projection.gradient_moments or ()]
    row_feedback = RowFeedback(moments, stacked.shape[1]) if moments else None
    quantized = round_weight(stacked, hessian, options, row_feedback)
    bounds = pairwise(accumulate(map(len, weights), initial=0))
    return [(projection, quantized._rows(*rows)) for projection, rows in zip(projections, bounds, strict=True)]


def _shared_scales(weight: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """Return the bits of the float32 scales that plain rounding gives."""
    values = as_array(weight.cpu(), "weight")
    plain = quantize_slab(values, 0, encoding.scheme, None, 0, None, None, encoding.largest)
    return torch.tensor(plain.scales).view(torch.int32)

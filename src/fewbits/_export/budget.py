"""`fewbits quantize --bits`: analyze with the target's own schemes, and plan."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fewbits._analysis.axes import input_axes
from fewbits._analysis.planning import check_reachable, plan_for
from fewbits._analysis.selection import select
from fewbits._analysis.weights import Options, measure_weights
from fewbits._checkpoints import Checkpoint, contents
from fewbits._checkpoints.target import Target
from fewbits._export.assignment import candidates
from fewbits._export.reach import Reach
from fewbits._export.wanted import Budget
from fewbits._formats import Scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan
from fewbits._progress import Stage, begin
from fewbits._report import Report


def plan_within(
    budget: Budget,
    checkpoint: Checkpoint,
    target: Target,
    options: Options,
    with_kl: Callable[[Report], Report] | None = None,
) -> Plan:
    """An impossible budget is refused first, since with text the analysis is long."""
    sizes, count, refusal = [], 0, f"{checkpoint.label} has no linear layer's weight left to quantize"
    names = []
    for tensor in candidates(checkpoint, target, options.include, options.exclude):
        objections = {scheme: target.objection(tensor.name, tensor.shape, scheme) for scheme in options.schemes}
        axis = len(tensor.shape) - 1 - target.architecture.is_transposed(tensor.name)
        if suited := [stored_bytes(tensor.shape, axis, scheme) for scheme, found in objections.items() if not found]:
            names.append(tensor.name)
            sizes.append(suited)
            count += math.prod(tensor.shape)
        else:
            refusal = f"cannot quantize {tensor.name}: {objections[options.schemes[0]]}"
    if not sizes:
        raise ValueError(refusal)
    check_reachable(budget.bits, *(8 * sum(map(pick, sizes)) / count for pick in (min, max)))
    reach = Reach(checkpoint, target, names, partial(_largest_magnitudes, options))

    tensors, skipped = select(checkpoint, options.include, options.exclude, {})
    chosen = list(zip(tensors, input_axes(checkpoint, tensors, None), strict=True))
    report = measure_weights(checkpoint, chosen, skipped, options, {})
    report = report if with_kl is None else with_kl(report)
    report = replace(report, rows=[row for row in report.rows if reach.holds(row["name"], Scheme(row["scheme"]))])
    return plan_for(report, target.architecture, target, options.include, options.exclude, bits=budget.bits)


def _largest_magnitudes(options: Options, checkpoint: Checkpoint) -> dict[str, float]:
    begin(Stage.SCAN)
    found = options.workers.run(contents.largest_magnitude, [checkpoint], [((name,),) for name in checkpoint])
    return dict(zip(checkpoint, found, strict=True))

"""`fewbits quantize --bits`: analyze with the target's own schemes, and plan."""

import math
from collections.abc import Callable
from dataclasses import replace

from fewbits._analysis.planning import check_reachable, plan_for
from fewbits._analysis.weights import measure_weights
from fewbits._checkpoints.axes import input_axes
from fewbits._checkpoints.selection import select
from fewbits._export.assignment import bytes_in_scheme, candidates
from fewbits._export.drafts import Drafter
from fewbits._export.reach import Reach
from fewbits._export.wanted import Budget
from fewbits._formats import Scheme
from fewbits._planning import Plan
from fewbits._report import Report


def plan_within(budget: Budget, drafter: Drafter, with_kl: Callable[[Report], Report] | None = None) -> Plan:
    """An impossible budget is refused first, since with text the analysis is long."""
    checkpoint = drafter.source
    target = drafter.target
    options = drafter.options._replace(importance=drafter.importance)
    sizes, count, refusal = [], 0, f"{checkpoint.label} has no linear layer's weight left to quantize"
    names = []
    for tensor in candidates(checkpoint, target, options.include, options.exclude):
        objections = {scheme: target.why_unsupported(tensor.name, tensor.shape, scheme) for scheme in options.schemes}
        if suited := [bytes_in_scheme(scheme, tensor, target) for scheme, found in objections.items() if not found]:
            names.append(tensor.name)
            sizes.append(suited)
            count += math.prod(tensor.shape)
        else:
            refusal = f"cannot quantize {tensor.name}: {objections[options.schemes[0]]}"
    if not sizes:
        raise ValueError(refusal)
    check_reachable(budget.bits, *(8 * sum(map(pick, sizes)) / count for pick in (min, max)))
    reach = Reach(checkpoint, target, names, drafter.largest_magnitudes)

    tensors, skipped = select(checkpoint, options.include, options.exclude, {})
    chosen = list(zip(tensors, input_axes(checkpoint, tensors, None), strict=True))
    report = measure_weights(checkpoint, chosen, skipped, options, {})
    report = report if with_kl is None else with_kl(report)
    report = replace(report, rows=[row for row in report.rows if reach.holds(row["name"], Scheme(row["scheme"]))])
    return plan_for(report, target.architecture, target, options.include, options.exclude, bits=budget.bits)

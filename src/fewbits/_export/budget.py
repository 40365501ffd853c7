"""`fewbits quantize --bits`: analyze with the target's own schemes, and plan."""

import math
from typing import Any

from fewbits._analysis import analyze, plan
from fewbits._analysis.axes import input_axes
from fewbits._analysis.planning import check_budget, check_reachable
from fewbits._analysis.selection import Globs, as_globs
from fewbits._export import assignment, staging
from fewbits._export.pipeline import open_model, writer_for
from fewbits._formats import Scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan, target_named


def plan_for_budget(
    source: str, bits: float, path: str, *, target: str, include: Globs, exclude: Globs, **options: Any
) -> Plan:
    """What would stop the export is found first, since with text the analysis is long."""
    holder, menu = target_named(target), [Scheme(each) for each in target_named(target).menu]
    check_budget("bits", bits)
    staging.vacant(path, is_folder=holder.name != "gguf")
    checkpoint = open_model(source)
    writer_for(holder, checkpoint, {})
    tensors = assignment.projections(checkpoint, holder, as_globs(include, "include"), as_globs(exclude, "exclude"))
    if not tensors:
        raise ValueError(f"{checkpoint.label} has no linear layer's weight left to quantize")
    sizes = []
    for tensor, axis in zip(tensors, input_axes(checkpoint, tensors, None), strict=True):
        objections = {scheme: holder.objection(scheme, tensor.name, tensor.shape, axis) for scheme in menu}
        sizes.append([stored_bytes(tensor.shape, 1, scheme) for scheme in menu if not objections[scheme]])
        if not sizes[-1]:
            raise ValueError(objections[menu[0]])
    count = sum(math.prod(tensor.shape) for tensor in tensors)
    check_reachable(bits, *(8 * sum(map(pick, sizes)) / count for pick in (min, max)))
    report = analyze(source, menu, include=include, exclude=exclude, **options)
    return plan(report, bits=bits, target=target, include=include, exclude=exclude)

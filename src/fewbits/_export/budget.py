"""`fewbits quantize --bits`: analyze with the target's own schemes, and plan."""

import math
from typing import Any

from fewbits._analysis import analyze
from fewbits._analysis.planning import check_budget, check_reachable, plan_for
from fewbits._analysis.selection import Globs, as_globs
from fewbits._checkpoints.targets import target_named
from fewbits._export import staging
from fewbits._export.assignment import candidates
from fewbits._export.pipeline import open_model
from fewbits._formats import Scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan


def plan_for_budget(
    source: str, bits: float, path: str, *, target: str, include: Globs, exclude: Globs, **options: Any
) -> Plan:
    """What would stop the export is found first, since with text the analysis is long."""
    kind, globs = target_named(target), (as_globs(include, "include"), as_globs(exclude, "exclude"))
    check_budget("bits", bits)
    staging.vacant(path, is_folder=kind.is_folder)
    checkpoint, architecture = open_model(source)
    runtime, menu = kind(architecture), [Scheme(each) for each in kind.menu]
    runtime.writer(checkpoint, 1)
    sizes, count, refusal = [], 0, f"{checkpoint.label} has no linear layer's weight left to quantize"
    for tensor in candidates(checkpoint, runtime, *globs):
        objections = {scheme: runtime.objection(tensor.name, tensor.shape, scheme) for scheme in menu}
        axis = len(tensor.shape) - 1 - architecture.is_transposed(tensor.name)
        if suited := [stored_bytes(tensor.shape, axis, scheme) for scheme in menu if not objections[scheme]]:
            sizes.append(suited)
            count += math.prod(tensor.shape)
        else:
            refusal = f"cannot quantize {tensor.name}: {objections[menu[0]]}"
    if not sizes:
        raise ValueError(refusal)
    check_reachable(bits, *(8 * sum(map(pick, sizes)) / count for pick in (min, max)))
    report = analyze(source, menu, include=include, exclude=exclude, **options)
    return plan_for(report, architecture, runtime, *globs, bits=bits)

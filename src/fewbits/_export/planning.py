"""The public `plan`. It lies here since a plan for a size needs a draft of the export."""

from dataclasses import replace
from pathlib import Path

from fewbits._analysis.planning import check_budget, plan_for
from fewbits._analysis.weights import Options
from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._checkpoints.workers import Workers
from fewbits._export.drafts import Drafter
from fewbits._export.sizing import plan_for_size
from fewbits._export.wanted import Size
from fewbits._formats import Scheme, activations_named
from fewbits._planning import Plan
from fewbits._planning.activations import ActivationOptions
from fewbits._planning.choices import architecture_in, noise_of
from fewbits._planning.globs import resolved_globs
from fewbits._planning.inputs import planned_inputs
from fewbits._planning.priors import sensitivities
from fewbits._report import Report
from fewbits._targets.registry import TARGETS, target_named
from fewbits._targets.target import Output, Target, why_scheme_unsupported
from fewbits._words import bytes_in


def plan(
    report: Report,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    max_kl: float | None = None,
    target: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
) -> Plan:
    """Choose one of the report's schemes for each tensor, by predicted KL if it has that, else by SQNR.

    Routers are kept as they are. Unless the budget is a size, so are embeddings and the head, and fused projections
    get one scheme.

    Args:
        bits: the most bits a value, scales counted, as a mean over the tensors that are quantized.
        size: instead, the most bytes of the whole output, such as "4.5GB". The embedding and head take part. The model
            must still be where the report says, since its tokenizer counts too.
        max_kl: instead, the smallest plan whose predicted KL is at most this. The prediction is without calibration.
        target: "compressed-tensors" or "gguf", to choose only what that can hold.
        include, exclude: globs on the names of tensors or modules. Only what `include` matches is quantized. A glob
            that matches no projection takes weights that are usually kept: `["*", "lm_head"]` adds the head.
    """
    if not isinstance(report, Report):
        raise TypeError(f"plan takes a Report, from analyze or Report.load, not {type(report).__name__}")
    if sum(budget is not None for budget in (bits, size, max_kl)) != 1:
        raise ValueError("give either bits or max_kl, or else size")
    kind, globs = (
        None if target is None else target_named(target),
        (as_globs(include, "include"), as_globs(exclude, "exclude")),
    )
    if size is not None:
        return _plan_for_size(report, bytes_in(size, "size"), kind, *globs)
    check_budget(*(("bits", bits) if max_kl is None else ("max_kl", max_kl)))
    architecture = architecture_in(report.rows, report.model_type)
    shapes = {entry["name"]: entry.get("shape", ()) for entry in (*report.skipped, *report.rows)}
    globs = resolved_globs(shapes, architecture, *globs)
    return plan_for(report, architecture, kind(architecture) if kind else None, *globs, bits=bits, max_kl=max_kl)


def _plan_for_size(
    report: Report, size: int, kind: type[Target] | None, include: list[str], exclude: list[str]
) -> Plan:
    if report.actual is not None:
        raise ValueError("this report is a diff; a plan needs one from analyze")
    rows = [row for row in report.rows if row["kind"] == "tensor" and row.get("scheme") and not row["nonfinite"]]
    schemes = {Scheme(row["scheme"]) for row in rows}
    kind = kind or max(TARGETS.values(), key=lambda each: sum(not why_scheme_unsupported(each, s) for s in schemes))
    options = Options([], include, exclude, 0, None, Workers(None, lambda done, total: None), None)
    try:
        drafter = Drafter(
            report.source, kind, Output(Path(report.source).name), options, ActivationOptions(), calibrates=False
        )
    except OSError as error:
        raise ValueError(
            f"a size counts the tokenizer and the headers too, so the plan needs the model: {error}"
        ) from None

    source = drafter.source
    rows = [row for row in rows if row["name"] in source and drafter.writer.writes(row["name"])]
    rows, activations, of_inputs = planned_inputs(rows, report.activations, drafter.target.architecture, drafter.target)
    planned = {name: activations_named(scheme) if scheme else None for name, scheme in activations.items()}
    drafter.asked = ActivationOptions(planned=planned)
    weights = sensitivities({row["name"]: row["shape"] for row in rows}, drafter.target.architecture)
    # A tensor without a predicted KL, as the embedding may be, gets its usual share beside the others.
    predicted = [row for row in rows if row.get("kl") is not None]
    usual = sum(weights[row["name"]] * noise_of(row) for row in predicted)
    unit = sum(row["kl"] for row in predicted) / usual if usual else 1.0
    losses: dict[str, dict[Scheme, float]] = {}
    for row in rows:
        loss = unit * weights[row["name"]] * noise_of(row) if row.get("kl") is None else row["kl"]
        losses.setdefault(row["name"], {})[Scheme(row["scheme"])] = loss
    found = plan_for_size(
        Size(size), drafter, lambda _: losses, is_kl=bool(predicted), menu=lambda t: map(str, losses.get(t.name, ()))
    )
    activations = {name: scheme for name, scheme in activations.items() if found.schemes[name]}
    return replace(found, activations=activations, kl=None if found.kl is None else found.kl + of_inputs)

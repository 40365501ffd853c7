"""Adding KL to a report: predicted for each tensor of an analysis, or measured for a diff."""

from collections.abc import Callable
from dataclasses import replace

from fewbits._analysis.selection import EXCLUDED, NOT_INCLUDED
from fewbits._analysis.weights import Options, seed_for
from fewbits._checkpoints import Checkpoint
from fewbits._llm.opening import ModelOnText
from fewbits._report import Report, finite_or_none
from fewbits._words import first_few


def with_predicted_kl(
    report: Report, model: ModelOnText, options: Options, most: int | None = None, *, will_calibrate: bool = False
) -> Report:
    """From the first `most` samples."""
    from fewbits._llm.sensitivity import AsAnalyzed, predicted_kl

    spoiled = {row["name"] for row in report.rows if row["nonfinite"]}
    if spoiled:
        raise ValueError(f"{first_few(sorted(spoiled), 1)} holds NaN or infinity, so no KL can be predicted")
    matrices = (row for row in report.rows if len(row["shape"]) > 1 and row["axis"] is not None)
    weights = {
        row["name"]: AsAnalyzed(row["axis"], seed_for(row["name"], options.seed), options.schemes) for row in matrices
    }
    stream, samples, scratch, _ = model
    progress = options.workers.progress
    # An export in one of ggml's types quantizes the embedding and the head too.
    with_ends = any(scheme.format._is_ggml for scheme in options.schemes)
    predicted = predicted_kl(
        stream,
        samples.tokens[:most],
        weights,
        options.seed,
        scratch,
        progress,
        with_ends=with_ends,
        will_calibrate=will_calibrate,
    )
    if not predicted:
        raise ValueError("none of the chosen tensors is a projection, so no KL can be predicted; go without --text")
    columns = {str(scheme): index for index, scheme in enumerate(options.schemes)}
    rows = [
        row | {"kl": predicted[row["name"]][columns[row["scheme"]]]} if row["name"] in predicted else row
        for row in report.rows
    ]
    totals = [
        total | {"kl": sum(kls[columns[total["scheme"]]] for kls in predicted.values())} for total in report.totals
    ]
    notes = report.notes + model.notes
    if others := [name for name in weights if name not in predicted and stream.architecture.role(name).is_projection]:
        notes.append(f"No KL is predicted for {first_few(others, 1)}: no decoder layer used that on the text.")
    return replace(report, rows=rows, totals=totals, notes=notes)


def with_measured_kl(
    report: Report, model: ModelOnText, actual: Checkpoint, label: str, progress: Callable[[int, int], object]
) -> Report:
    """From the reference model, to that model with the tensors of a diff's other side."""
    from fewbits._llm.divergence import score

    changed = {row["name"]: actual[row.get("actual_name") or row["name"]] for row in report.rows if not row["exact"]}
    weights = model.stream.checkpoint.with_tensors(changed)
    found = score(model.stream, weights, model.samples.tokens, model.scratch, progress, {}) if changed else None
    kl, notes = finite_or_none(found.kl) if found else 0.0, report.notes + model.notes
    if found:
        notes.append("The KL is not finite." if kl is None else f"On {found.tokens:,} tokens of {label}: {found}.")
    if any(entry["reason"] not in (NOT_INCLUDED, EXCLUDED) for entry in report.skipped):
        notes.append("The KL counts only the tensors that were compared, and no quantized activations.")
    return replace(report, kl=kl, totals=[report.totals[0] | {"kl": kl}], notes=notes)

"""Adding KL to a report: predicted for each tensor of an analysis, or measured for a diff."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fewbits._analysis.weights import Options, seed_for
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.runtime_rounding import Rounded
from fewbits._formats import ActivationScheme
from fewbits._llm.opening import ModelOnText
from fewbits._report import Report, Row, finite_or_none
from fewbits._report.gaps import is_partial, uncompared_weights
from fewbits._words import first_few

#: Ranking the layers of a diff takes a backward pass, and needs fewer tokens than its KL does.
SAMPLES_FOR_BLAME = 4


class Actual(NamedTuple):
    """A diff's actual, under the reference's names."""

    #: With channel scales undone, and without.
    comparable: Checkpoint
    as_run: Checkpoint
    #: What its runtime rounds, or None if fewbits cannot imitate that.
    rounding: Mapping[str, Rounded] | None


def with_predicted_kl(
    report: Report,
    model: ModelOnText,
    options: Options,
    most: int | None = None,
    *,
    will_calibrate: bool = False,
    activations: ActivationScheme | None = None,
) -> Report:
    """From the first `most` samples."""
    from fewbits._llm.input_errors import InputErrors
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
    projections = [name for name in weights if stream.architecture.role(name).is_projection]
    inputs = InputErrors(stream, projections, activations, samples.tokens[:most], scratch) if activations else None
    predicted = predicted_kl(
        stream,
        samples.tokens[:most],
        weights,
        options.seed,
        scratch,
        progress,
        with_ends=with_ends,
        will_calibrate=will_calibrate,
        inputs=inputs,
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
    notes, figures = report.notes + model.notes, dict[str, Row]()
    if others := [name for name in projections if name not in predicted]:
        notes.append(f"No KL is predicted for {first_few(others, 1)}: no decoder layer used that on the text.")
    for name, (kl, noise) in inputs.by_name().items() if inputs else ():
        figures[name] = {"activation_kl": kl, "activation_sqnr": -10 * math.log10(noise) if noise else None}
    rows = [row | figures.get(str(row["name"]), {}) for row in rows]
    return replace(report, rows=rows, totals=totals, notes=notes, activations=activations.name if activations else None)


def with_measured_kl(
    report: Report, model: ModelOnText, actual: Actual, label: str, progress: Callable[[int, int], object]
) -> Report:
    """From the reference model, to that model with the tensors of a diff's other side, run as its config says."""
    from fewbits._llm.divergence import score

    notes, rounding, source = report.notes + model.notes, actual.rounding, actual.comparable
    is_whole = not uncompared_weights(report) and not is_partial(report)
    rows = [row for row in report.rows if not row["exact"]]
    if rounding and is_whole and not any("actual_name" in row for row in report.rows):
        # Activations are rounded as they are with its channel scales.
        rows, source = report.rows, actual.as_run
    elif rounding != {}:
        rounding = {}
        notes.append("The KL leaves out that the actual's runtime rounds activations or the cache.")
    if uncompared_weights(report):
        notes.append("The KL counts only the tensors that were compared.")
    if not rows:
        return replace(report, kl=0.0, totals=[report.totals[0] | {"kl": 0.0}], notes=notes)

    weights = model.stream.checkpoint.with_tensors({row["name"]: _partner(row, source) for row in rows})
    found = score(model.stream, weights, model.samples.tokens, model.scratch, progress, rounding or {})
    if (kl := finite_or_none(found.kl)) is None:
        notes.append("The KL is not finite.")
    else:
        counting = ", with activations and cache rounded as its config says" * bool(rounding)
        notes.append(f"On {found.tokens:,} tokens of {label}{counting}: {found}.")
        report = _with_blame(report, model, actual.comparable, progress)
    return replace(report, kl=kl, totals=[report.totals[0] | {"kl": kl}], notes=notes)


def _with_blame(
    report: Report, model: ModelOnText, actual: Checkpoint, progress: Callable[[int, int], object]
) -> Report:
    """Each projection that differs gets the KL that its own error is predicted to cause."""
    from fewbits._llm.sensitivity import AsStored, predicted_kl

    stream, tokens = model.stream, model.samples.tokens[:SAMPLES_FOR_BLAME]
    rows = (row for row in report.rows if not row["exact"] and not row["nonfinite"] and len(row["shape"]) > 1)
    weights = {row["name"]: AsStored(_partner(row, actual)) for row in rows}
    if not any(stream.architecture.role(name).is_projection for name in weights):
        return report
    found = predicted_kl(stream, tokens, weights, 0, model.scratch, progress, with_ends=False, will_calibrate=False)
    blame = {name: {"kl": finite_or_none(kl)} for name, (kl,) in found.items()}
    return replace(report, rows=[row | blame.get(row["name"], {}) for row in report.rows])


def _partner(row: Row, actual: Checkpoint) -> Tensor:
    return actual[row.get("actual_name") or row["name"]]

"""Adding the predicted KL of each tensor to an analysis."""

import math
from collections import Counter
from dataclasses import replace

from fewbits._analysis.weights import Options
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.llama_cpp.sensitivity import Sensitivity, measured_sensitivities
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._formats import ActivationScheme
from fewbits._report import Report, Row
from fewbits._report.rows import COSINE_LOSS, quality
from fewbits._targets.encodings import seed_for
from fewbits._words import first_few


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
    from fewbits._engines.transformers.input_errors import InputErrors
    from fewbits._engines.transformers.sensitivity import AsAnalyzed, predicted_kl

    _check_finite(report)
    matrices = (row for row in report.rows if len(row["shape"]) > 1 and row["axis"] is not None)
    weights = {
        row["name"]: AsAnalyzed(row["axis"], seed_for(row["name"], options.seed), options.schemes) for row in matrices
    }
    stream, samples, scratch, _ = model
    progress = options.workers.progress
    # An export in one of ggml's or MLX's types quantizes the embedding and the head too.
    with_embedding_and_head = any(scheme.format._has_records for scheme in options.schemes)
    projections = [name for name in weights if stream.architecture.role(name).is_projection]
    inputs = InputErrors(stream, projections, activations, samples.tokens[:most], scratch) if activations else None
    predicted = predicted_kl(
        stream,
        samples.tokens[:most],
        weights,
        options.seed,
        scratch,
        progress,
        with_embedding_and_head=with_embedding_and_head,
        will_calibrate=will_calibrate,
        watch=inputs.watching if inputs else None,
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


def with_perturbed_kl(report: Report, model: GgufOnText, options: Options) -> tuple[Report, dict[str, Sensitivity]]:
    """Do the same for a GGUF. Also return each weight's sensitivity."""
    _check_finite(report)
    names = {row["name"] for row in report.rows if len(row["shape"]) > 1 and row["axis"] is not None}
    measured = measured_sensitivities(
        model,
        names,
        samples=len(model.samples.tokens),
        seed=options.seed,
        will_calibrate=False,
        progress=options.workers.progress,
    )
    if not measured:
        raise ValueError("no token reaches any of the chosen tensors, so no KL can be predicted; go without --text")
    key = COSINE_LOSS if model.file.embeds else "kl"
    rows = []
    sums = Counter[str]()
    for row in report.rows:
        if row["name"] in measured:
            row = row | {key: measured[row["name"]].factor * 10 ** (-quality(row) / 10)}
            sums[row["scheme"]] += row[key]
        rows.append(row)
    totals = [total | {key: sums[total["scheme"]]} for total in report.totals]
    notes = report.notes + model.notes
    role = model.checkpoint.architecture.role
    if others := sorted(name for name in names - measured.keys() if role(name).is_projection):
        notes.append(f"No KL is predicted for {first_few(others, 1)}: no token reaches that.")
    return replace(report, rows=rows, totals=totals, notes=notes), measured


def _check_finite(report: Report) -> None:
    spoiled = {row["name"] for row in report.rows if row["nonfinite"]}
    if spoiled:
        raise ValueError(f"{first_few(sorted(spoiled), 1)} holds NaN or infinity, so no KL can be predicted")

"""From a checkpoint and a text to a model that runs. Torch is imported only then."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from fewbits._analysis.selection import EXCLUDED, NOT_INCLUDED
from fewbits._analysis.weights import Options, seed_for
from fewbits._arrays import FLOATS
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.model_folder import check_whole_model
from fewbits._llm.memory import bytes_needed, check_memory
from fewbits._llm.text import Text
from fewbits._planning import reason_to_keep
from fewbits._report import Report, finite_or_none
from fewbits._words import first_few

if TYPE_CHECKING:
    from fewbits._llm.language import LanguageModel


def language_model(checkpoint: Checkpoint, text: Text, *, calibrating: bool = False) -> LanguageModel:
    check_whole_model(checkpoint)
    if checkpoint.folder is None or not checkpoint.config:
        raise ValueError(
            f"to run {checkpoint.label} on text, give the folder or hub id that has its config.json and tokenizer"
        )
    if checkpoint.is_quantized:
        raise ValueError(f"{checkpoint.label} is already quantized; to run on text, give the original model")
    shapes = {tensor.name: tensor.shape for tensor in checkpoint.tensors}
    check_memory(bytes_needed(shapes, checkpoint.nbytes, text.seq_len, text.samples * calibrating))
    dtypes: Counter[str] = Counter()
    for tensor in checkpoint.tensors:
        dtypes[tensor.dtype] += math.prod(tensor.shape) * (tensor.dtype in FLOATS)

    from fewbits._llm.language import LanguageModel

    return LanguageModel(checkpoint.folder, dtypes.most_common(1)[0][0], text)


def with_predicted_kl(report: Report, model: LanguageModel, options: Options) -> Report:
    from fewbits._llm.sensitivity import predicted_kl

    spoiled = {row["name"] for row in report.rows if row["nonfinite"]}
    if spoiled:
        raise ValueError(f"{first_few(sorted(spoiled), 1)} holds NaN or infinity, so no KL can be predicted")
    matrices = (row for row in report.rows if len(row["shape"]) == 2)
    settings = {row["name"]: {"axis": row["axis"], "seed": seed_for(row["name"], options.seed)} for row in matrices}
    predicted = predicted_kl(model, settings, options.schemes, options.seed, options.workers.progress)
    if not predicted:
        raise ValueError("none of the chosen tensors is a projection, so no KL can be predicted; go without --text")
    places = {str(scheme): index for index, scheme in enumerate(options.schemes)}
    rows = [
        row | {"kl": predicted[row["name"]][places[row["scheme"]]]} if row["name"] in predicted else row
        for row in report.rows
    ]
    totals = [
        total | {"kl": sum(kls[places[total["scheme"]]] for kls in predicted.values())} for total in report.totals
    ]
    notes = report.notes + model.notes
    if others := [name for name in settings if name not in predicted and not reason_to_keep(name)]:
        notes.append(f"No KL is predicted for {first_few(others, 1)}: no linear layer ran that on the text.")
    return replace(report, rows=rows, totals=totals, notes=notes)


def with_measured_kl(
    report: Report, model: LanguageModel, actual: Mapping[str, Tensor], progress: Callable[[int, int], object]
) -> Report:
    """From the reference model, to that model with the tensors of a diff's other side."""
    changed = {
        row["name"]: actual[row.get("actual_name") or row["name"]].read for row in report.rows if not row["exact"]
    }
    if unknown := [name for name in changed if model.parameter(name) is None]:
        raise ValueError(
            f"the KL cannot be measured: transformers renames or merges {first_few(unknown, 1)}. "
            "Use --exclude, or go without --text."
        )
    kl = finite_or_none(model.divergence(model.samples, changed, progress)) if changed else 0.0
    notes = report.notes + model.notes + ["The KL is not finite."] * (kl is None)
    if any(entry["reason"] not in (NOT_INCLUDED, EXCLUDED) for entry in report.skipped):
        notes.append("The KL counts only the tensors that were compared, and no quantized activations.")
    return replace(report, kl=kl, totals=[report.totals[0] | {"kl": kl}], notes=notes)

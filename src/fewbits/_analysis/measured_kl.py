"""A diff's KL on text, and each projection's share of the blame."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.runtime_rounding import Rounded
from fewbits._llm.opening import ModelOnText
from fewbits._report import Report, Row, finite_or_none
from fewbits._report.gaps import is_partial, uncompared_weights

#: Ranking the layers of a diff takes a backward pass, and needs fewer tokens than its KL does.
SAMPLES_FOR_BLAME = 4


class Actual(NamedTuple):
    """A diff's actual, under the reference's names."""

    #: With channel scales undone, and without.
    comparable: Checkpoint
    as_run: Checkpoint
    #: What its runtime rounds, or None if fewbits cannot imitate that.
    rounding: Mapping[str, Rounded] | None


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

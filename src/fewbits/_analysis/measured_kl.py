"""A diff's KL on text, and each projection's share of the blame."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fewbits._analysis.differences.activations import ACTIVATIONS
from fewbits._analysis.gaps import TIED
from fewbits._analysis.padding import padded_like
from fewbits._analysis.unfolding import with_channel_scales
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.decoders.quantized_weights import without_options
from fewbits._checkpoints.runtime_rounding import ActivationQuantizer, is_cache
from fewbits._engines.score import EmbeddingScore, Score
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._report import Report, Row, finite_or_none, gaps
from fewbits._words import counted, first_few

#: Ranking the layers of a diff takes a backward pass, and needs fewer tokens than its KL does.
SAMPLES_FOR_BLAME = 4

Progress = Callable[[int, int], object]


class Actual(NamedTuple):
    """The quantized model of a diff, under the reference's names."""

    #: With channel scales undone, and without.
    comparable: Checkpoint
    as_run: Checkpoint
    #: What its runtime rounds, or None if fewbits cannot imitate that.
    rounding: Mapping[str, ActivationQuantizer] | None
    #: The names of the differences that lie in its config.json.
    changed_settings: frozenset[str]


def with_measured_kl(
    report: Report,
    model: ModelOnText,
    reference_rounding: Mapping[str, ActivationQuantizer] | None,
    actual: Actual,
    label: str,
    progress: Progress,
) -> Report:
    """Add the KL from the reference model to that model with the other side's tensors. Each runs as its config says."""
    from fewbits._engines.transformers.divergence import score

    rounding = actual.rounding or {}
    if ACTIVATIONS in report.exclude or actual.rounding is None:
        rounding = reference_rounding = {}
    elif rounding and (cause := _why_not_rounded(report, model, actual)):
        report = _with_activations(
            report, gaps.NOT_COMPARED, f"its runtime rounds {_sites_in_words(rounding)}, {cause}"
        )
        rounding = reference_rounding = {}
    elif rounding:
        detail = f"its runtime rounds {_sites_in_words(rounding)}, which only the KL shows"
        report = _with_activations(report, gaps.IN_THE_KL, detail)
    # Activations are rounded as they are with the quantized model's channel scales.
    weights = _weights(report, model, actual.as_run if rounding else actual.comparable, actual.comparable)
    config = _own_config(report, model, weights, actual)
    notes = report.notes + model.notes
    if left_out := _left_out(report, actual.changed_settings if config else frozenset()):
        notes.append(f"The KL leaves out {first_few(left_out, 6)}.")
    if reference_rounding:
        notes.append(f"The reference is run with {_sites_in_words(reference_rounding)} rounded as its config says.")
    elif reference_rounding is None:
        notes.append("The reference is run unrounded: fewbits cannot imitate how its runtime rounds.")
    has_same_weights = all(row["exact"] for row in report.rows)
    if has_same_weights and not rounding and not reference_rounding and config is None:
        return _with_figures(replace(report, notes=notes), {"kl": 0.0, "kl_p99": 0.0, "kl_max": 0.0, "same_top": 1.0})

    found = score(
        model.stream, weights, model.samples.tokens, model.scratch, progress, rounding, config, reference_rounding
    )
    counting = f", with {_sites_in_words(rounding)} rounded as its config says" if rounding else ""
    notes.append(f"Scored on {found.tokens:,} tokens of {label}{counting}.")
    return with_score(replace(report, notes=notes), found)


def with_score(report: Report, found: Score | EmbeddingScore) -> Report:
    figures = found._asdict()
    figures |= {name: finite_or_none(value) for name, value in figures.items() if isinstance(value, float)}
    return _with_figures(report, figures)


def _with_figures(report: Report, score: Row) -> Report:
    if "kl" not in score:
        return replace(report, score=score)
    return replace(report, score=score, kl=score["kl"], totals=[report.totals[0] | {"kl": score["kl"]}])


def _why_not_rounded(report: Report, model: ModelOnText, actual: Actual) -> str | None:
    if any("actual_name" in row for row in report.rows):
        return "which the KL cannot follow under other names"
    # A tensor that is taken from the reference does not fit beside others that have channel scales folded in.
    reference = model.stream.checkpoint
    borrowed = reference.keys() - {row["name"] for row in report.rows}
    if scaled := sorted(borrowed & with_channel_scales(actual.as_run, actual.comparable, reference)):
        return f"which the KL cannot do without the channel scales of what was left out ({first_few(scaled, 1)})"
    return None


def _with_activations(report: Report, status: str, detail: str) -> Report:
    judged = {"status": status, "detail": detail}
    differences = [entry | judged if entry["name"] == ACTIVATIONS else entry for entry in report.differences]
    return replace(report, differences=differences)


def _sites_in_words(rounding: Mapping[str, ActivationQuantizer]) -> str:
    return " and ".join(sorted({"the cache" if is_cache(site) else "activations" for site in rounding}))


def _weights(report: Report, model: ModelOnText, actual: Checkpoint, compared: Checkpoint) -> Checkpoint:
    """Return the reference, with the other side's tensors in place of all that were compared, and any that it adds."""
    reference = model.stream.checkpoint
    partners = {row["name"]: padded_like(_partner(row, actual), reference) for row in report.rows}
    # A row may be exact only because its channel scales were undone.
    changed = [row for row in report.rows if not row["exact"] or _partner(row, actual) is not _partner(row, compared)]
    tensors = {row["name"]: partners[row["name"]] for row in changed}
    for entry in report.skipped:
        if entry["reason"] == TIED and entry["tied_to"] in partners:
            tensors[entry["name"]] = partners[entry["tied_to"]]
        elif entry["reason"] == gaps.ADDED:
            tensors[entry["name"]] = actual[entry["name"]]
    tensors = dict(reference) | {name: tensor._replace(name=name) for name, tensor in tensors.items()}
    return replace(reference, tensors=[*tensors.values()], reopen=None)


def _own_config(report: Report, model: ModelOnText, weights: Checkpoint, actual: Actual) -> Any:
    """Return the quantized model's config if it differs, none of that is excluded, and it fits the tensors."""
    from fewbits._engines.transformers.divergence import config_that_fits

    statuses = {entry["status"] for entry in report.differences if entry["name"] in actual.changed_settings}
    if gaps.DIFFERS not in statuses or gaps.EXCLUDED in statuses:
        return None
    return config_that_fits(model.stream, weights, without_options(actual.as_run.config))


def _left_out(report: Report, counted_settings: frozenset[str]) -> list[str]:
    entries = gaps.differences_with(report, gaps.DIFFERS, gaps.NOT_COMPARED, gaps.EXCLUDED)
    names = [entry["name"] for entry in entries if entry["name"] not in counted_settings]
    if count := sum(map(len, gaps.uncompared_weights(report).values())):
        names.append(f"the {counted(count, 'tensor')} that could not be compared")
    return list(dict.fromkeys(names))


def with_blame(report: Report, model: ModelOnText, actual: Checkpoint, progress: Progress) -> Report:
    """Give each projection that differs the KL that its own error is predicted to cause."""
    from fewbits._engines.transformers.sensitivity import AsStored, predicted_kl

    stream = model.stream
    tokens = model.samples.tokens[:SAMPLES_FOR_BLAME]
    weights = {}
    for row in report.rows:
        if row["exact"] or row["nonfinite"] or len(row["shape"]) < 2:
            continue
        if stream.architecture.role(row["name"]).is_projection:
            weights[row["name"]] = AsStored(_partner(row, actual))
    if not weights:
        return report
    found = predicted_kl(
        stream, tokens, weights, 0, model.scratch, progress, with_embedding_and_head=False, will_calibrate=False
    )
    blame = {name: {"kl": finite_or_none(kl)} for name, (kl,) in found.items()}
    return replace(report, rows=[row | blame.get(row["name"], {}) for row in report.rows])


def _partner(row: Row, actual: Checkpoint) -> Tensor:
    return actual[row.get("actual_name") or row["name"]]

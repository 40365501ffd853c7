"""The sentences that summarize a report, shared by its renderers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from fewbits._architectures import position_of
from fewbits._report import advice, culprits
from fewbits._report.exportable import exportable, fallbacks, fallbacks_in_words
from fewbits._report.gaps import DIFFERS, EXCLUDED, IN_THE_KL, NOT_COMPARED, NOT_INCLUDED, differences_with, skipped_for
from fewbits._report.headline import described, harmless, headline
from fewbits._report.rows import (
    COSINE_LOSS,
    DECIBELS_PER_BIT,
    Row,
    blame,
    decibels,
    effect_in_words,
    full_label,
    label,
    nats,
    needs_its_layer,
    operator_and_layer,
    quality,
    rank,
    worst_first,
)
from fewbits._words import count_in_words, counted, first_few, printable, size_in_words

if TYPE_CHECKING:
    from fewbits._report.report import Report

#: An input this much better than the model's worst output is as good as exact.
_CLEAN_MARGIN = 30
_SCORE_DETAILS = ("standard_error", "kl_p99", "kl_max", "same_top", "perplexity", "original_perplexity")


def title(report: Report) -> str:
    return printable(report.source if report.actual is None else f"{report.actual} against {report.source}")


def size_summary(report: Report) -> str:
    kind = report.rows[0]["kind"]
    rows = {(row["name"], row.get("call"), row.get("output")): row for row in rows_of(report, kind)}.values()
    values = count_in_words(sum(row["count"] for row in rows))
    return f"{counted(len(rows), 'tensor' if kind == 'tensor' else 'output')}, {values} values"


def rows_of(report: Report, kind: str) -> list[Row]:
    return [row for row in report.rows if row["kind"] == kind]


def primary_kind(report: Report) -> str:
    """Return the kind of row to rank by: each layer quantized alone if the report has that, else its first kind."""
    return "alone" if any(row["kind"] == "alone" for row in report.rows) else str(report.rows[0]["kind"])


def predicted_loss(report: Report) -> str | None:
    """Return the key of the loss that text has predicted for the rows, if any."""
    return next((key for key in ("kl", COSINE_LOSS) if any(row.get(key) is not None for row in report.rows)), None)


def scheme_totals(report: Report) -> list[Row]:
    return [total for total in report.totals if total["scheme"] is not None and total.get("bits") is not None]


def model_output(report: Report, scheme: str, kind: str) -> Row | None:
    rows = (row for row in rows_of(report, kind) if row["scheme"] == scheme and not row["name"])
    return min(rows, key=quality, default=None)


def findings(report: Report) -> list[str]:
    sentences = [
        *headline(report),
        *differences(report),
        " ".join(measured_score(report)),
        stored_as(report),
        culprits.output_error(report),
        layers_to_blame(report),
        _best_scheme(report) if report.advice is None else None,
        fallbacks_in_words(report),
        all_exact(report),
        error_growth(report),
        _worst(report),
        _inputs(report),
        nonfinite(report),
        harmless(report),
    ]
    return [sentence for sentence in sentences if sentence]


def measured_score(report: Report) -> list[str]:
    """The first sentence has the figure that a gate judges."""
    score = report.score or {}
    if "cosine" in score:
        if None in (score["cosine"], score["worst_cosine"]):
            return ["The cosine is not finite: the embeddings hold NaN or inf."]
        return [f"Cosine with the reference's embeddings: {score['cosine']:.6f}, at worst {score['worst_cosine']:.6f}."]
    if report.kl is None:
        return ["The KL is not finite: the logits hold NaN or inf."] if score else []
    sentences = [f"KL from the reference on the text: {report.kl:.4g} nats per token."]
    if not report.kl or not all(score.get(key) is not None for key in _SCORE_DETAILS):
        return sentences
    return [
        *sentences,
        "Standard error {standard_error:.2g}, 99th percentile {kl_p99:.3g}, largest {kl_max:.3g}.".format_map(score),
        f"The same top token {score['same_top']:.1%} of the time; "
        f"perplexity {score['perplexity']:.2f} against {score['original_perplexity']:.2f}.",
    ]


def types_in_words(report: Report) -> str:
    """List a GGUF's types, the commonest first, with each one's share of the values."""
    if skipped_for(report, EXCLUDED, NOT_INCLUDED):
        return ""  # The shares of some tensors would pass for the file's.
    counts: Counter[str] = Counter()
    for row in report.rows:
        if row.get("type"):
            counts[row["type"]] += row["count"]
    shares = {name: count / (counts.total() or 1) for name, count in counts.items()}
    return advice.types_in_words({"types": shares})


def stored_as(report: Report) -> str | None:
    types = types_in_words(report)
    if not types or report.actual_bytes is None or report.actual_bits is None:
        return None
    return f"{size_in_words(report.actual_bytes)}, {report.actual_bits:.2f} bits a value: {types}."


def layers_to_blame(report: Report) -> str | None:
    """Add up a diff's predicted losses by layer. A tensor that lies in none stands for itself."""
    if culprits.has_effects(report):
        return culprits.most_to_blame(report)
    losses: dict[str, float] = defaultdict(float)
    for row in report.rows:
        if report.actual is not None and (loss := blame(row)) is not None and loss > 0:
            position = position_of(row["name"])
            losses[row["name"].removesuffix(".weight") if position is None else f"layer {position.layer}"] += loss
    total = sum(losses.values())
    worst = sorted(losses.items(), key=lambda item: -item[1])[:3]
    shares = ", ".join(f"{name} ({loss / total:.0%})" for name, loss in worst)
    return printable(f"Most to blame: {shares}.") if shares else None


def all_exact(report: Report) -> str | None:
    if not all(row["exact"] for row in report.rows):
        return None
    is_all = not headline(report) and not differences_with(report, IN_THE_KL)
    return "No error: everything compared is exact." if is_all else "The values that were compared are exact."


def differences(report: Report) -> list[str]:
    """A sentence for each that changes the output, or might."""
    return [described(entry) for entry in differences_with(report, DIFFERS, NOT_COMPARED)]


def error_growth(report: Report) -> str | None:
    """Error accumulates, so a live diff's worst output is often the last. Name the steepest drop in SQNR instead."""
    rows = [row for row in report.rows if "input_exact" in row and not row["exact"]]
    if not rows or culprits.has_effects(report):
        return None
    clean = min((row["sqnr"] for row in rows if row["sqnr"] is not None), default=0) + _CLEAN_MARGIN

    def given(row: Row) -> Row:
        return {"exact": row["input_exact"], "sqnr": row.get("input_sqnr"), "nonfinite": True}

    def drop(row: Row) -> float:
        return 0 if quality(given(row)) == -math.inf else min(quality(given(row)), clean) - quality(row)

    row = max(rows, key=drop)
    return f"Error grows most in {label(row)}: from {_with_unit(given(row))} going in to {_with_unit(row)}."


def nonfinite(report: Report) -> str | None:
    spoiled = worst_first(row for row in report.rows if row["nonfinite"] and row["kind"] in ("tensor", "output"))
    if not spoiled:
        later = worst_first(row for row in report.rows if row["nonfinite"])
        return f"NaN or inf in {counted(len(later), 'output')}, first {label(later[0][0])}." if later else None
    values = counted(sum(group[0]["nonfinite"] for group in spoiled), "non-finite value")
    places = counted(len(spoiled), spoiled[0][0]["kind"])
    return f"{values} (NaN or inf) in {places}{'; their blocks decode to NaN' if report.actual is None else ''}."


def skipped_by_reason(report: Report, named: Callable[[Row], str] = full_label) -> dict[str, list[str]]:
    reasons: dict[str, list[str]] = {}
    for entry in report.skipped:
        reasons.setdefault(printable(entry["reason"]), []).append(named(entry))
    return reasons


def worst_inputs(report: Report) -> list[Row]:
    """One row of each tensor whose input was rounded, the worst first."""
    rows = {row["name"]: row for row in report.rows if row.get("activation_kl") is not None}
    return sorted(rows.values(), key=lambda row: -row["activation_kl"])


def inputs_total(report: Report) -> str:
    total = nats({"kl": sum(row["activation_kl"] for row in worst_inputs(report))})
    return f"Inputs in {printable(report.activations or '?')} add a predicted KL of {total}"


def _inputs(report: Report) -> str | None:
    described = [f"{label(row)} (KL {nats(row, 'activation_kl')})" for row in worst_inputs(report)[:3]]
    return f"{inputs_total(report)}. The worst: {first_few(described)}." if described else None


def _best_scheme(report: Report) -> str | None:
    """Judge by a live model's output, or else by all the tensors."""
    totals = scheme_totals(report)
    if len(totals) > 1:
        candidates = exportable(report) - fallbacks(report).keys()
        totals = [total for total in totals if total["scheme"] in candidates]
    outputs = [model_output(report, total["scheme"], "accumulated") for total in totals]
    scored = [(total, output or total) for total, output in zip(totals, outputs, strict=True)]
    if not scored:
        return None

    def merit(pair: tuple[Row, Row]) -> tuple[float, float]:
        total, row = pair
        if total.get("kl"):  # KL goes with the square of the error, as noise does.
            return -10 * math.log10(abs(total["kl"])) - DECIBELS_PER_BIT * total["bits"], -total["bits"]
        sqnr = quality(row) if row.get("finite_sqnr") is None else row["finite_sqnr"]
        return sqnr - DECIBELS_PER_BIT * total["bits"], -total["bits"]

    total, row = max(scored, key=merit)
    figure = _with_unit(row) if row.get("finite_sqnr") is None else f"{row['finite_sqnr']:.2f} dB on the finite blocks"
    where = "" if row is total else " at the model's output"
    result = f"{figure}{where} for {total['bits']:.2f} bits a value"
    rate = "6 dB"
    if total.get("kl") is not None:
        result, rate = f"a predicted KL of {nats(total)} for {total['bits']:.2f} bits a value", "a quarter of the KL"
    if len(scheme_totals(report)) == 1:
        return f"{printable(total['scheme'])} gives {result}."
    best = f"{printable(total['scheme'])} is the best for its size that can be exported"
    return f"{best}, counting {rate} for each bit: {result}."


def _worst(report: Report) -> str | None:
    if culprits.has_effects(report):
        moving = [f"{full_label(row)}, {effect_in_words(row)}" for row in culprits.culprits(report)[:3]]
        return f"The largest effects: {'; '.join(moving)}." if moving else None
    kind = primary_kind(report)
    groups = worst_first(row for row in rows_of(report, kind) if not row["exact"])[:3]
    described = []
    for row in (min(group, key=rank) for group in groups):
        scheme = f" with {printable(row['scheme'])}" if len(scheme_totals(report)) > 1 and row["scheme"] else ""
        figure = _with_unit(row) if row.get("kl") is None else f"KL {nats(row)}"
        if row.get(COSINE_LOSS) is not None:
            figure = f"1 - cosine {nats(row, COSINE_LOSS)}"
        place = f"{operator_and_layer(row)}, " if needs_its_layer(row) else ""
        described.append(f"{label(row)} ({place}{figure}{scheme})")
    subject = {"alone": "Worst layers, each quantized alone", "tensor": "Worst tensors"}.get(kind, "Worst outputs")
    return f"{subject}: {first_few(described)}." if described else None


def _with_unit(row: Row) -> str:
    return "no error" if row["exact"] else "NaN" if decibels(row) == "NaN" else f"{decibels(row)} dB"

"""A diff of checkpoints: their tensors, all else that decides their output, and their score on text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fewbits._analysis.differences import Difference, differences_in_config, other_differences
from fewbits._analysis.differences.config import SETTINGS
from fewbits._analysis.duration import expect_pass
from fewbits._analysis.gaps import are_codes_and_values, unknown_methods, with_gaps_judged
from fewbits._analysis.heads import tie_differences, with_head_like
from fewbits._analysis.measured_kl import SAMPLES_FOR_BLAME, Actual, with_blame, with_measured_kl
from fewbits._analysis.padding import cut_like
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._analysis.samples import Samples, check_shapes, compare_named
from fewbits._analysis.stored_size import bits_per_value, file_bytes
from fewbits._analysis.unfolding import unfolded
from fewbits._arrays import Array
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.decoders.mlx.pairing import named_like
from fewbits._checkpoints.decoders.stated_rounding import stated_rounding
from fewbits._checkpoints.experts import stored_like
from fewbits._checkpoints.non_weights import is_weight
from fewbits._checkpoints.selection import holds_numbers, in_natural_order, reason_to_leave_tensor_out
from fewbits._checkpoints.workers import Workers
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.transformers.opening import open_folder_on_text
from fewbits._ops.slabs import Slabs
from fewbits._progress import Stage, begin
from fewbits._report import Report, Row, error_figures
from fewbits._report.gaps import NOT_NUMBERS
from fewbits._stats import ErrorStats
from fewbits._text.sources import Text
from fewbits._words import first_few

Pair = tuple[Tensor, Tensor]


class DiffOptions(NamedTuple):
    workers: Workers
    text: Text | OwnText | None
    device: str | None
    #: Whether to predict each tensor's share of the loss on the text, which takes a few more passes.
    blames: bool


class _Matched(NamedTuple):
    """An actual beside the reference: all that their headers and side files tell."""

    actual: Checkpoint
    pairing: Pairing
    #: The two under the same names. `second` has any channel scales undone, and `as_run` has not.
    first: Checkpoint
    second: Checkpoint
    as_run: Checkpoint
    pairs: list[Pair]
    skipped: list[Row]
    in_config: list[Difference]
    differences: list[Difference]


def diff_checkpoints(
    reference: Checkpoint, actuals: Sequence[Checkpoint], pairings: Sequence[Pairing], options: DiffOptions
) -> list[Report]:
    """Every actual is checked against the reference before any is measured."""
    text = options.text
    if text is not None and reference.gguf is not None:
        _check_are_ggufs(reference, actuals)
    matches = [_matched(reference, actual, pairing) for actual, pairing in zip(actuals, pairings, strict=True)]
    tensors = [tensor for match in matches for pair in match.pairs for tensor in pair]
    expect_pass(Stage.COMPARE, tensors, (), is_all=text is None)
    if text is None:
        return _compared(reference, matches, options)
    if reference.gguf is not None:
        return _in_llama_cpp(reference, matches, text, options)
    return _in_transformers(reference, matches, text, options)


def _check_are_ggufs(reference: Checkpoint, actuals: Sequence[Checkpoint]) -> None:
    for actual in actuals:
        if actual.gguf is None:
            raise ValueError(
                f"{reference.label} is a GGUF and {actual.label} is not, so llama.cpp cannot run both on text. "
                "Give the original's folder as the reference."
            )


def _run_options(options: DiffOptions, blames: bool) -> RunOptions:
    stages = (Stage.SCORE, Stage.PREDICT) if blames else (Stage.SCORE,)
    return RunOptions(options.workers.progress, device=options.device, stages=stages, most_observed=SAMPLES_FOR_BLAME)


def _in_transformers(
    reference: Checkpoint, matches: list[_Matched], text: Text | OwnText, options: DiffOptions
) -> list[Report]:
    progress = options.workers.progress
    model = open_folder_on_text(reference, text, _run_options(options, options.blames))
    reports = []
    for match, report in zip(matches, _compared(reference, matches, options), strict=True):
        changed_settings = frozenset(difference.name for difference in match.in_config)
        other = Actual(match.second, match.as_run, stated_rounding(match.actual), changed_settings)
        report = with_measured_kl(report, model, stated_rounding(reference), other, text.label, progress)
        if options.blames and report.kl is not None:
            report = with_blame(report, model, match.second, progress)
        reports.append(report)
    return reports


def _in_llama_cpp(
    reference: Checkpoint, matches: list[_Matched], text: Text | OwnText, options: DiffOptions
) -> list[Report]:
    from fewbits._analysis.gguf_scores import scores_of, why_no_blame, with_gguf_blame, with_gguf_score
    from fewbits._checkpoints.files.gguf.kinds import is_encoder_decoder
    from fewbits._engines.llama_cpp.opening import open_gguf_on_text
    from fewbits._engines.llama_cpp.process import LlamaCppError

    progress = options.workers.progress
    blames = options.blames and not is_encoder_decoder(reference.gguf or {})
    run = _run_options(options, blames)._replace(cuts_as_llama_perplexity=True, scored_files=len(matches))
    try:
        model = open_gguf_on_text(reference, text, run)
    except LlamaCppError as error:
        if not blames:
            raise
        # Blame replays llama.cpp's graph, which may fail where the score does not.
        blames = False
        model = open_gguf_on_text(reference, text, run._replace(stages=(Stage.SCORE,)))
        model.notes.append(why_no_blame(error))
    # This comes first, since it starts by refusing any file that llama.cpp cannot read.
    scores = scores_of(model, [match.actual for match in matches], progress)
    reports = []
    for match, found, report in zip(matches, scores, _compared(reference, matches, options), strict=True):
        settings = {difference.name for difference in match.differences if SETTINGS in difference.aliases}
        report = with_gguf_score(report, model, found, settings, text.label)
        # Where norms differ, channel scales may have been folded in, and a tensor alone would look ruined.
        has_same_norms = match.second is match.as_run
        if blames and found.is_finite and has_same_norms:
            report = with_gguf_blame(report, model, match.actual, progress)
        reports.append(report)
    return reports


def _matched(reference: Checkpoint, actual: Checkpoint, pairing: Pairing) -> _Matched:
    first, as_run = _named_alike(reference, actual, pairing)
    second = as_run if pairing.names else unfolded(as_run, first)
    pairs, skipped = _paired(first, second, pairing)
    in_config = differences_in_config(reference, actual)
    differences = [*in_config, *tie_differences(reference, actual)]
    differences += other_differences(reference, actual, pairing.exclude)
    return _Matched(actual, pairing, first, second, as_run, pairs, skipped, in_config, differences)


def _compared(reference: Checkpoint, matches: list[_Matched], options: DiffOptions) -> list[Report]:
    begin(Stage.COMPARE)
    reports: list[Report] = []

    def progress(done: int, total: int) -> None:
        options.workers.progress(len(reports) * total + done, len(matches) * total)

    workers = options.workers._replace(progress=progress)
    for match in matches:
        labels = reference.label, match.actual.label
        tasks = [((tensor.name, partner.name), labels, options.device) for tensor, partner in match.pairs]
        pooled = workers.run(_compare, [match.first, match.second], tasks)
        reports.append(_report(reference, match, pooled))
    return reports


def _report(reference: Checkpoint, match: _Matched, pooled: list[ErrorStats]) -> Report:
    actual = match.actual
    pairing = match.pairing
    measured = list(zip(match.pairs, pooled, strict=True))
    # A stored mask that was copied would only lift the total.
    totalled = [stats for pair, stats in measured if is_weight(pair[0]) or not stats.exact]
    notes = match.first.notes + match.second.notes
    if coded := [a.name for a, b in match.pairs if are_codes_and_values(a, b)]:
        notes.append(f"Integers were compared as stored, without any scale: {first_few(coded, 2)}.")
    return Report(
        source=reference.label,
        actual=actual.label,
        actual_bytes=file_bytes(actual),
        actual_bits=bits_per_value(actual),
        rows=[_row(pair, stats, actual) for pair, stats in measured],
        totals=[{"scheme": None} | error_figures(ErrorStats._merged(totalled or pooled))],
        skipped=match.skipped,
        differences=[difference.entry(pairing.exclude) for difference in match.differences],
        notes=notes,
        include=pairing.include,
        exclude=pairing.exclude,
    )


def _named_alike(first: Checkpoint, second: Checkpoint, pairing: Pairing) -> tuple[Checkpoint, Checkpoint]:
    """Experts are stacked as the reference's are. A GGUF takes transformers' names, unless both have a GGUF's."""
    if (first.gguf is None) == (second.gguf is None):
        if (first.is_mlx or second.is_mlx) and not pairing.names:
            second = named_like(second, first)
        return with_head_like(first, second), stored_like(second, first, first.architecture.experts)
    from fewbits._checkpoints.files.gguf.gathering import like_transformers

    if {pairing.partner_of(name) for name in first} & second.keys():
        return first, second
    if first.gguf is not None:
        second = with_head_like(cut_like(second, first), first)
        return with_head_like(like_transformers(first, second), second), second
    first = with_head_like(cut_like(first, second), second)
    partners = [tensor._replace(name=pairing.partner_of(tensor.name)) for tensor in first.tensors]
    return first, like_transformers(second, replace(first, tensors=partners))


def _paired(first: Checkpoint, second: Checkpoint, pairing: Pairing) -> tuple[list[Pair], list[Row]]:
    """Return the tensors to compare, and every other with its reason."""
    labels = first.label, second.label
    ours, theirs = ([tensor.name for tensor in in_natural_order(side.tensors)] for side in (first, second))
    names, skipped = pairing.pair(dict.fromkeys(ours), dict.fromkeys(theirs), labels, reason_to_leave_tensor_out)
    pairs = []
    for name, partner in names.items():
        if holds_numbers(first[name]) and holds_numbers(second[partner]):
            check_shapes(first[name].shape, second[partner].shape, name, labels)
            pairs.append((first[name], second[partner]))
        else:
            skipped.append({"name": name, "reason": NOT_NUMBERS})
    if not pairs:
        raise nothing_to_compare(labels, skipped)
    for entry in skipped:
        side = first if entry["name"] in first else second
        entry |= side[entry["name"]].operator_and_layer
    return pairs, [*with_gaps_judged(skipped, first, second, pairs), *unknown_methods(first, second, pairing)]


def _row(pair: Pair, stats: ErrorStats, actual: Checkpoint) -> Row:
    tensor, partner = pair
    samples = Samples(tensor.shape)
    samples.add(stats, partner.scale)
    row = samples.row(tensor.name, "tensor") | tensor.operator_and_layer
    if partner.name != tensor.name:
        row["actual_name"] = partner.name
    if partner.name in actual.gguf_types:
        row["type"] = actual.gguf_types[partner.name]
    if are_codes_and_values(tensor, partner) and not stats.exact:
        row["raw_codes"] = True
    return row


def _compare(first: Tensor, second: Tensor, labels: tuple[str, str], device: str | None) -> ErrorStats:
    if first.is_mapped and second.is_mapped:
        first, second = first.reshaped(math.prod(first.shape)), second.reshaped(math.prod(first.shape))
    bounds = (first if first.can_be_cut else second).slabs().bounds
    first, second = first.held(), second.held()

    def compare(slab: Array, start: int) -> ErrorStats:
        return compare_named(slab, second.rows_like(slab, start), first.name, labels, device)

    return ErrorStats._merged(Slabs(first.rows, bounds).each(compare))

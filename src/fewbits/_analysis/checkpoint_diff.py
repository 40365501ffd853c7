"""A diff of two checkpoints: their tensors, all else that decides their output, and the KL on text."""

import math
from dataclasses import replace

from fewbits._analysis.differences import differences_in_config, other_differences
from fewbits._analysis.duration import expect_pass
from fewbits._analysis.gaps import are_codes_and_values, unknown_methods, with_gaps_judged
from fewbits._analysis.heads import tie_differences, with_head_like
from fewbits._analysis.measured_kl import SAMPLES_FOR_BLAME, Actual, with_measured_kl
from fewbits._analysis.padding import cut_like
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._analysis.samples import Samples, check_shapes, compare_named
from fewbits._analysis.unfolding import unfolded
from fewbits._arrays import Array
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.decoders.stated_rounding import stated_rounding
from fewbits._checkpoints.experts import stored_like
from fewbits._checkpoints.non_weights import is_weight
from fewbits._checkpoints.selection import holds_numbers, natural_order, reason_to_leave_tensor_out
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


def diff_checkpoints(
    reference: Checkpoint,
    actual: Checkpoint,
    pairing: Pairing,
    workers: Workers,
    text: Text | OwnText | None,
    device: str | None,
) -> Report:
    labels = reference.label, actual.label
    first, as_run = _named_alike(reference, actual, pairing)
    second = as_run if pairing.names else unfolded(as_run, first)
    pairs, skipped = _paired(first, second, pairing)

    in_config = differences_in_config(reference, actual)
    differences = [*in_config, *tie_differences(reference, actual)]
    differences += other_differences(reference, actual, pairing.exclude)

    expect_pass(Stage.COMPARE, [tensor for pair in pairs for tensor in pair], (), is_all=text is None)
    run = RunOptions(
        workers.progress, device=device, stages=(Stage.SCORE, Stage.PREDICT), most_observed=SAMPLES_FOR_BLAME
    )
    model = None if text is None else open_folder_on_text(reference, text, run)
    begin(Stage.COMPARE)
    pooled = workers.run(_compare, [first, second], [((a.name, b.name), labels, device) for a, b in pairs])
    # A stored mask that was copied would only lift the total.
    totalled = [stats for pair, stats in zip(pairs, pooled, strict=True) if is_weight(pair[0]) or not stats.exact]

    notes = first.notes + second.notes
    if coded := [a.name for a, b in pairs if are_codes_and_values(a, b)]:
        notes.append(f"Integers were compared as stored, without any scale: {first_few(coded, 2)}.")
    report = Report(
        source=reference.label,
        actual=actual.label,
        rows=[_row(pair, stats) for pair, stats in zip(pairs, pooled, strict=True)],
        totals=[{"scheme": None} | error_figures(ErrorStats._merged(totalled or pooled))],
        skipped=skipped,
        differences=[difference.entry(pairing.exclude) for difference in differences],
        notes=notes,
        include=pairing.include,
        exclude=pairing.exclude,
    )
    if model is None or text is None:
        return report
    other = Actual(second, as_run, stated_rounding(actual), frozenset(difference.name for difference in in_config))
    return with_measured_kl(report, model, stated_rounding(reference), other, text.label, workers.progress)


def _named_alike(first: Checkpoint, second: Checkpoint, pairing: Pairing) -> tuple[Checkpoint, Checkpoint]:
    """Experts are stacked as the reference's are. A GGUF takes transformers' names, unless both have a GGUF's."""
    if (first.gguf is None) == (second.gguf is None):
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
    ours, theirs = ([tensor.name for tensor in sorted(side.tensors, key=natural_order)] for side in (first, second))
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
    return pairs, [*with_gaps_judged(skipped, first, second, pairs), *unknown_methods(first, second, pairing)]


def _row(pair: Pair, stats: ErrorStats) -> Row:
    tensor, partner = pair
    samples = Samples(tensor.shape)
    samples.add(stats, partner.scale)
    row = samples.row(tensor.name, "tensor")
    if partner.name != tensor.name:
        row["actual_name"] = partner.name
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

"""How far one thing is from another: arrays, checkpoints, dump folders or live models."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any

from fewbits._analysis.dumps import diff_dumps
from fewbits._analysis.duration import expect_pass
from fewbits._analysis.gaps import are_codes_and_values, with_harmless_gaps_named
from fewbits._analysis.measured_kl import SAMPLES_FOR_BLAME, Actual, with_measured_kl
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._analysis.samples import Samples, check_shapes, compare_named
from fewbits._analysis.selection import Globs, as_globs, holds_numbers, natural_order
from fewbits._analysis.unfolding import unfolded
from fewbits._analysis.workers import Workers
from fewbits._arrays import is_module
from fewbits._checkpoints import Checkpoint, Tensor, open_source
from fewbits._checkpoints.compressed_tensors.stated_rounding import stated_rounding
from fewbits._checkpoints.dumps import is_dump
from fewbits._checkpoints.experts import stored_like
from fewbits._llm.opening import OwnText, Run, open_on_text, text_named
from fewbits._llm.text import Text
from fewbits._ops.slabs import Slabs
from fewbits._progress import Stage, begin
from fewbits._report import Report, error_figures
from fewbits._report.gaps import NOT_NUMBERS
from fewbits._stats import ErrorStats
from fewbits._words import first_few

Progress = Callable[[int, int], object]


def diff(
    reference: Any,
    actual: Any,
    *,
    inputs: Any = None,
    text: str | os.PathLike[str] | None = None,
    names: Mapping[str, str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    executor: Executor | None = None,
    samples: int = 16,
    seq_len: int = 512,
    progress: Progress | None = None,
) -> Report:
    """Compare two arrays, checkpoints, visq dump folders or torch models. What only one side has is listed.

    Args:
        reference, actual: arrays, anything that `analyze` reads, dump folders, or torch modules.
        inputs: for models, the batches on which every module's output is compared. A batch is a tensor, a tuple of
            arguments or a mapping of keywords. Without it, their state dicts are compared.
        text: a file of text, or "auto". The report's `kl` is then measured from the reference, a language model's
            folder or hub id, to that model with the actual's weights, on `samples` samples of `seq_len` tokens.
            Each projection's row gets its own predicted `kl`.
        names: pairs names that differ, from the reference's to the actual's.
        include, exclude: globs on the reference's names.
        executor: compares checkpoints, a tensor to a task. Its workers must see the same files.
        progress: for stored tensors, called with the work done and the work in all.
    """
    if not isinstance(names, Mapping | None) or not all(
        isinstance(n, str) for pair in (names or {}).items() for n in pair
    ):
        raise TypeError("names must be a mapping from the reference's names to the actual's")
    pairing = Pairing(names or {}, as_globs(include, "include"), as_globs(exclude, "exclude"))
    sides, progress = (reference, actual), progress or (lambda done, total: None)
    corpus = text_named(text, samples, seq_len)
    are_dumps = all(isinstance(side, str | os.PathLike) for side in sides) and any(map(is_dump, sides))
    if (inputs is not None or are_dumps) and (text is not None or executor is not None):
        raise ValueError("text and an executor are for checkpoints, not for dump folders or models with inputs")
    if inputs is not None:
        if not all(map(is_module, sides)):
            raise TypeError("inputs are for comparing two torch models")
        from fewbits._analysis.live_diff import diff_models

        return diff_models(reference, actual, inputs, pairing)
    if are_dumps:
        return diff_dumps(reference, actual, pairing, progress)

    first, second = _as_checkpoint(reference, "reference", corpus is not None), _as_checkpoint(actual, "actual", False)
    rounding = None if corpus is None else stated_rounding(second)
    first, second = _named_alike(first, second, pairing)
    other = Actual(second if names else unfolded(second, first), second, rounding)
    if all(map(_is_one_array, sides)) and not names:
        pairing.names = {first.tensors[0].name: second.tensors[0].name}
    if any(map(is_module, sides)):
        first.notes.append("These are the models' stored tensors. To compare their outputs, pass inputs.")
    return _diff_checkpoints(first, other, pairing, Workers(executor, progress), corpus)


def _is_one_array(side: Any) -> bool:
    if isinstance(side, str | os.PathLike):
        return Path(side).suffix == ".npy" and not Path(side).is_dir()
    return hasattr(side, "shape")


def _as_checkpoint(side: Any, role: str, whole_model: bool) -> Checkpoint:
    checkpoint = open_source(
        side.state_dict() if is_module(side) else {"array": side} if hasattr(side, "shape") else side,
        whole_model=whole_model,
    )
    if not isinstance(side, str | os.PathLike):
        checkpoint.label = role
    return checkpoint


def _named_alike(first: Checkpoint, second: Checkpoint, pairing: Pairing) -> tuple[Checkpoint, Checkpoint]:
    """Experts are stacked as the reference's are. A GGUF takes transformers' names, unless both have a GGUF's."""
    if (first.gguf is None) == (second.gguf is None):
        return first, stored_like(second, first, first.architecture.experts)
    from fewbits._checkpoints.gguf.gathering import like_transformers

    if {pairing.partner_of(name) for name in first} & second.keys():
        return first, second
    if first.gguf is not None:
        return like_transformers(first, second), second
    partners = [tensor._replace(name=pairing.partner_of(tensor.name)) for tensor in first.tensors]
    return first, like_transformers(second, replace(first, tensors=partners))


def _diff_checkpoints(
    first: Checkpoint, actual: Actual, pairing: Pairing, workers: Workers, text: Text | OwnText | None
) -> Report:
    second = actual.comparable
    labels = first.label, second.label
    ours, theirs = ({t.name: t for t in sorted(side.tensors, key=natural_order)} for side in (first, second))
    names, skipped = pairing.pair(ours, theirs, labels)
    pairs = []
    for name, partner in names.items():
        if holds_numbers(ours[name]) and holds_numbers(theirs[partner]):
            check_shapes(ours[name].shape, theirs[partner].shape, name, labels)
            pairs.append((ours[name], theirs[partner]))
        else:
            skipped.append({"name": name, "reason": NOT_NUMBERS})
    if not pairs:
        raise nothing_to_compare(labels, skipped)
    skipped = with_harmless_gaps_named(skipped, first, second, pairing)

    expect_pass(Stage.COMPARE, [tensor for pair in pairs for tensor in pair], (), is_all=text is None)
    run = Run(workers.progress, stages=(Stage.SCORE, Stage.PREDICT), most_observed=SAMPLES_FOR_BLAME)
    model = None if text is None else open_on_text(first, text, run)
    begin(Stage.COMPARE)
    pooled = workers.run(_compare, [first, second], [((a.name, b.name), labels) for a, b in pairs])
    rows = []
    for (tensor, partner_tensor), stats in zip(pairs, pooled, strict=True):
        samples = Samples(tensor.shape)
        samples.add(stats, partner_tensor.scale)
        rows.append(samples.row(tensor.name, "tensor"))
        if partner_tensor.name != tensor.name:
            rows[-1]["actual_name"] = partner_tensor.name
        if are_codes_and_values(tensor, partner_tensor) and not stats.exact:
            rows[-1]["raw_codes"] = True

    notes = first.notes + second.notes
    if coded := [a.name for a, b in pairs if are_codes_and_values(a, b)]:
        notes.append(f"Integers were compared as stored, without any scale: {first_few(coded, 2)}.")
    totals = [{"scheme": None} | error_figures(ErrorStats._merged(pooled))]
    report = Report(source=labels[0], actual=labels[1], rows=rows, totals=totals, skipped=skipped, notes=notes)
    if model is None or text is None:
        return report
    return with_measured_kl(report, model, actual, text.label, workers.progress)


def _compare(first: Tensor, second: Tensor, labels: tuple[str, str]) -> ErrorStats:
    if first.is_mapped and second.is_mapped:
        first, second = first.reshaped(math.prod(first.shape)), second.reshaped(math.prod(first.shape))
    bounds = (first if first.can_be_cut else second).slabs().bounds
    first, second = first.held(), second.held()
    slabs = Slabs(first.rows, bounds)
    return ErrorStats._merged(
        slabs.each(lambda slab, start: compare_named(slab, second.rows_like(slab, start), first.name, labels))
    )

"""How far one thing is from another: arrays, checkpoints, dump folders or live models."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fewbits._analysis.dumps import diff_dumps
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._analysis.samples import Samples, check_shapes, compare_named
from fewbits._analysis.selection import Globs, as_globs, holds_numbers, natural_order
from fewbits._arrays import is_module
from fewbits._report import Report, error_figures
from fewbits._sources import Checkpoint, open_source
from fewbits._sources.dumps import is_dump
from fewbits._stats import ErrorStats
from fewbits._words import first_few

Progress = Callable[[int, int], object]


def diff(
    reference: Any,
    actual: Any,
    *,
    inputs: Any = None,
    names: Mapping[str, str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    progress: Progress | None = None,
) -> Report:
    """Compare two arrays, checkpoints, visq dump folders or torch models. What only one side has is listed.

    Args:
        reference, actual: arrays, anything that `analyze` reads, dump folders, or torch modules.
        inputs: for models, the batches on which every module's output is compared. A batch is a tensor, a tuple of
            arguments or a mapping of keywords. Without it, their state dicts are compared.
        names: pairs names that differ, from the reference's to the actual's.
        include, exclude: globs on the reference's names.
        progress: for stored tensors, called with the work done and the work in all.
    """
    if not isinstance(names, Mapping | None) or not all(
        isinstance(n, str) for pair in (names or {}).items() for n in pair
    ):
        raise TypeError("names must be a mapping from the reference's names to the actual's")
    pairing = Pairing(names or {}, as_globs(include, "include"), as_globs(exclude, "exclude"))
    sides, progress = (reference, actual), progress or (lambda done, total: None)
    if inputs is not None:
        if not all(map(is_module, sides)):
            raise TypeError("inputs are for comparing two torch models")
        from fewbits._analysis.live_diff import diff_models

        return diff_models(reference, actual, inputs, pairing)
    if all(isinstance(side, str | os.PathLike) for side in sides) and any(map(is_dump, sides)):
        return diff_dumps(reference, actual, pairing, progress)

    first, second = (_as_checkpoint(side, role) for side, role in zip(sides, ("reference", "actual"), strict=True))
    if all(map(_is_one_array, sides)) and not names:
        pairing.names = {first.tensors[0].name: second.tensors[0].name}
    if any(map(is_module, sides)):
        first.notes.append("These are the models' stored tensors. To compare their outputs, pass inputs.")
    return _diff_checkpoints(first, second, pairing, progress)


def _is_one_array(side: Any) -> bool:
    if isinstance(side, str | os.PathLike):
        return Path(side).suffix == ".npy" and not Path(side).is_dir()
    return hasattr(side, "shape")


def _as_checkpoint(side: Any, role: str) -> Checkpoint:
    checkpoint = open_source(
        side.state_dict() if is_module(side) else {"array": side} if hasattr(side, "shape") else side
    )
    if not isinstance(side, str | os.PathLike):
        checkpoint.label = role
    return checkpoint


def _diff_checkpoints(first: Checkpoint, second: Checkpoint, pairing: Pairing, progress: Progress) -> Report:
    labels = first.label, second.label
    ours, theirs = ({t.name: t for t in sorted(side.tensors, key=natural_order)} for side in (first, second))
    names, skipped = pairing.pair(ours, theirs, labels)
    pairs = []
    for name, partner in names.items():
        if holds_numbers(ours[name]) and holds_numbers(theirs[partner]):
            check_shapes(ours[name].shape, theirs[partner].shape, name, labels)
            pairs.append((ours[name], theirs[partner]))
        else:
            skipped.append({"name": name, "reason": "not plain real numbers"})
    if not pairs:
        raise nothing_to_compare(labels, skipped)

    rows, pooled = [], []
    done, total = 0, sum(math.prod(tensor.shape) for tensor, _ in pairs)
    for tensor, partner_tensor in pairs:
        progress(done, total)
        samples = Samples(tensor.shape)
        samples.add(compare_named(tensor.read(), partner_tensor.read(), tensor.name, labels), partner_tensor.scale)
        rows.append(samples.row(tensor.name, "tensor"))
        if partner_tensor.name != tensor.name:
            rows[-1]["actual_name"] = partner_tensor.name
        pooled.append(samples.stats)
        done += samples.stats.count

    notes = first.notes + second.notes
    if coded := [a.name for a, b in pairs if "float" in a.dtype and "int" in b.dtype]:
        notes.append(f"Integers were compared as stored, without any scale: {first_few(coded, 2)}.")
    totals = [{"scheme": None} | error_figures(ErrorStats._merged(pooled))]
    return Report(source=labels[0], actual=labels[1], rows=rows, totals=totals, skipped=skipped, notes=notes)

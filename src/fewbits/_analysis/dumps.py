"""Comparing two of visq's dump folders."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from fewbits._analysis.duration import streaming_memory
from fewbits._analysis.output_errors import Compared, OutputErrors, Place
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._analysis.samples import compare_named
from fewbits._checkpoints.files.dumps import Dump, missing_scale, open_dumps, read_scales
from fewbits._checkpoints.files.numpy_files import load_npy
from fewbits._progress import Stage, announce, begin
from fewbits._report import Report, error_figures
from fewbits._report.gaps import ONLY_ACTUAL, ONLY_REFERENCE
from fewbits._stats import ErrorStats


def compare_sample(
    ours: Mapping[str, str], theirs: Mapping[str, str], pairs: Mapping[str, str], scales: Mapping[str, float]
) -> Iterator[Compared]:
    """The pairs that both sides have a file for."""
    for name, partner in pairs.items():
        if name in ours and partner in theirs:
            paths = ours[name], theirs[partner]
            reference = load_npy(paths[0])
            stats = compare_named(reference, load_npy(paths[1]), name, paths)
            yield Compared(_place(name), reference.data.shape, stats, scales.get(partner))


def _place(name: str) -> Place:
    return name, None, None


def diff_dumps(
    reference: str | os.PathLike[str],
    actual: str | os.PathLike[str],
    pairing: Pairing,
    progress: Callable[[int, int], object],
) -> Report:
    labels = os.fspath(reference), os.fspath(actual)
    first, second = open_dumps(reference, actual)
    scales = read_scales(second.folder)
    pairs, skipped = pairing.pair(_dumped(first), _dumped(second), labels)

    errors = OutputErrors()
    lonely: Counter[tuple[str, str]] = Counter()
    # Nothing is known of their time until the first samples have been compared.
    announce("Comparing", {Stage.COMPARE: 1}, streaming_memory(), 0)
    begin(Stage.COMPARE)
    for done, sample in enumerate(first.samples):
        progress(done, len(first.samples))
        ours, theirs = first.files(sample), second.files(sample)
        errors.add(compare_sample(ours, theirs, pairs, scales or {}))
        for name in (name for name, partner in pairs.items() if (name in ours) != (partner in theirs)):
            lonely[name, ONLY_REFERENCE if name in ours else ONLY_ACTUAL] += 1
    skipped += [
        {"name": name, "reason": f"in some samples, {side}", "samples": n} for (name, side), n in lonely.items()
    ]
    if not errors.of:
        raise nothing_to_compare(labels, skipped)

    compared = {name: partner for name, partner in pairs.items() if _place(name) in errors.of}
    rows = [errors.row(_place(name), "tensor", partner) for name, partner in compared.items()]
    notes = []
    if scales is not None and (unscaled := [partner for partner in compared.values() if partner not in scales]):
        notes.append(f"No SRMSE: {missing_scale(second.folder, unscaled)}.")
    totals = [{"scheme": None} | error_figures(ErrorStats._merged([samples.stats for samples in errors.of.values()]))]
    return Report(source=labels[0], actual=labels[1], rows=rows, totals=totals, skipped=skipped, notes=notes)


def _dumped(dump: Dump) -> dict[str, None]:
    """The tensors that any sample has, in the index's order, which is that of execution."""
    present: set[str] = set()
    for sample in dump.samples:
        present.update(dump.files(sample))
    return {name: None for name in dump.names.values() if name in present}

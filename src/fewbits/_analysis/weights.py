"""The error that each scheme makes on each stored tensor."""

import hashlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fewbits._analysis.selection import Aliases, idle_globs
from fewbits._arrays import FLOATS, Array
from fewbits._formats import Scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._ops.statistics import compare, measure_schemes
from fewbits._report import Report, Row, error_figures
from fewbits._sources import Checkpoint, Tensor
from fewbits._stats import ErrorStats
from fewbits._words import first_few


class Options(NamedTuple):
    schemes: list[Scheme]
    include: list[str]
    exclude: list[str]
    seed: int
    axis: int | None
    progress: Callable[[int, int], object]


class _Outcome(NamedTuple):
    """One scheme on one tensor, or on many."""

    stats: ErrorStats
    stored_bytes: int
    stored_nonfinite: int


def measure_weights(
    checkpoint: Checkpoint,
    chosen: list[tuple[Tensor, int | None]],
    skipped: list[Row],
    options: Options,
    aliases: Aliases,
) -> Report:
    """`chosen` has each tensor with its axis."""
    rows: list[Row] = []
    outcomes: dict[Scheme, list[_Outcome]] = {scheme: [] for scheme in options.schemes}
    done, total = 0, sum(math.prod(tensor.shape) for tensor, _ in chosen)
    options.progress(done, total)
    for tensor, axis in chosen:
        for scheme, outcome in zip(outcomes, _measure_tensor(tensor, options.schemes, axis, options.seed), strict=True):
            identity = {"name": tensor.name, "kind": "tensor", "scheme": str(scheme), "call": None, "output": None}
            rows.append(identity | {"shape": [*tensor.shape], "dtype": tensor.dtype, "axis": axis} | _row(outcome))
            outcomes[scheme].append(outcome)
        done += math.prod(tensor.shape)
        options.progress(done, total)

    return Report(
        source=checkpoint.label,
        rows=rows,
        totals=[{"scheme": str(scheme)} | _row(_pooled(parts)) for scheme, parts in outcomes.items()],
        skipped=skipped,
        notes=_notes(checkpoint, options.include + options.exclude, aliases),
        revision=checkpoint.revision,
        seed=options.seed,
    )


def seed_for(name: str, seed: int) -> int:
    return int.from_bytes(
        hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8, key=seed.to_bytes(8)).digest()
    )


def _measure_tensor(tensor: Tensor, schemes: list[Scheme], axis: int | None, seed: int) -> list[_Outcome]:
    array = tensor.read()
    if array.dtype not in FLOATS:  # An 8-bit float, whose every value float32 holds.
        array = Array(array.data.astype(np.float32), "float32")
    if axis is None:
        array, axis = array._replace(data=array.data.reshape(tensor.shape[0], -1)), 1
    all_stats = measure_schemes(array, schemes, axis, seed_for(tensor.name, seed))
    # `measure` counts the whole blocks that decode to NaN.
    nonfinite = compare(array, array).nonfinite if all_stats[0].nonfinite else 0
    sizes = [stored_bytes(array.data.shape, axis, scheme) for scheme in schemes]
    return [_Outcome(stats, size, nonfinite) for stats, size in zip(all_stats, sizes, strict=True)]


def _pooled(outcomes: list[_Outcome]) -> _Outcome:
    stats, sizes, nonfinite = zip(*outcomes, strict=True)
    return _Outcome(ErrorStats._merged(stats), sum(sizes), sum(nonfinite))


def _row(outcome: _Outcome) -> Row:
    stats, size, nonfinite = outcome
    row = {"bits": 8 * size / stats.count, "bytes": size} | error_figures(stats)
    return row | {"nonfinite": nonfinite, "decoded_nonfinite": stats.nonfinite} if nonfinite else row


def _notes(checkpoint: Checkpoint, globs: list[str], aliases: Aliases) -> list[str]:
    notes = list(checkpoint.notes)
    if idle := idle_globs(checkpoint, globs, aliases):
        notes.append(f"No tensor matches {first_few([repr(glob) for glob in idle])}.")
    if checkpoint.config.get("quantization_config"):
        notes.append("This model is already quantized. Its tensors were taken as stored, without their scales.")
    return notes

"""The error that each scheme makes on each stored tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.selection import Aliases, idle_globs
from fewbits._checkpoints.workers import Workers
from fewbits._formats import TILE, TILED, Scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._ops.slabs import Importance, measure_slabs, measure_tiles, rows_together
from fewbits._planning.noise import relative_noise
from fewbits._progress import Stage, begin
from fewbits._report import Report, Row, error_figures
from fewbits._stats import ErrorStats
from fewbits._targets.encodings import seed_for
from fewbits._words import first_few

#: Measuring stores nothing, so its slabs can be larger and fewer than others.
_SLAB = 1 << 22


class Options(NamedTuple):
    schemes: list[Scheme]
    include: list[str]
    exclude: list[str]
    seed: int
    axis: int | None
    workers: Workers
    device: str | None
    #: From an imatrix, by tensor.
    importance: Mapping[str, Importance] = {}


class _Outcome(NamedTuple):
    """One scheme on one tensor, or on many."""

    stats: ErrorStats
    stored_bytes: int
    stored_nonfinite: int
    #: With an imatrix: the squared error over the signal, each column weighted by it.
    weighted_noise: float | None = None


class Measured(NamedTuple):
    report: Report
    #: The largest magnitude of each tensor that is finite throughout.
    largest: dict[str, float]


def measure_weights(
    checkpoint: Checkpoint,
    chosen: list[tuple[Tensor, int | None]],
    skipped: list[Row],
    options: Options,
    aliases: Aliases,
) -> Measured:
    """`chosen` has each tensor with its axis."""
    tasks = [
        ((tensor.name,), options.schemes, axis, options.seed, options.device, options.importance.get(tensor.name))
        for tensor, axis in chosen
    ]
    begin(Stage.MEASURE)
    results = options.workers.run(_measure_tensor, [checkpoint], tasks)
    rows: list[Row] = []
    largest = {}
    for (tensor, axis), result in zip(chosen, results, strict=True):
        stats = result[0].stats
        if not stats.nonfinite:
            largest[tensor.name] = max(stats._sums.highest, -stats._sums.lowest)
        for scheme, outcome in zip(options.schemes, result, strict=True):
            identity = {"name": tensor.name, "kind": "tensor", "scheme": str(scheme), "call": None, "output": None}
            identity |= tensor.operator_and_layer
            rows.append(identity | {"shape": [*tensor.shape], "dtype": tensor.dtype, "axis": axis} | _row(outcome))
    outcomes = dict(zip(options.schemes, zip(*results, strict=True), strict=True))
    report = Report(
        source=checkpoint.label,
        rows=rows,
        totals=[{"scheme": str(scheme)} | _row(_pooled(parts)) for scheme, parts in outcomes.items()],
        skipped=skipped,
        notes=_notes(checkpoint, options.include + options.exclude, aliases),
        revision=checkpoint.revision,
        model_type=model_type if isinstance(model_type := checkpoint.config.get("model_type"), str) else None,
        seed=options.seed,
        include=options.include,
        exclude=options.exclude,
        source_bytes=checkpoint.nbytes,
    )
    return Measured(report, largest)


def _measure_tensor(
    tensor: Tensor,
    schemes: list[Scheme],
    axis: int | None,
    seed: int,
    device: str | None,
    importance: Importance | None,
) -> list[_Outcome]:
    if axis is None:
        tensor, axis, importance = tensor.reshaped(tensor.shape[0], math.prod(tensor.shape[1:])), 1, None
    sizes = [stored_bytes(tensor.shape, axis, scheme) for scheme in schemes]
    along_rows = [scheme for scheme in schemes if scheme.format.block != TILED]
    found = _measure_along_rows(tensor, along_rows, axis, seed, device, importance) if along_rows else {}
    for scheme in (scheme for scheme in schemes if scheme not in found):
        found[scheme] = measure_tiles(tensor.slabs(TILE if len(tensor.shape) == 2 else 1, _SLAB), scheme, device)
    # `measure` counts the whole blocks that decode to NaN.
    nonfinite = tensor.slabs(1, _SLAB).extent().nonfinite if found[schemes[0]].nonfinite else 0
    outcomes = [_Outcome(found[scheme], size, nonfinite) for scheme, size in zip(schemes, sizes, strict=True)]
    if importance is None or nonfinite:
        return outcomes
    noises = relative_noise(tensor, schemes, axis, importance)
    return [outcome._replace(weighted_noise=noise) for outcome, noise in zip(outcomes, noises, strict=True)]


def _measure_along_rows(
    tensor: Tensor, schemes: list[Scheme], axis: int, seed: int, device: str | None, importance: Importance | None
) -> dict[Scheme, ErrorStats]:
    shape = tensor.shape
    if importance is None and tensor.is_mapped and axis == len(shape) - 1 and math.prod(shape[1:] or shape) > _SLAB:
        # The same blocks in shorter rows.
        block = math.lcm(*(scheme.format._block_in(shape[-1]) for scheme in schemes))
        length = shape[-1] if shape[-1] % block else block
        tensor, axis = tensor.reshaped(math.prod(shape) // length, length), 1
    slabs = tensor.slabs(rows_together(schemes, axis), _SLAB)
    all_stats = measure_slabs(slabs, schemes, axis, seed_for(tensor.name, seed), device, importance)
    return dict(zip(schemes, all_stats, strict=True))


def _pooled(outcomes: Sequence[_Outcome]) -> _Outcome:
    stats, sizes, nonfinite, _ = zip(*outcomes, strict=True)
    return _Outcome(ErrorStats._merged(stats), sum(sizes), sum(nonfinite))


def _row(outcome: _Outcome) -> Row:
    stats, size, nonfinite, noise = outcome
    row = {"bits": 8 * size / stats.count, "bytes": size} | error_figures(stats)
    row |= {"weighted_sqnr": -10 * math.log10(noise)} if noise else {}
    return row | {"nonfinite": nonfinite, "decoded_nonfinite": stats.nonfinite} if nonfinite else row


def _notes(checkpoint: Checkpoint, globs: list[str], aliases: Aliases) -> list[str]:
    notes = list(checkpoint.notes)
    if idle := idle_globs(checkpoint, globs, aliases):
        notes.append(f"No tensor matches {first_few([repr(glob) for glob in idle])}.")
    return notes

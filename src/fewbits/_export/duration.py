"""Saying what an export's passes over the weights will take, from the time that a small piece of each takes."""

from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

from fewbits._analysis.duration import streaming_memory
from fewbits._checkpoints import Tensor, timing
from fewbits._export.options import ExportOptions
from fewbits._formats import Scheme
from fewbits._planning.candidates import Candidates, menus_of
from fewbits._planning.noise import SAMPLE, thinning_for
from fewbits._progress import Stage, announce, expect
from fewbits._words import count_in_words

#: Importing transformers and building a model without its weights has no small piece to time.
_LOADING_SECONDS = 5
_LOADING_MEMORY = 400e6


def expect_export(
    all_found: Sequence[Candidates], all_weight_bytes: Sequence[int], options: ExportOptions
) -> list[int]:
    """Return about the size of each output, if its quantized weights take these bytes.

    A run on text announces itself once it has its text, and counts these stages in.
    """
    source = all_found[0].model.source
    reading = timing.seconds_to_read(source.tensors)
    seconds = {Stage.SCAN: reading, Stage.WRITE: 0.0, Stage.VERIFY: reading * len(all_found)}
    sizes = []
    values = 0
    for found, room in zip(all_found, all_weight_bytes, strict=True):
        weight_bytes = min(room, found.bytes_of(found.largest))
        sizes.append(found.least_bytes + weight_bytes - found.bytes_of(found.smallest))
        weights = [source[name] for group in found.groups for name in group.names]
        values += timing.values_in([*weights, *(source[name] for name in found.dtypes)])
        schemes = _typical_schemes(found, weight_bytes)
        if options.text is None:
            seconds[Stage.WRITE] += timing.seconds_to_quantize(weights, schemes, options.device)
            if Stage.MEASURE not in seconds and any(len(group.sizes) > 1 for group in found.groups):
                seconds[Stage.MEASURE] = _seconds_to_sample(found, weights)
        else:
            seconds[Stage.CALIBRATE] = seconds.get(Stage.CALIBRATE, 0.0) + _seconds_in_grids(weights, schemes, options)
    seconds[Stage.WRITE] += timing.seconds_to_write(sum(sizes), options.destination.parent)
    if options.runs_model:
        expect(seconds)
        return sizes

    memory = streaming_memory()
    if options.kind.is_checked_in_transformers and find_spec("transformers"):
        seconds[Stage.LOAD] = _LOADING_SECONDS
        memory += _LOADING_MEMORY
    announce(f"Quantizing {count_in_words(values)} values", seconds, memory, sum(sizes))
    return sizes


def _typical_schemes(found: Candidates, weight_bytes: int) -> list[Scheme]:
    """Return the scheme, if any, that most values would get if every group had the same bits."""
    bytes_per_value = weight_bytes / max(1, sum(group.values for group in found.groups))
    values = Counter[Scheme]()
    for group in found.groups:
        distances = {each: abs(size / group.values - bytes_per_value) for each, size in group.sizes.items() if each}
        if distances:
            nearest = min(distances, key=distances.__getitem__)
            values[_or_better_lattice(nearest, distances)] += group.values
    return [scheme for scheme, _ in values.most_common(1)]


def _or_better_lattice(scheme: Scheme, offered: Iterable[Scheme]) -> Scheme:
    """Below four bits a budget prefers a lattice of about the same size, whose search is several times slower."""
    if scheme.format.bits >= 4:
        return scheme
    lattices = [each for each in offered if each.format._is_lattice and each.format.bits <= scheme.format.bits]
    return max(lattices, key=lambda each: each.format.bits, default=scheme)


def _seconds_in_grids(weights: list[Tensor], schemes: list[Scheme], options: ExportOptions) -> float:
    """Estimate what lattices add to the solver's time, which the engines estimate for int4.

    Their grid is searched once for the first scales, and about as long again in each sweep.
    """
    lattices = [scheme for scheme in schemes if scheme.format._is_lattice]
    sweeps = 1 + options.effort.refinements
    return (1 + sweeps) * timing.seconds_to_quantize(weights, lattices)


def _seconds_to_sample(found: Candidates, weights: list[Tensor]) -> float:
    """Estimate measuring the commonest menu of schemes on a sample of every weight."""
    menus = Counter(tuple(menu) for menu in menus_of(found).values())
    ((commonest, _),) = menus.most_common(1)
    sampled = sum(min(SAMPLE, timing.values_in([weight])) for weight in weights)
    seconds = sum(timing.seconds_to_measure(weights, [scheme]) / thinning_for(scheme, SAMPLE) for scheme in commonest)
    return seconds * sampled / timing.values_in(weights)

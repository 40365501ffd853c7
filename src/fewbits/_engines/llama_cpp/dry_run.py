"""Replaying a GGUF's graph on a few tokens before the long work: to check it, and to tell what that work will take."""

import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._engines.llama_cpp.branches import stretches_of
from fewbits._engines.llama_cpp.capture import captured, mapped_model, own_output
from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.graph import Graph
from fewbits._engines.llama_cpp.lanes import ContentFolder, rows_of
from fewbits._engines.llama_cpp.model import Model, version
from fewbits._engines.llama_cpp.probes import PROBE_LENGTH, probe_count
from fewbits._engines.llama_cpp.process import LlamaCppError
from fewbits._engines.llama_cpp.products import Product, groups_of, head_of, products_in
from fewbits._engines.llama_cpp.replay import replaying
from fewbits._engines.llama_cpp.workload import Estimate, Workload
from fewbits._engines.memory import BATCH_TOKENS, HEAD_PART, Needs
from fewbits._engines.samples import Tokens
from fewbits._progress import Stage

#: Fewer leave the products short of their speed.
_TOKENS = 64
#: How far the replay's output may be from llama.cpp's own, for the median token. On a CPU they are equal.
_TOLERANCE = 0.1
#: The interpreters and their libraries, without torch and with it.
_IDLE_MEMORY = 200e6
_SOLVER_MEMORY = 300e6
#: The solver holds a weight about this many times: as it is, repaired, in the Hessian's order, and its errors.
_COPIES_OF_WEIGHT = 5


class _Pace(NamedTuple):
    """Seconds a token."""

    layers: float
    head: float


def dry_run(file: GgufFile, vocabulary_size: int, work: Workload, scratch: Path) -> Estimate:
    source = read_gguf(file.path, file.label, as_matrices=True)
    folder = ContentFolder(scratch)
    # Different tokens reach different experts.
    tokens = np.random.default_rng(0).integers(vocabulary_size, size=(1, min(work.length, _TOKENS)))
    with mapped_model(file) as model:
        if Stage.PREDICT not in work.stages and Stage.CALIBRATE not in work.stages:
            return _estimate_of_score(model, file.embeds, tokens[0], work)
        expected = own_output(model, file.embeds, tokens[0])
        graph, lanes = captured(model, file.embeds, tokens, folder)
        head = head_of(graph, source)
        end = len(graph.operations)
        cut = end if head is None else head.place
        with replaying(graph, folder) as replay:
            seconds = []
            for places in (range(cut), range(cut, end)):
                start = time.perf_counter()
                replay.advance(lanes, places)
                seconds.append((time.perf_counter() - start) / graph.tokens)
    _check_same(rows_of(graph.output, lanes[0]), expected, file.label)

    products = products_in(graph, source, source.keys())
    return Estimate(_seconds_by_stage(_Pace(*seconds), graph, products, work), _needs(graph, products, head, work))


def _estimate_of_score(model: Model, embeds: bool, sample: Tokens, work: Workload) -> Estimate:
    """A score replays nothing, so it must not depend on whether that works."""
    start = time.perf_counter()
    outputs = own_output(model, embeds, sample)
    seconds = _tokens_to_score(work) * (time.perf_counter() - start) / len(sample)
    width = outputs.shape[1]
    needs = Needs(_IDLE_MEMORY + 4 * width * work.length, 0, _disk_to_score(width, work) + work.more_disk)
    return Estimate({Stage.SCORE: seconds}, needs)


def _tokens_to_score(work: Workload) -> int:
    return work.scored_samples * work.length * (1 + work.scored_files)


def _disk_to_score(vocabulary_size: int, work: Workload) -> float:
    """The original's log-probabilities wait on disk, in two bytes each."""
    return 2 * vocabulary_size * work.scored_samples * work.length


def _check_same(replayed: NDArray[np.float32], expected: NDArray[np.float32], label: str) -> None:
    if np.isnan(expected).any() or np.isposinf(expected).any():
        raise ValueError(f"{label} gives NaN or infinity in llama.cpp, so it cannot be run on text")
    if replayed.shape == expected.shape:
        # A token that may never be drawn has a logit of minus infinity.
        columns = np.isfinite(expected).all(0)
        gaps = np.linalg.norm(replayed[:, columns] - expected[:, columns], axis=1)
        if np.median(gaps) <= _TOLERANCE * np.median(expected[:, columns].std(1)) * np.sqrt(columns.sum()):
            return
    raise LlamaCppError(f"fewbits cannot follow how {version()} runs {label}. Go without --text.")


def _seconds_by_stage(pace: _Pace, graph: Graph, products: list[Product], work: Workload) -> dict[Stage, float]:
    observed = work.samples * work.length
    seconds = {
        # Each weight's fork runs through half the layers, on average.
        Stage.PREDICT: _probed_tokens(work) * (pace.layers * (1 + len(products) / 2) + pace.head),
        # Calibration and the score each run the original beside what is quantized.
        Stage.CALIBRATE: observed * (1 + work.rungs) * pace.layers,
        Stage.SCORE: _tokens_to_score(work) * (pace.layers + pace.head),
    }
    if Stage.CALIBRATE in work.stages and work.times_solver:
        seconds[Stage.CALIBRATE] += work.rungs * _seconds_in_solver(graph, products, observed, work)
    return {stage: seconds[stage] for stage in work.stages if stage in seconds}


def _probed_tokens(work: Workload) -> int:
    return probe_count(work.probed_samples, work.length) * min(work.length, PROBE_LENGTH)


def _seconds_in_solver(graph: Graph, products: list[Product], tokens: int, work: Workload) -> float:
    import torch

    from fewbits._engines.precision import running
    from fewbits._engines.solver_time import SolverCounts, seconds_to_solve, time_solver

    counts = SolverCounts()
    for group in groups_of(products):
        first = group[0]
        inputs_by_token = first.outputs.size / first.rows / graph.tokens
        rows = sum(product.rows for product in group)
        counts.add_inputs(first.matrices, first.columns, rows, inputs_by_token / first.matrices)
        counts.add_weight(first.matrices * rows * first.columns, first.columns)
    device = torch.device(work.device or "cpu")
    with running(device):
        pace = time_solver(max((product.columns for product in products), default=1), device)
        return seconds_to_solve(counts, pace, tokens, work.sweeps, device)


def _needs(graph: Graph, products: list[Product], head: Product | None, work: Workload) -> Needs:
    """The weights are mapped, so they take only memory that nothing else wants."""
    in_layers = [product for product in products if product != head]
    end = len(graph.operations) if head is None else head.place
    stretches = [each.places for each in stretches_of(graph, in_layers)]
    largest_stretch = max(_bytes_written(graph, range(each.start, min(each.stop, end))) for each in stretches)
    by_token = largest_stretch / graph.tokens
    carried_by_token = max(_bytes_carried(graph, each.start) for each in stretches) / graph.tokens

    # llama.cpp clears room for a sample's logits, though they are never computed.
    logits = 4 * graph.output.shape[0] * work.length
    memory = _IDLE_MEMORY + max(logits, by_token * work.length)
    disk = _disk_to_score(graph.output.shape[0], work) if Stage.SCORE in work.stages else 0.0
    if Stage.PREDICT in work.stages:
        disk = max(disk, len(products) * _probed_tokens(work) * carried_by_token)
    if Stage.CALIBRATE in work.stages:
        memory += _SOLVER_MEMORY + max((_bytes_to_solve(group, head) for group in groups_of(products)), default=0)
        # The original and each rung have a lane for each sample, and while a snapshot is replaced, two of those.
        carried = (1 + work.rungs) * 3 * carried_by_token
        disk = max(disk, work.samples * work.length * (by_token + carried))
    return Needs(memory, 0, disk + work.more_disk)


def _bytes_written(graph: Graph, places: Collection[int]) -> int:
    results = (graph.operations[place] for place in places)
    return sum(graph.storages[each.result.storage].nbytes for each in results if not each.is_in_place)


def _bytes_carried(graph: Graph, cut: int) -> int:
    """Count what earlier operations have left for later ones."""
    written = {operation.result.storage for operation in graph.operations[:cut]}
    return sum(graph.storages[storage].nbytes for storage in written if graph.is_needed(storage, cut))


def _bytes_to_solve(group: list[Product], head: Product | None) -> float:
    columns = group[0].columns
    values = sum(product.rows for product in group) * columns
    floats = 3 * columns**2 + 6 * BATCH_TOKENS * columns
    floats += _COPIES_OF_WEIGHT * (min(values, HEAD_PART) if group == [head] else values)
    # The codes take at most a byte a value.
    return 4 * floats + values * group[0].matrices

"""Quantizing a GGUF's weights in the order that llama.cpp's graph uses them, on the inputs that they will really get.

Every sample has a lane through the original weights, and for each rung one through those that are already quantized.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import gguf
import numpy as np
import torch

from fewbits._calibration.graph_observing import GraphObserver, SampleInStretch
from fewbits._calibration.input_squares import InputSquares, keep_squares
from fewbits._calibration.rungs import GraphRung, Shared, is_coarse
from fewbits._calibration.solving import Projection, solve, solve_in_parts
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.files.gguf import blocks
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.tensor import Encoding
from fewbits._engines.llama_cpp.branches import Stretch, stretches_of
from fewbits._engines.llama_cpp.graph import Graph
from fewbits._engines.llama_cpp.lanes import Lane
from fewbits._engines.llama_cpp.products import Product, groups_of, head_of, lookups_in, products_in
from fewbits._engines.llama_cpp.replay import Replacement, Replay
from fewbits._engines.llama_cpp.server import report_progress
from fewbits._engines.memory import HEAD_PART, release_freed_memory
from fewbits._engines.precision import low_precision
from fewbits._engines.snapshot import final_progress, finish, read_snapshot, save_snapshot
from fewbits._ops import Quantized
from fewbits._ops.quantized import matrix_from


class GraphCalibration:
    """Takes the original through the graph once, and each rung through every stretch while that is at hand."""

    def __init__(
        self,
        replay: Replay,
        lanes: Sequence[Lane],
        source: Checkpoint,
        rungs: Sequence[GraphRung],
        shared: Shared,
        refinements: int,
    ) -> None:
        self._replay = replay
        self._graph = replay.graph
        self._kept = KeptFiles(shared.original_folder)
        self._original = [dict(lane) for lane in lanes]
        self._rungs = [_RungCalibration(replay, lanes, source, rung, refinements) for rung in rungs]
        self._products = products_in(self._graph, source, {*shared.names, *shared.imatrix_names})
        #: The groups whose inputs are still to be summed for the imatrix.
        self._summed: list[list[Product]] = []
        if final_progress(self._kept) is None:
            self._summed = groups_of(products_in(self._graph, source, set(shared.imatrix_names)))

    def run(self) -> list[dict[str, int]]:
        """Return, for each rung and by stack, how many experts were rounded plainly because no token chose them."""
        unfinished = [rung for rung in self._rungs if rung.has_work_from(rung.cut)]
        groups = self._summed + [group for rung in unfinished for group in rung.groups]
        sizes = {group[0].place: sum(product.weight.size for product in group) for group in groups}

        # The original's snapshot is saved last, so only a rung that is new, or was damaged, can be behind it.
        reached = read_snapshot(self._kept)[0].get("cut", 0)
        if any(rung.cut < reached for rung in unfinished):
            reached = 0
        else:
            _restore_lanes(self._kept, self._original, self._replay)

        for stretch in stretches_of(self._graph, self._products):
            places = stretch.places
            if places.start < reached or not any(place >= places.start for place in sizes):
                continue
            report_progress(sum(sizes[place] for place in sizes if place < places.start), sum(sizes.values()))
            cuts = {place for place in sizes if place in places}
            is_last = not any(place >= places.stop for place in sizes)
            original = self._run_original(stretch, cuts, is_last=is_last)
            self._sum_squares(stretch, original)
            for rung in unfinished:
                if rung.cut <= places.start and rung.has_work_from(places.start):
                    rung.advance(stretch, original, saves=bool(cuts))
            if cuts and not is_last:
                _save_lanes(self._kept, self._original, self._graph, {"cut": places.stop})
        finish(self._kept, {})
        return [rung.unreached for rung in self._rungs]

    def _run_original(self, stretch: Stretch, group_places: set[int], *, is_last: bool) -> list[dict[int, Lane]]:
        """Return each sample's lane at every cut in the stretch that a rung may look at."""
        places = stretch.places
        cuts = {places.start, *group_places}
        if stretch.writer is not None:
            cuts.add(stretch.writer.product.place + 1)
        # After the last weight come the logits, which nothing needs.
        if stretch.stream_after is not None or not is_last:
            cuts.add(places.stop)

        samples: list[dict[int, Lane]] = [{} for _ in self._original]
        reached = places.start
        for cut in sorted(cuts):
            self._replay.advance(self._original, range(reached, cut))
            reached = cut
            for sample, lane in zip(samples, self._original, strict=True):
                sample[cut] = dict(lane)
        return samples

    def _sum_squares(self, stretch: Stretch, original: list[dict[int, Lane]]) -> None:
        squares: dict[str, InputSquares] = {}
        for group in self._summed:
            first = group[0]
            if first.place not in stretch.places:
                continue
            of_group = InputSquares.zeros(first.matrices, first.columns)
            for sample in original:
                inputs = first.inputs_in(sample[first.place])
                matrices = first.matrices_in(sample[first.place])
                for matrix in np.unique(matrices):
                    of_group.add(matrix, inputs[matrices == matrix].astype(np.float32, copy=False))
            squares |= {product.name: of_group for product in group}
        keep_squares(self._kept, stretch.places.start, squares)


class _RungCalibration:
    """One quantized model on its way through the graph. It starts where an earlier run left it."""

    def __init__(
        self, replay: Replay, lanes: Sequence[Lane], source: Checkpoint, rung: GraphRung, refinements: int
    ) -> None:
        self._replay = replay
        self._graph = replay.graph
        self._source = source
        self._encodings = rung.encodings
        self._refinements = refinements
        self._overlay = Overlay(KeptFiles(rung.results))
        self._quantized = [dict(lane) for lane in lanes]
        self._products = products_in(self._graph, source, rung.encodings)
        self._head = head_of(self._graph, source)
        self.groups = groups_of(self._products)

        saved = final_progress(self._overlay.kept) or _restore_lanes(self._overlay.kept, self._quantized, replay)
        #: The place of the next operation.
        self.cut: int = saved.get("cut", 0)
        #: By stack, how many of its experts no token chose.
        self.unreached: dict[str, int] = saved.get("unreached", {})

    def has_work_from(self, place: int) -> bool:
        return any(group[0].place >= place for group in self.groups)

    def advance(self, stretch: Stretch, original: list[dict[int, Lane]], *, saves: bool) -> None:
        """Observe, solve and replace each group of products that share an input."""
        places = stretch.places
        lanes = zip(original, self._quantized, strict=True)
        samples = [SampleInStretch(at_cuts, dict(lane), lane) for at_cuts, lane in lanes]
        observer = GraphObserver(self._graph, stretch, samples)
        with low_precision(torch.get_default_device(), allowed=is_coarse(self._encodings)):
            for group in self.groups:
                if group[0].place not in places:
                    continue
                self._advance_to(group[0].place)
                if group == [self._head]:
                    self._quantize_head(group[0], observer)
                else:
                    self._quantize(group, observer)

        progress = {"cut": places.stop, "unreached": self.unreached}
        if not self.has_work_from(places.stop):
            finish(self._overlay.kept, progress)
        else:
            self._advance_to(places.stop)
            if saves:
                _save_lanes(self._overlay.kept, self._quantized, self._graph, progress)
        release_freed_memory()

    def _quantize(self, group: list[Product], observer: GraphObserver) -> None:
        first = group[0]
        results = {product.name: _Rows(self._source[product.name], self._encodings[product.name]) for product in group}
        for matrix in range(first.matrices):
            projections = [self._projection(product, product.rows_of(matrix)) for product in group]
            observations = observer.observe(group, matrix, repairs=True)
            for projection, quantized in solve(projections, observations, self._refinements):
                results[projection.name].append(quantized)
        if first.choices is not None:
            chosen = np.unique(np.concatenate([np.unique(first.matrices_in(lane)) for lane in self._quantized]))
            if len(chosen) < first.matrices:
                self.unreached |= dict.fromkeys(results, first.matrices - len(chosen))
        for name, rows in results.items():
            self._overlay.put(name, rows.whole(), self._encodings[name])

    def _quantize_head(self, head: Product, observer: GraphObserver) -> None:
        """A tied head is not repaired: it must still embed as it did."""
        is_tied = bool(lookups_in(self._graph, [head.name]))
        step = max(1, HEAD_PART // head.columns)
        parts = (self._projection(head, range(row, min(row + step, head.rows))) for row in range(0, head.rows, step))
        encoding = self._encodings[head.name]
        rows = _Rows(self._source[head.name], encoding)
        for quantized in solve_in_parts(parts, observer.observe([head], 0, repairs=not is_tied), self._refinements):
            rows.append(quantized)
        self._overlay.put(head.name, rows.whole(), encoding)

    def _projection(self, product: Product, rows: range) -> Projection:
        values = self._source[product.name].rows(rows.start, rows.stop).converted(np.float32)
        return Projection(product.name, torch.tensor(values), self._encodings[product.name])

    def _advance_to(self, cut: int) -> None:
        places = range(self.cut, cut)
        replaced = {each.weight: self._replacement(each.name) for each in self._products if each.place in places}
        self._replay.advance(self._quantized, places, replaced)
        self.cut = cut

    def _replacement(self, name: str) -> Replacement:
        """Give ggml the very blocks that the file will hold, so that it rounds their inputs as it will there."""
        tensor = self._overlay.in_place_of(self._source[name])
        encoding = self._encodings[name]
        bounds = tensor.slabs().bounds
        arrays: Iterable[Any]
        if encoding.tensor_scale is None:
            assert tensor.read_codes is not None
            type_name = blocks.TYPE_NAMES[encoding.scheme.format.name]
            arrays = (blocks.to_records(tensor.read_codes(*each)) for each in bounds)
        else:
            # This graph has no place for the tensor scale.
            type_name = "F32"
            arrays = (tensor.rows(*each).converted(np.float32) for each in bounds)
        return Replacement(gguf.GGMLQuantizationType[type_name].value, self._replay.folder.put_all(arrays))


def _save_lanes(kept: KeptFiles, lanes: Sequence[Lane], graph: Graph, progress: dict[str, Any]) -> None:
    # The samples' own inputs are captured again.
    storages = [each for each in lanes[0] if graph.writer_of(each, progress["cut"]) is not None]
    arrays = (lane[storage].mapped() for lane in lanes for storage in storages)
    save_snapshot(kept, progress | {"storages": storages}, arrays)


def _restore_lanes(kept: KeptFiles, lanes: Sequence[Lane], replay: Replay) -> dict[str, Any]:
    """Put the lanes where an earlier run left them, if one did, and return its progress."""
    saved, arrays = read_snapshot(kept)
    entries = ((lane, storage) for lane in lanes for storage in saved.get("storages", ()))
    for array, (lane, storage) in zip(arrays, entries, strict=True):
        lane[storage] = replay.folder.put(array)
    return saved


class _Rows:
    """Gathers a weight's codes as they come, without a second copy."""

    def __init__(self, tensor: Tensor, encoding: Encoding) -> None:
        self._shape = tensor.shape
        self._encoding = encoding
        self._parts: list[Any] = []
        self._filled = 0

    def append(self, quantized: Quantized) -> None:
        if not self._parts:
            self._parts = [np.empty((self._shape[0], *part.shape[1:]), part.dtype) for part in quantized._parts]
        for whole, part in zip(self._parts, quantized._parts, strict=True):
            whole[self._filled : self._filled + len(part)] = part
        self._filled += quantized.shape[0]

    def whole(self) -> Quantized:
        return matrix_from(self._parts, self._shape, self._encoding.scheme, self._encoding.tensor_scale)

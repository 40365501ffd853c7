"""Quantizing a GGUF's weights in the order that llama.cpp's graph uses them, on the inputs that they will really get.

Every sample has two lanes: one through the original weights, and one through those that are already quantized.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import gguf
import numpy as np
import torch

from fewbits._calibration.graph_observing import GraphObserver, SampleInStretch
from fewbits._calibration.solving import Projection, solve, solve_in_parts
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.files.gguf import blocks
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.tensor import Encoding
from fewbits._engines.llama_cpp.branches import Stretch, stretches_of
from fewbits._engines.llama_cpp.lanes import Lane
from fewbits._engines.llama_cpp.products import Product, groups_of, head_of, lookups_in, products_in
from fewbits._engines.llama_cpp.replay import Replacement, Replay
from fewbits._engines.llama_cpp.server import report_progress
from fewbits._engines.memory import HEAD_PART, release_freed_memory
from fewbits._engines.snapshot import read_snapshot, save_snapshot
from fewbits._ops import Quantized
from fewbits._ops.quantized import matrix_from


class GraphCalibration:
    """Its results, and all that a later run needs to go on from the last finished branch, are kept in `overlay`."""

    def __init__(
        self,
        replay: Replay,
        lanes: Sequence[Lane],
        source: Checkpoint,
        encodings: Mapping[str, Encoding],
        refinements: int,
        overlay: Overlay,
    ) -> None:
        self._replay = replay
        self._graph = replay.graph
        self._source = source
        self._encodings = encodings
        self._refinements = refinements
        self._overlay = overlay
        self._original = [dict(lane) for lane in lanes]
        self._quantized = [dict(lane) for lane in lanes]
        self._products = products_in(self._graph, source, encodings)
        self._head = head_of(self._graph, source)
        #: By stack, how many of its experts no token chose.
        self._unreached: dict[str, int] = {}

    def run(self) -> dict[str, int]:
        """Return, by stack, how many experts were rounded plainly because no token chose them."""
        groups = groups_of(self._products)
        sizes = {group[0].place: sum(product.weight.size for product in group) for group in groups}
        reached = self._restore()
        for stretch in stretches_of(self._graph, self._products):
            places = stretch.places
            if places.start < reached or not any(place >= places.start for place in sizes):
                continue
            report_progress(sum(sizes[place] for place in sizes if place < places.start), sum(sizes.values()))
            own_groups = [group for group in groups if group[0].place in places]
            is_last = not any(place >= places.stop for place in sizes)
            self._stretch(stretch, own_groups, is_last=is_last)
            if own_groups:
                self._save(places.stop, with_lanes=not is_last)
                release_freed_memory()
        return self._unreached

    def _stretch(self, stretch: Stretch, groups: list[list[Product]], *, is_last: bool) -> None:
        """Observe, solve and replace each group of products that share an input."""
        places = stretch.places
        cuts = {places.start, *(group[0].place for group in groups)}
        if stretch.writer is not None:
            cuts.add(stretch.writer.product.place + 1)
        # After the last weight come the logits, which nothing needs.
        if stretch.stream_after is not None or not is_last:
            cuts.add(places.stop)

        samples = [SampleInStretch({}, dict(lane), lane) for lane in self._quantized]
        reached = places.start
        for cut in sorted(cuts):
            self._replay.advance(self._original, range(reached, cut))
            reached = cut
            for sample, lane in zip(samples, self._original, strict=True):
                sample.original[cut] = dict(lane)

        observer = GraphObserver(self._graph, stretch, samples)
        reached = places.start
        for group in groups:
            self._advance_quantized(range(reached, group[0].place))
            reached = group[0].place
            if group == [self._head]:
                self._quantize_head(group[0], observer)
            else:
                self._quantize(group, observer)
        if not is_last:
            self._advance_quantized(range(reached, places.stop))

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
                self._unreached |= dict.fromkeys(results, first.matrices - len(chosen))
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

    def _advance_quantized(self, places: range) -> None:
        replaced = {each.weight: self._replacement(each.name) for each in self._products if each.place in places}
        self._replay.advance(self._quantized, places, replaced)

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

    def _save(self, cut: int, *, with_lanes: bool) -> None:
        # The samples' own inputs are captured again.
        written = [each for each in self._original[0] if self._graph.writer_of(each, cut) is not None]
        storages = written if with_lanes else []
        arrays = (lane[storage].mapped() for lane, storage in self._entries(storages))
        save_snapshot(self._overlay.kept, {"cut": cut, "storages": storages, "unreached": self._unreached}, arrays)

    def _restore(self) -> int:
        """Put the lanes where an earlier run left them, and return that cut."""
        saved, arrays = read_snapshot(self._overlay.kept)
        if not saved:
            return 0
        for array, (lane, storage) in zip(arrays, self._entries(saved["storages"]), strict=True):
            lane[storage] = self._replay.folder.put(array)
        self._unreached = saved["unreached"]
        return int(saved["cut"])

    def _entries(self, storages: Sequence[int]) -> Iterator[tuple[Lane, int]]:
        return ((lane, storage) for lane in (*self._original, *self._quantized) for storage in storages)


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

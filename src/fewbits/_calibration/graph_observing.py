"""What a group of products in llama.cpp's graph gets, and what it should give."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fewbits._calibration.repair import Observation
from fewbits._calibration.token_weights import by_stream_size, cap_drift, with_sinks_raised
from fewbits._engines.llama_cpp.branches import Stretch
from fewbits._engines.llama_cpp.graph import Graph
from fewbits._engines.llama_cpp.lanes import Lane, rows_of, values_of
from fewbits._engines.llama_cpp.products import Product, routing_scores
from fewbits._engines.memory import BATCH_TOKENS


class SampleInStretch(NamedTuple):
    """One sample's lanes at the cuts of a stretch. The original model has passed it all, the quantized one not yet."""

    original: dict[int, Lane]
    quantized_at_start: Lane
    quantized: Lane


class GraphObserver:
    def __init__(self, graph: Graph, stretch: Stretch, samples: Sequence[SampleInStretch]) -> None:
        self._graph = graph
        self._stretch = stretch
        self._samples = samples
        self._scores = {product.place: routing_scores(graph, product) for product in stretch.products}
        self._token_weights = [self._weights_of_tokens(sample) for sample in samples]

    def observe(self, group: Sequence[Product], matrix: int, *, repairs: bool) -> Iterator[Observation]:
        """Yield what one matrix of each product gets. The quantized lanes must have reached the group."""
        product = group[0]
        writer = self._stretch.writer
        is_lone_writer = writer is not None and [writer.product] == [*group]
        waiting: list[Observation] = []
        for sample, token_weights in zip(self._samples, self._token_weights, strict=True):
            meets = product.matrices_in(sample.quantized) == matrix
            if not meets.any():
                continue
            inputs = _tensor(product.inputs_in(sample.quantized)[meets])
            weights = _tensor(self._weights_of_inputs(product, sample.quantized, token_weights)[meets])[:, None]
            if not repairs:
                waiting.append(Observation(inputs, weights))
            elif is_lone_writer and token_weights is not None:
                waiting.append(Observation(inputs, weights, wanted_outputs=self._wanted_outputs(sample, weights)))
            else:
                waiting.append(Observation(inputs, weights, _tensor(_original_inputs(product, sample, matrix, meets))))
            if sum(len(each.inputs) for each in waiting) >= BATCH_TOKENS:
                yield _joined(waiting)
                waiting = []
        if waiting:
            yield _joined(waiting)

    def _weights_of_tokens(self, sample: SampleInStretch) -> NDArray[Any] | None:
        places, _, stream_before, stream_after, _ = self._stretch
        at_start = sample.original[places.start]
        if stream_before is None or stream_after is None or stream_before.storage not in at_start:
            return None
        before = _tensor(rows_of(stream_before, at_start))
        after = _tensor(rows_of(stream_after, sample.original[places.stop]))
        weights = with_sinks_raised(by_stream_size(before, after), before)
        return weights[:, 0].cpu().numpy() if len(weights) == self._graph.tokens else None

    def _weights_of_inputs(self, product: Product, lane: Lane, token_weights: NDArray[Any] | None) -> NDArray[Any]:
        weights = None if token_weights is None else product.by_input(token_weights)
        if weights is None:
            weights = np.ones(product.matrices_in(lane).shape, np.float32)
        if (scores := self._scores[product.place]) is not None:
            # An expert's error reaches the stream times its score.
            weights = weights * values_of(scores, lane)[..., 0]
        return weights

    def _wanted_outputs(self, sample: SampleInStretch, token_weights: torch.Tensor) -> torch.Tensor:
        """Ask the branch's writer for its original output, plus what would undo the residual stream's drift."""
        places, _, stream, _, writer = self._stretch
        assert stream is not None and writer is not None
        drift = rows_of(stream, sample.original[places.start]) - rows_of(stream, sample.quantized_at_start)
        correction = _tensor(drift).div_(writer.multiplier)
        cap_drift(correction, token_weights)
        outputs = rows_of(writer.product.outputs, sample.original[writer.product.place + 1])
        return correction.add_(_tensor(outputs))


def _original_inputs(product: Product, sample: SampleInStretch, matrix: int, meets: NDArray[Any]) -> NDArray[Any]:
    original = sample.original[product.place]
    inputs = product.inputs_in(original)
    has_input_for_each_expert = product.choices is not None and product.inputs.shape[1] > 1
    if not has_input_for_each_expert:
        return np.asarray(inputs[meets])
    # The original may have had this expert in another slot. If it chose others, there is nothing to make up for.
    _, tokens, _ = np.nonzero(meets)
    slots = product.matrices_in(original)[0, tokens] == matrix
    own_inputs = product.inputs_in(sample.quantized)[meets]
    is_in_both = slots.any(1, keepdims=True)
    return np.asarray(np.where(is_in_both, inputs[0, tokens, slots.argmax(1)], own_inputs))


def _joined(observations: Sequence[Observation]) -> Observation:
    fields = zip(*observations, strict=True)
    return Observation._make(None if parts[0] is None else torch.cat(parts) for parts in fields)


def _tensor(values: NDArray[Any]) -> torch.Tensor:
    return torch.as_tensor(np.require(values, np.float32, ["W", "C"]), device=torch.get_default_device())

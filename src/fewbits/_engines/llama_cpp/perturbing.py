"""Measuring what an error in each weight does to the model's output, without gradients.

At each weight the original's lane forks, the fork gets that weight's error, and it runs on beside all earlier forks.
So the weights are read once, however many there are.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints import Checkpoint
from fewbits._engines.llama_cpp.branches import stretches_of
from fewbits._engines.llama_cpp.graph import Operand
from fewbits._engines.llama_cpp.lanes import DTYPES, Lane, rows_of, values_of
from fewbits._engines.llama_cpp.process import LlamaCppError
from fewbits._engines.llama_cpp.products import Lookup, Product, head_of, lookups_in, products_in
from fewbits._engines.llama_cpp.replay import Replay
from fewbits._engines.llama_cpp.server import report_progress
from fewbits._engines.llama_cpp.weight_errors import Floats, WeightErrors, read_rows

#: The KL is taken over each position's likeliest tokens. All the logits of every fork would cost as much as its layers.
_LIKELIEST = 64
#: A probe's first tokens have little before them to attend to. One part in this many is left out.
_OPENING = 8


class _Probe:
    """One piece of text: the original's lane, and a fork for each use of a weight so far."""

    def __init__(self, lane: Lane, errors: WeightErrors) -> None:
        self.lane = lane
        self.errors = errors
        self.forks: list[tuple[str, Lane]] = []


def losses_by_weight(
    replay: Replay, lanes: Sequence[Lane], errors: Sequence[WeightErrors], source: Checkpoint, names: Collection[str]
) -> dict[str, float]:
    """Return the mean KL that each weight's error causes alone, or for embeddings one minus their cosine.

    Each lane has its `errors`. A weight that the graph does not use is left out.
    """
    graph = replay.graph
    head = head_of(graph, source)
    if head is None and not graph.embeds:
        raise LlamaCppError(f"fewbits cannot find the head of {source.label} in llama.cpp's graph. Go without --text.")
    end = len(graph.operations) if head is None else head.place
    products = [product for product in products_in(graph, source, names) if product.place < end]
    uses: dict[int, Product | Lookup] = {product.place: product for product in products}
    uses |= {lookup.place: lookup for lookup in lookups_in(graph, names)}
    probes = [_Probe(lane, each) for lane, each in zip(lanes, errors, strict=True)]

    work_left = sum(end - place for place in uses)
    work = work_left
    for stretch in stretches_of(graph, products):
        places = range(stretch.places.start, min(stretch.places.stop, end))
        report_progress(work - work_left, work)
        for probe in probes:
            _pass(replay, probe, places, uses)
        work_left -= sum(len(range(max(place, places.start), places.stop)) for place in uses)

    by_token: dict[str, NDArray[Any]] = defaultdict(lambda: np.zeros((len(probes), graph.tokens)))
    for number, probe in enumerate(probes):
        found = _cosine_losses(graph.output, probe) if head is None else _kl_losses(replay, probe, head, source, names)
        for name, losses in found:
            by_token[name][number] += losses / probe.errors.amplification(name) ** 2
    return _steady_means(by_token)


def _steady_means(by_token: dict[str, NDArray[Any]]) -> dict[str, float]:
    """Average over the tokens, which lie as [probes, positions].

    A few tokens are sensitive to every weight, and would dominate. So each counts at most as an average one.
    """
    if not by_token:
        return {}
    losses = np.stack([each[:, each.shape[1] // _OPENING :].ravel() for each in by_token.values()])
    relative = losses / losses.mean(1, keepdims=True).clip(min=1e-300)
    fragility = relative.mean(0)
    weights = 1 / fragility.clip(min=fragility.mean() or 1)
    # Weighted so, the tokens' fragility has a lower mean. This gives it back.
    correction = fragility.mean() / ((weights @ fragility) or 1)
    return dict(zip(by_token, (losses @ weights * correction).tolist(), strict=True))


def _pass(replay: Replay, probe: _Probe, places: range, uses: dict[int, Product | Lookup]) -> None:
    """Take the original and its forks past these places."""
    graph = replay.graph
    # Forks keep the original's choice of experts. The few choices that an error changes would be all that is measured.
    choices: Lane = {}
    new_forks: list[tuple[int, Lane]] = []
    earlier_forks = [fork for _, fork in probe.forks]
    reached = places.start
    for place in places:
        operation = graph.operations[place]
        is_choice = DTYPES.get(operation.result.type) is np.int32 and not operation.is_in_place
        if place not in uses and not is_choice:
            continue
        replay.advance([probe.lane], range(reached, place))
        before = dict(probe.lane)
        replay.advance([probe.lane], range(place, place + 1))
        reached = place + 1
        storage = operation.result.storage
        if is_choice:
            choices[storage] = probe.lane[storage]
        else:
            use = uses[place]
            outputs = values_of(use.outputs, probe.lane) + _error_in_outputs(use, before, probe.errors)
            fork = probe.lane | {storage: replay.folder.put(outputs)}
            probe.forks.append((use.name, fork))
            new_forks.append((reached, fork))
    replay.advance([probe.lane], range(reached, places.stop))
    replay.advance(earlier_forks, places, given=choices)
    for start, fork in new_forks:
        replay.advance([fork], range(start, places.stop), given=choices)


def _error_in_outputs(use: Product | Lookup, lane: Lane, errors: WeightErrors) -> Floats:
    shape = use.outputs.shape[::-1]
    if isinstance(use, Lookup):
        rows, places = np.unique(values_of(use.indices, lane).ravel(), return_inverse=True)
        return errors.in_rows(use.name, rows.tolist())[places].reshape(shape)
    inputs = use.inputs_in(lane)
    matrices = use.matrices_in(lane)
    error = np.zeros(shape, np.float32)
    for matrix in np.unique(matrices).tolist():
        meets = matrices == matrix
        error[meets] = errors.in_outputs(use.name, use.rows_of(matrix), inputs[meets].astype(np.float32))
    return error


def _cosine_losses(output: Operand, probe: _Probe) -> Iterator[tuple[str, NDArray[Any]]]:
    def directions(lane: Lane) -> NDArray[Any]:
        rows = rows_of(output, lane).astype(np.float64)
        unit: NDArray[Any] = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-30)
        return unit

    original = directions(probe.lane)
    for name, fork in probe.forks:
        yield name, np.square(directions(fork) - original).sum(1) / 2


def _kl_losses(
    replay: Replay, probe: _Probe, head: Product, source: Checkpoint, names: Collection[str]
) -> Iterator[tuple[str, NDArray[Any]]]:
    inputs = rows_of(head.inputs, probe.lane).astype(np.float32)
    logits, slopes = _logits_and_slopes(replay, probe.lane, head)
    likeliest = _likeliest(logits)
    log_probabilities = _log_softmax(np.take_along_axis(logits, likeliest, 1).astype(np.float64))
    slopes = np.take_along_axis(slopes, likeliest, 1)
    rows, places = np.unique(likeliest, return_inverse=True)
    places = places.reshape(likeliest.shape)

    def kl_of(change: Floats) -> NDArray[Any]:
        """`change` is that of the head's outputs, as [positions, likeliest]."""
        changed = _log_softmax(log_probabilities + slopes * change)
        return np.asarray((np.exp(log_probabilities) * (log_probabilities - changed)).sum(1).clip(min=0))

    weights = read_rows(source[head.name], rows.tolist())[places]
    for name, fork in probe.forks:
        yield name, kl_of(np.einsum("tkc,tc->tk", weights, rows_of(head.inputs, fork) - inputs))
    if head.name in names:
        change = probe.errors.in_outputs(head.name, rows.tolist(), inputs)
        yield head.name, kl_of(np.take_along_axis(change, places, 1))


def _logits_and_slopes(replay: Replay, lane: Lane, head: Product) -> tuple[Floats, Floats]:
    """Return the logits, and how fast each follows the head's output. A model may scale them, or cap them."""
    graph = replay.graph
    replay.advance([lane], range(head.place, head.place + 1))
    outputs = values_of(head.outputs, lane)
    step = 0.01 * float(outputs.std()) or 1.0
    shifted = lane | {head.outputs.storage: replay.folder.put(outputs + np.float32(step))}
    replay.advance([lane, shifted], range(head.place + 1, len(graph.operations)))
    # A token that may never be drawn has a logit of minus infinity.
    logits, shifted_logits = (rows_of(graph.output, each).clip(min=-1e9) for each in (lane, shifted))
    return logits, (shifted_logits - logits) / np.float32(step)


def _likeliest(logits: Floats) -> NDArray[np.intp]:
    count = min(_LIKELIEST, logits.shape[1])
    return np.array([np.argpartition(row, -count)[-count:].copy() for row in logits])


def _log_softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shifted = logits - logits.max(1, keepdims=True)
    result: NDArray[Any] = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    return result

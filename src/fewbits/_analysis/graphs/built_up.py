"""The error that has built up in each activation: both models run whole, on every sample."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._analysis.output_errors import Compared, OutputErrors, Place
from fewbits._analysis.samples import compare_named
from fewbits._arrays import as_array
from fewbits._engines.graphs.activations import Activation
from fewbits._engines.graphs.energy import Energies, noise_energy, signal_energy
from fewbits._engines.graphs.graph import Role, RunSettings, Values
from fewbits._engines.graphs.paired_graphs import PairedGraphs
from fewbits._engines.graphs.part import Part
from fewbits._kernels.cpu import num_threads
from fewbits._kernels.cpu.pool import lent_threads
from fewbits._stats import ErrorStats

#: Samples that run at once. A second keeps the cores busy while the first is compared, and more would only take memory.
_AT_ONCE = 2

#: An activation's numbers in the reference and in the actual.
Couple = tuple[NDArray[Any], NDArray[Any]]


class _Outcome(NamedTuple):
    sample: Values
    compared: list[Compared]
    roundings: dict[Activation, ErrorStats]
    misshapen: list[Activation]
    output_signal: Energies
    output_noise: Energies


def place_of(ours: Activation) -> Place:
    return ours.name, 0, None


class BuiltUp:
    def __init__(self) -> None:
        self.errors = OutputErrors()
        #: The actual's activations just before their rounding, against just after it.
        self.roundings: dict[Activation, ErrorStats] = {}
        #: In how many samples an activation's shapes differed.
        self.misshapen: Counter[Activation] = Counter()

    def add(self, outcome: _Outcome) -> None:
        self.errors.add(outcome.compared)
        for ours, stats in outcome.roundings.items():
            self.roundings[ours] = self.roundings[ours] + stats if ours in self.roundings else stats
        self.misshapen.update(outcome.misshapen)


class WholeModels:
    """Both models, made to give all their paired activations."""

    def __init__(self, graphs: PairedGraphs) -> None:
        self._graphs = graphs
        self._at_once = min(_AT_ONCE, num_threads())
        self._unrounded = {ours: name for ours in graphs.pairs if (name := self._unrounded_form(ours))}
        self._judged = {ours: place for place, ours in enumerate(graphs.judged_outputs(graphs.pairs))}
        our_names = [ours.compared_form for ours in graphs.pairs]
        their_names = [theirs.compared_form for theirs in graphs.pairs.values()]
        # The samples that run at once share a runtime's pool, and each brings its own thread.
        threads = num_threads() - self._at_once + 1
        self._reference = Part(graphs.reference, our_names, settings=RunSettings(threads, self._cannot_be_exact()))
        self._actual = Part(graphs.actual, [*their_names, *self._unrounded.values()], settings=RunSettings(threads))

    def couples(self, sample: Values) -> dict[Activation, Couple]:
        our_values, their_values = self._run(sample)
        return {ours: self._couple(ours, our_values, their_values) for ours in self._graphs.pairs}

    def check_repeatable(self, sample: Values) -> None:
        """Refuse a model whose own noise would pass for error. An input may have turned that noise off."""
        graph = self._graphs.reference.graph
        drawing = next((operator for operator in graph.operators if operator.role is Role.RANDOM), None)
        if drawing is None:
            return
        feed, _ = self._graphs.feeds(sample)
        first = self._reference.run(feed)
        second = self._reference.run(feed)
        outputs = [ours.compared_form for ours in self._graphs.pairs if ours.is_output]
        if not all(np.array_equal(first[name], second[name]) for name in outputs):
            raise ValueError(f"{graph.label} draws random numbers ({drawing.type}), so no two runs of it are alike")

    def outcomes(self, samples: Iterable[Values]) -> Iterator[_Outcome]:
        """Compare the samples, and yield the results in their order."""
        running: deque[Future[_Outcome]] = deque()
        with ThreadPoolExecutor(self._at_once) as executor:
            for sample in samples:
                running.append(executor.submit(self._outcome, sample))
                if len(running) > self._at_once:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _cannot_be_exact(self) -> bool:
        """Whether only the actual rounds, from its inputs on. The last bits of the reference then do not matter."""
        if any(tensor.grid is not None for tensor in self._graphs.reference.graph.tensors.values()):
            return False
        tensors = self._graphs.actual.graph.tensors
        inputs = [theirs for theirs in self._graphs.pairs.values() if theirs.producer is None]
        return all(tensors[name].grid is not None for theirs in inputs for name in theirs.used_forms)

    def _unrounded_form(self, ours: Activation) -> str | None:
        """Return the actual's tensor that holds the activation before it is rounded, if there is one."""
        theirs = self._graphs.pairs[ours]
        tensors = self._graphs.actual.graph.tensors
        computed = tensors[theirs.forms[0]]
        # Where a grid's ends do a Relu's work, what they cut off is no error.
        is_clamped = ours.role is Role.CLAMP and theirs.role is not Role.CLAMP
        if is_clamped or not computed.is_real or computed.grid is not None:
            return None
        return None if tensors[theirs.compared_form].grid is None else theirs.forms[0]

    def _run(self, sample: Values) -> tuple[Values, Values]:
        our_feed, their_feed = self._graphs.feeds(sample)
        return self._reference.run(our_feed), self._actual.run(their_feed)

    def _couple(self, ours: Activation, our_values: Values, their_values: Values) -> Couple:
        our_name = ours.compared_form
        their_name = self._graphs.pairs[ours].compared_form
        reference = self._graphs.reference.graph.tensors[our_name].decoded(our_values[our_name])
        actual = self._graphs.actual.graph.tensors[their_name].decoded(their_values[their_name])
        return reference, actual

    def _outcome(self, sample: Values) -> _Outcome:
        our_values, their_values = self._run(sample)
        outcome = _Outcome(sample, [], {}, [], np.zeros(len(self._judged)), np.zeros(len(self._judged)))
        for ours, theirs in self._graphs.pairs.items():
            reference, actual = self._couple(ours, our_values, their_values)
            if reference.shape != actual.shape:
                outcome.misshapen.append(ours)
                continue
            if ours in self._judged:
                outcome.output_signal[self._judged[ours]] = signal_energy(reference)
                outcome.output_noise[self._judged[ours]] = noise_energy(reference, actual)
            if not ours.is_real:
                # A label is right or wrong, however near the wrong one's number is.
                actual = np.asarray(reference == actual, np.float32)
                reference = np.ones_like(actual)
            grid = self._graphs.actual.graph.tensors[theirs.compared_form].grid
            stats = self._compare(ours, reference, actual)
            outcome.compared.append(Compared(place_of(ours), reference.shape, stats, grid.scale if grid else None))
            if ours in self._unrounded:
                outcome.roundings[ours] = self._compare(ours, their_values[self._unrounded[ours]], actual)
        return outcome

    def _compare(self, ours: Activation, first: NDArray[Any], second: NDArray[Any]) -> ErrorStats:
        labels = self._graphs.reference.graph.label, self._graphs.actual.graph.label
        # The other cores are running a model.
        with lent_threads(lambda work: work()):
            return compare_named(as_array(first, ours.name), as_array(second, ours.name), ours.name, labels)

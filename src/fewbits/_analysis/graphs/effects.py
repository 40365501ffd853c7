"""Ranking layers by how far their own error moves the model's output, and finding the cause for the worst.

Each trial runs the rest of the model. So every layer is tried on a few samples, and only the leaders on more.
"""

import math
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from fewbits._analysis.graphs.probes import Probes
from fewbits._engines.graphs.layer_trials import Baseline, Cause, Energies, Layer, Layers, Trial
from fewbits._kernels.cpu import pool
from fewbits._report import Row, finite_or_none

Result = TypeVar("Result")

#: The layers that are tried on more samples, and whose cause is found.
_LEADERS = 6
_SAMPLES_FOR_LEADERS = 4
_MOST_SAMPLES = 32
#: Layers times samples times the values of a sample's activations. A model of ResNet-18's size spends it on one sample.
_BUDGET = 2e8


class TrialCounts(NamedTuple):
    """On how many samples layers are tried."""

    each: int
    leaders: int


def trial_counts(layers: int, values: int, asked: int | None) -> TrialCounts:
    """`values` are those of one sample's activations."""
    each = asked or min(max(1, int(_BUDGET / max(1, layers * values))), _MOST_SAMPLES)
    return TrialCounts(each, max(each, _SAMPLES_FOR_LEADERS))


class Effects:
    def __init__(self, layers: Layers, probes: Probes, progress: Callable[[int, int], object]) -> None:
        self._layers = layers
        self._probes = probes
        self._samples = probes.samples()
        self._progress = progress
        self._counting = threading.Lock()
        self._done = 0
        self._expected = 0
        #: For each layer by its position, a trial on each of the first samples.
        self._trials: dict[int, list[Trial]] = {}
        self._output_signals: dict[int, Energies] = {}
        # These serve several rounds of trials. Any further ones are made when needed, so that they take no memory.
        self._first_baselines = pool.run(partial(Baseline, layers), self._samples[:_SAMPLES_FOR_LEADERS])

    def figures(self, chosen: list[Layer], counts: TrialCounts) -> list[Row]:
        """Return the fields of each layer's row."""
        each = min(counts.each, len(self._samples))
        most = len(self._samples)
        leader_count = min(_LEADERS, len(chosen))
        self._expected = len(chosen) * each + leader_count * most
        self._trials = {layer.position: [] for layer in chosen}
        self._try(chosen, each)
        # More samples may drop a layer from the lead, and so bring in another.
        while unsure := [layer for layer in self._leaders(chosen) if len(self._trials[layer.position]) < most]:
            self._try(unsure, most)
        causes = self._causes(self._leaders(chosen), each)
        return [self._fields(layer) | {"cause": causes.get(layer.position)} for layer in chosen]

    def _try(self, layers: list[Layer], count: int) -> None:
        """Bring layers that have equally many trials up to `count`."""
        numbers = range(len(self._trials[layers[0].position]), count)
        for position, trials in self._on_samples(Baseline.trial, layers, numbers).items():
            self._trials[position] += trials

    def _on_samples(
        self, work: Callable[[Baseline, Layer], Result], layers: list[Layer], numbers: range
    ) -> dict[int, list[Result]]:
        """Return each layer's results on these samples, by its position."""

        def counted(task: tuple[Baseline, Layer]) -> Result:
            result = work(*task)
            with self._counting:
                self._done += 1
                self._progress(self._done, max(self._done, self._expected))
            return result

        results: dict[int, list[Result]] = {layer.position: [] for layer in layers}
        # The early layers take longest, so they start first.
        in_order = sorted(layers, key=lambda layer: layer.position)
        for start in range(0, len(numbers), _SAMPLES_FOR_LEADERS):
            baselines = pool.run(self._baseline, numbers[start : start + _SAMPLES_FOR_LEADERS])
            tasks = [(baseline, layer) for layer in in_order for baseline in baselines]
            for (_, layer), result in zip(tasks, pool.run(counted, tasks), strict=True):
                results[layer.position].append(result)
        return results

    def _baseline(self, number: int) -> Baseline:
        is_kept = number < len(self._first_baselines)
        baseline = self._first_baselines[number] if is_kept else Baseline(self._layers, self._samples[number])
        self._output_signals[number] = baseline.output_signal
        return baseline

    def _leaders(self, layers: list[Layer]) -> list[Layer]:
        effects = {layer.position: self._effect(layer) for layer in layers}
        moving = [layer for layer in layers if effects[layer.position] > 0]
        return sorted(moving, key=lambda layer: -effects[layer.position])[:_LEADERS]

    def _effect(self, layer: Layer) -> float:
        """Return the root mean square of the change in the output that changes most, over that of the output."""
        shares = self._shares([trial.output_noise for trial in self._trials[layer.position]])
        return math.sqrt(shares.max(initial=0))

    def _shares(self, noises: list[Energies]) -> Energies:
        """Pool the outputs' noise on the first samples, as shares of their signal."""
        noise = self._pooled(noises)
        signal = self._pooled(self._output_signals[number] for number in range(len(noises)))
        with np.errstate(all="ignore"):
            return np.where(noise > 0, noise / signal, 0.0)

    def _pooled(self, figures: Iterable[Energies | float]) -> Energies:
        listed = list(figures)
        weights = self._probes.weights(len(listed))
        return np.asarray(sum(weight * figure for weight, figure in zip(weights, listed, strict=True)))

    def _causes(self, leaders: list[Layer], count: int) -> dict[int, str]:
        by_position = self._on_samples(Baseline.rounding_noise, leaders, range(count))
        causes = {}
        for layer in leaders:
            parts = by_position[layer.position]
            whole = self._shares([trial.output_noise for trial in self._trials[layer.position][:count]])
            output = int(whole.argmax())
            shares = {cause: float(self._shares([part[cause] for part in parts])[output]) for cause in parts[0]}
            explained = sum(shares.values())
            if math.isfinite(explained):
                shares[self._other_cause(layer)] = float(whole[output]) - explained
            causes[layer.position] = max(shares, key=shares.__getitem__).value
        return causes

    def _other_cause(self, layer: Layer) -> Cause:
        """Name what is left to blame for the error that the activations' grids do not explain."""
        reference = self._layers.graphs.reference
        constants = [name for operator in layer.reference.operators for name in reference.constants_of(operator)]
        has_weights = any(reference.graph.tensors[name].is_real for name in constants)
        return Cause.WEIGHTS if has_weights else Cause.ARITHMETIC

    def _fields(self, layer: Layer) -> Row:
        trials = self._trials[layer.position]
        signal = self._pooled(trial.signal for trial in trials)
        noise = self._pooled(trial.noise for trial in trials)
        with np.errstate(all="ignore"):
            own_sqnr = float(10 * np.log10(signal / noise))
        fields: Row = {
            "effect": finite_or_none(self._effect(layer)),
            "own_exact": not noise,
            "own_sqnr": finite_or_none(own_sqnr),
            "probes": len(trials),
        }
        if self._layers.graphs.actual.graph.tensors[layer.theirs.compared_form].grid is not None:
            values = self._pooled(trial.values for trial in trials)
            fields["clipped"] = float(self._pooled(trial.clipped_values for trial in trials) / max(1.0, float(values)))
        return fields

"""Ranking layers by how far their own error moves the model's output, and finding the cause for the worst.

Each trial runs the rest of the model. So every layer is tried on a few samples, and only the leaders on more.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from fewbits._analysis.graphs.probes import Probes
from fewbits._engines.graphs.energy import Energies, largest_share
from fewbits._engines.graphs.layer_trials import Baseline, Cause, Layer, Layers, Trial
from fewbits._kernels.cpu import pool
from fewbits._report import Row, finite_or_none

Result = TypeVar("Result")
#: A layer, and the number of a sample to try it on.
_Task = tuple[Layer, int]

#: The layers that are tried on more samples, and whose cause is found.
_LEADERS = 6
_SAMPLES_FOR_LEADERS = 4
_MOST_SAMPLES = 32
#: Each holds all the activations of one sample.
_BASELINES_AT_ONCE = 4
#: Layers times samples times the values of a sample's activations. A model of ResNet-18's size spends it on one sample.
_BUDGET = 2e8


class _Effect(NamedTuple):
    #: Which output changes most.
    output: int
    #: The root mean square of that change, over that of the output.
    size: float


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
        self._first_baselines = pool.run(partial(Baseline, layers), self._samples[:_BASELINES_AT_ONCE])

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
        """Bring each layer's trials up to `count`."""
        tasks = [(layer, number) for layer in layers for number in range(len(self._trials[layer.position]), count)]
        for position, trials in self._run(Baseline.trial, tasks).items():
            self._trials[position] += trials

    def _run(self, work: Callable[[Baseline, Layer], Result], tasks: list[_Task]) -> dict[int, list[Result]]:
        """Return each layer's results in the order of the samples, by its position."""
        baselines: dict[int, Baseline] = {}

        def counted(task: _Task) -> Result:
            layer, number = task
            result = work(baselines[number], layer)
            with self._counting:
                self._done += 1
                self._progress(self._done, max(self._done, self._expected))
            return result

        results: dict[int, list[Result]] = {}
        numbers = sorted({number for _, number in tasks})
        for start in range(0, len(numbers), _BASELINES_AT_ONCE):
            group = numbers[start : start + _BASELINES_AT_ONCE]
            baselines = dict(zip(group, pool.run(self._baseline, group), strict=True))
            ready = [(layer, number) for layer, number in tasks if number in baselines]
            # The early layers take longest, so they start first.
            ready.sort(key=lambda task: (task[0].position, task[1]))
            for (layer, _), result in zip(ready, pool.run(counted, ready), strict=True):
                results.setdefault(layer.position, []).append(result)
        return results

    def _baseline(self, number: int) -> Baseline:
        is_kept = number < len(self._first_baselines)
        baseline = self._first_baselines[number] if is_kept else Baseline(self._layers, self._samples[number])
        self._output_signals[number] = baseline.output_signal
        return baseline

    def _leaders(self, layers: list[Layer]) -> list[Layer]:
        effects = {layer.position: self._effect(layer).size for layer in layers}
        moving = [layer for layer in layers if effects[layer.position] > 0]
        return sorted(moving, key=lambda layer: -effects[layer.position])[:_LEADERS]

    def _effect(self, layer: Layer) -> _Effect:
        trials = self._trials[layer.position]
        noise = self._pooled(trial.output_noise for trial in trials)
        signal = self._pooled(self._output_signals[number] for number in range(len(trials)))
        output, share = largest_share(noise, signal)
        return _Effect(output, math.sqrt(share))

    def _pooled(self, figures: Iterable[Energies | float]) -> Energies:
        """Estimate a sum over all samples from its terms on the first probes."""
        listed = list(figures)
        weights = self._probes.weights(len(listed))
        return np.asarray(sum(weight * figure for weight, figure in zip(weights, listed, strict=True)))

    def _causes(self, leaders: list[Layer], count: int) -> dict[int, str]:
        """Split each layer's effect on the `count` samples that give most of it."""
        telling = {layer.position: self._telling_samples(layer, count) for layer in leaders}
        tasks = [(layer, number) for layer in leaders for number in telling[layer.position]]
        splits = self._run(Baseline.noise_by_cause, tasks)
        return {
            layer.position: self._cause(layer, telling[layer.position], splits[layer.position]).value
            for layer in leaders
        }

    def _telling_samples(self, layer: Layer, count: int) -> list[int]:
        trials = self._trials[layer.position]
        output = self._effect(layer).output
        weights = self._probes.weights(len(trials))
        ranked = sorted(range(len(trials)), key=lambda number: -weights[number] * trials[number].output_noise[output])
        return sorted(ranked[:count])

    def _cause(self, layer: Layer, numbers: list[int], splits: list[dict[Cause, Energies]]) -> Cause:
        trials = self._trials[layer.position]
        output = self._effect(layer).output
        weights = self._probes.weights(len(trials))
        whole = sum(weights[number] * float(trials[number].output_noise[output]) for number in numbers)
        parts: dict[Cause, float] = defaultdict(float)
        for number, split in zip(numbers, splits, strict=True):
            for cause, noise in split.items():
                parts[cause] += weights[number] * float(noise[output])
        explained = sum(parts.values())
        if math.isfinite(explained):
            parts[self._other_cause(layer)] = whole - explained
        return max(parts, key=parts.__getitem__)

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
            "effect": finite_or_none(self._effect(layer).size),
            "own_exact": not noise,
            "own_sqnr": finite_or_none(own_sqnr),
            "probes": len(trials),
        }
        if self._layers.graphs.actual.graph.tensors[layer.theirs.compared_form].grid is not None:
            values = self._pooled(trial.values for trial in trials)
            fields["clipped"] = float(self._pooled(trial.clipped_values for trial in trials) / max(1.0, float(values)))
        return fields

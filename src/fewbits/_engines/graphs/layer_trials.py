"""Trying one layer of the quantized model alone, in the place of the reference's.

A layer is what lies between one paired activation and the paired ones before it. Both versions of it get the
reference's inputs, rounded as the quantized model holds them: that rounding is the earlier layers' doing. The
difference is the layer's own error. It is added to the reference's activation, and the reference runs on from there.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.graphs.activations import Activation, Activations
from fewbits._engines.graphs.energy import Energies, error_of, noise_energy, signal_energy
from fewbits._engines.graphs.graph import Role, RunFailed, Values
from fewbits._engines.graphs.paired_graphs import PairedGraphs
from fewbits._engines.graphs.part import Part


class Cause(StrEnum):
    WEIGHTS = "weights"
    RANGE = "range"
    CLIPPING = "clipping"
    INPUT_RANGE = "input range"
    LOST_RELU = "lost Relu"
    ARITHMETIC = "arithmetic"


class Layer(NamedTuple):
    position: int
    ours: Activation
    theirs: Activation
    reference: Part
    actual: Part


class Trial(NamedTuple):
    """What a layer's own error comes to, on one sample."""

    signal: float
    noise: float
    output_noise: Energies
    values: int
    clipped_values: int


class Layers:
    """Both models, cut at the `paired` activations of the reference."""

    def __init__(self, graphs: PairedGraphs, paired: Iterable[Activation]) -> None:
        self.graphs = graphs
        self.pairs = {ours: graphs.pairs[ours] for ours in paired}
        self.ours_for = {theirs: ours for ours, theirs in self.pairs.items()}
        our_cuts = {name for ours in self.pairs for name in ours.used_forms}
        their_cuts = {name for theirs in self.pairs.values() for name in theirs.used_forms}
        self.all: list[Layer] = []
        for ours, theirs in self.pairs.items():
            reference = Part(graphs.reference, ours.used_forms or ours.forms[:1], our_cuts)
            actual = Part(graphs.actual, theirs.used_forms or theirs.forms[:1], their_cuts)
            self.all.append(Layer(len(self.all), ours, theirs, reference, actual))
        self.judged = graphs.judged_outputs(self.pairs)
        #: After which layer each of the reference's tensors is needed no more.
        self.last_read = {name: layer.position for layer in self.all for name in layer.reference.inputs}
        self.last_read.update({ours.compared_form: len(self.all) for ours in self.judged})


class Baseline:
    """The reference's activations on one sample, against which layers are tried. Any thread may try one."""

    def __init__(self, layers: Layers, sample: Values) -> None:
        self._layers = layers
        self._reference = layers.graphs.reference
        self._actual = layers.graphs.actual
        self._values, self._their_feed = layers.graphs.feeds(sample)
        self._our_feed = dict(self._values)
        for layer in layers.all:
            self._values |= layer.reference.run(self._values)
        self._outputs = [_read(self._reference, ours, self._values) for ours in layers.judged]
        self.output_signal: Energies = np.array([signal_energy(output) for output in self._outputs])

    @np.errstate(all="ignore")
    def trial(self, layer: Layer) -> Trial:
        our_inputs, their_inputs = self._inputs_of(layer)
        expected = _read(self._reference, layer.ours, layer.reference.run(our_inputs))
        found = self._quantized_result(layer, their_inputs)
        tensors = self._actual.graph.tensors
        # Each reader may have a rounding of its own, and the worst counts.
        noise = max(noise_energy(expected, values) for values in found.values())
        clipped = max(np.count_nonzero(error_of(expected, tensors[name].clipped(expected))) for name in found)
        output_noise = self._output_noise(layer, expected, found)
        return Trial(signal_energy(expected), noise, output_noise, expected.size, int(clipped))

    @np.errstate(all="ignore")
    def noise_by_cause(self, layer: Layer) -> dict[Cause, Energies]:
        """Find what the layer would do to the outputs if it only rounded activations, only clipped them, and so on."""
        our_inputs, their_inputs = self._inputs_of(layer)
        expected = _read(self._reference, layer.ours, layer.reference.run(our_inputs))
        versions: dict[Cause, Values] = {Cause.RANGE: {}, Cause.CLIPPING: {}}
        for name in layer.actual.outputs:
            tensor = self._actual.graph.tensors[name]
            clipped = tensor.clipped(expected)
            versions[Cause.RANGE][name] = expected + error_of(clipped, tensor.rounded(clipped))
            if tensor.grid is None:  # Beyond its range, a float overflows.
                clipped = np.where(clipped == expected, expected, expected * np.inf)
            versions[Cause.CLIPPING][name] = clipped
        if rounded_inputs := self._rounded_dynamically(layer, our_inputs):
            result = _read(self._reference, layer.ours, layer.reference.run(our_inputs | rounded_inputs))
            versions[Cause.INPUT_RANGE] = dict.fromkeys(layer.actual.outputs, result)
        if layer.ours.role is Role.CLAMP and layer.theirs.role is not Role.CLAMP and expected.min(initial=0) == 0:
            found = self._quantized_result(layer, their_inputs)
            versions[Cause.LOST_RELU] = {name: expected + np.minimum(values, 0) for name, values in found.items()}
        return {cause: self._output_noise(layer, expected, found) for cause, found in versions.items()}

    def _quantized_result(self, layer: Layer, their_inputs: Values) -> Values:
        tensors = self._actual.graph.tensors
        return {name: tensors[name].decoded(array) for name, array in layer.actual.run(their_inputs).items()}

    def _inputs_of(self, layer: Layer) -> tuple[Values, Values]:
        """Return the same numbers for both versions of the layer, each in the forms that it reads."""
        if layer.ours.producer is None:
            return self._our_feed, self._their_feed
        held = {}
        theirs = {}
        for name in layer.actual.inputs:
            source = self._layers.ours_for[self._actual.of[name]]
            tensor = self._actual.graph.tensors[name]
            values = _read(self._reference, source, self._values, layer.reference.inputs)
            held[source] = tensor.rounded(values)
            theirs[name] = tensor.encoded(held[source])
        ours = {}
        for name in layer.reference.inputs:
            source = self._reference.of[name]
            tensor = self._reference.graph.tensors[name]
            ours[name] = tensor.encoded(held[source]) if source in held else self._values[name]
        return ours, theirs

    def _rounded_dynamically(self, layer: Layer, our_inputs: Values) -> Values:
        """Return those of the reference's inputs that the quantized layer rounds as it runs, so rounded."""
        rounded = {}
        for operator in layer.actual.operators:
            if operator.dynamic_grid is not None and operator.inputs[0] in layer.actual.inputs:
                source = self._layers.ours_for[self._actual.of[operator.inputs[0]]]
                for name in our_inputs.keys() & source.forms:
                    if our_inputs[name].dtype.kind == "f":
                        rounded[name] = operator.dynamic_grid.rounded(our_inputs[name])
        return rounded

    def _output_noise(self, layer: Layer, expected: NDArray[Any], found: Values) -> Energies:
        """Run the rest of the reference, with the layer's activation off by as much as `found` is from `expected`."""
        if all(np.array_equal(expected, values) for values in found.values()):
            return np.zeros(len(self._outputs))
        original = _read(self._reference, layer.ours, self._values)
        moved = {name: _moved(original, expected, values) for name, values in found.items()}
        try:
            changed = self._run_on(layer, moved)
        except RunFailed:  # The error has put an index out of range, or the like.
            return np.full(len(self._outputs), np.inf)
        noise = []
        for ours, output in zip(self._layers.judged, self._outputs, strict=True):
            is_own = ours is layer.ours
            result = moved[layer.theirs.compared_form] if is_own else _read(self._reference, ours, changed)
            noise.append(noise_energy(output, result))
        return np.array(noise)

    def _run_on(self, layer: Layer, moved: Values) -> Values:
        values = dict(self._values)
        changed = set(layer.ours.used_forms)
        for later in self._layers.all[layer.position + 1 :]:
            if changed.isdisjoint(later.reference.inputs):
                continue
            # A residual connection may read the activation unrounded, while a product reads its codes.
            read_forms = [name for name in later.actual.inputs if name in moved]
            for name in set(layer.ours.used_forms).intersection(later.reference.inputs):
                version = moved[read_forms[0] if read_forms else layer.theirs.compared_form]
                values[name] = self._reference.graph.tensors[name].encoded(version)
            values |= later.reference.run(values)
            changed.update(later.reference.outputs)
            for name in later.reference.inputs:
                if self._layers.last_read[name] == later.position:
                    del values[name]
        return values


def _read(side: Activations, activation: Activation, values: Values, preferred: Iterable[str] = ()) -> NDArray[Any]:
    """Return an activation's numbers, from one of the `preferred` tensors if it has such a form."""
    name = next((name for name in preferred if name in activation.forms), activation.compared_form)
    return side.graph.tensors[name].decoded(values[name])


def _moved(original: NDArray[Any], expected: NDArray[Any], found: NDArray[Any]) -> NDArray[Any]:
    """The result stays within what either model gives, so that a variance, say, cannot turn negative."""
    low = min(original.min(initial=np.inf), found.min(initial=np.inf))
    high = max(original.max(initial=-np.inf), found.max(initial=-np.inf))
    return np.asarray(np.clip(original + error_of(expected, found), low, high))

"""A part of a graph, cut out to be run by itself."""

import threading
from collections.abc import Container

from fewbits._engines.graphs.activations import Activations
from fewbits._engines.graphs.graph import Run, RunSettings, Values, operators_behind


class Part:
    """The operators that compute `outputs` from the `known` tensors and the model's inputs."""

    def __init__(
        self,
        activations: Activations,
        outputs: list[str],
        known: Container[str] = (),
        settings: RunSettings | None = None,
    ) -> None:
        found = operators_behind(outputs, activations.producers, known)
        self.operators = sorted(found, key=activations.positions.__getitem__)
        computed = {name for operator in found for name in operator.outputs}
        read = [name for operator in self.operators for name in operator.inputs]
        needed = dict.fromkeys([*read, *outputs])
        self.inputs = [name for name in needed if name in activations.of and name not in computed]
        self.outputs = outputs
        self._graph = activations.graph
        self._settings = settings or RunSettings()
        self._run: Run | None = None
        self._compiling = threading.Lock()

    def run(self, values: Values) -> Values:
        """Return the outputs. `values` may hold more than the inputs."""
        with self._compiling:
            if self._run is None:
                self._run = self._graph.compiled(self.operators, self.inputs, self.outputs, self._settings)
        return self._run({name: values[name] for name in self.inputs})

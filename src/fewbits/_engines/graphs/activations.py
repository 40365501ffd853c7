"""A graph's activations. A quantized graph holds each in several forms: as computed, as codes, and dequantized."""

import math
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from fewbits._engines.graphs.graph import Graph, Operator, Role, operators_behind, producers_in


@dataclass(eq=False)
class Activation:
    #: The tensor that was computed, and then those that were converted from it.
    forms: list[str]
    #: None for an input of the model.
    producer: Operator | None
    #: The forms that the model computes with or returns.
    used_forms: list[str] = field(default_factory=list)
    #: The form that stands for it in a comparison.
    compared_form: str = ""
    name: str = ""
    is_output: bool = False
    is_real: bool = False
    #: The nearest real activations and inputs that it is computed from.
    sources: frozenset["Activation"] = frozenset()
    #: The operator that does the work between those and it. For a scaled integer product, that is the product.
    operator: Operator | None = None
    #: The activations that have it among their sources.
    readers: list["Activation"] = field(default_factory=list)

    @property
    def kind(self) -> str | None:
        return None if self.operator is None else self.operator.kind

    @property
    def role(self) -> Role | None:
        return None if self.operator is None else self.operator.role


class Activations:
    """Those that depend on a graph's inputs, and that its outputs depend on."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = producers_in(graph.operators)
        self.positions = {operator: position for position, operator in enumerate(graph.operators)}
        #: The activation that each tensor is a form of.
        self.of: dict[str, Activation] = {}
        self._find_forms()
        #: In the order in which they are computed.
        self.all = list(dict.fromkeys(self.of.values()))
        for activation in self.all:
            self._choose_form(activation)
            self._link(activation)

    def weight_of(self, activation: Activation) -> str | None:
        """Return the largest constant that the activation's operator reads, if that is a matrix or a kernel."""
        if activation.operator is None:
            return None
        constants = [self._unconverted(name) for name in activation.operator.inputs]
        shapes = {name: self.graph.constants[name] for name in constants if name in self.graph.constants}
        matrices = [name for name, shape in shapes.items() if len(shape) > 1]
        if activation.role is not Role.PRODUCT:
            # A bias or a gain may have further axes of length 1.
            matrices = [name for name in matrices if max(shapes[name]) < math.prod(shapes[name])]
        return max(matrices, key=lambda name: math.prod(shapes[name]), default=None)

    def weight_values(self, activation: Activation) -> NDArray[Any] | None:
        name = self.weight_of(activation)
        return None if name is None else self.graph.stored_values(name)

    def constants_of(self, operator: Operator) -> list[str]:
        return [self._unconverted(name) for name in operator.inputs if name not in self.of]

    def _unconverted(self, name: str) -> str:
        while (operator := self.producers.get(name)) is not None and operator.role is Role.CONVERSION:
            name = operator.inputs[0]
        return name

    def _find_forms(self) -> None:
        for port in self.graph.inputs:
            self.of[port.tensor] = Activation([port.tensor], None)
        outputs = [port.tensor for port in self.graph.outputs]
        needed = operators_behind(outputs, self.producers)
        used = []
        for operator in self.graph.operators:
            variables = [name for name in operator.inputs if name in self.of]
            if operator not in needed or not variables:
                continue
            if operator.role is Role.CONVERSION and variables == [operator.inputs[0]]:
                activation = self.of[operator.inputs[0]]
                activation.forms.append(operator.outputs[0])
                self.of[operator.outputs[0]] = activation
            else:
                used += variables
                self.of.update({name: Activation([name], operator) for name in operator.outputs})
        # An output comes first, so that it is the form that is compared.
        for name in dict.fromkeys([*outputs, *used]):
            if name in self.of:
                self.of[name].used_forms.append(name)
                self.of[name].is_output |= name in outputs

    def _choose_form(self, activation: Activation) -> None:
        tensors = self.graph.tensors
        forms = activation.used_forms or activation.forms[:1]
        if activation.is_output:
            activation.compared_form = forms[0]
            activation.name = forms[0]
        else:
            activation.compared_form = next((name for name in forms if tensors[name].grid is not None), forms[0])
            activation.name = activation.forms[0]
        activation.is_real = bool(activation.used_forms) and all(tensors[name].is_real for name in forms)

    def _link(self, activation: Activation) -> None:
        producer = activation.producer
        activation.operator = producer
        if producer is None or producer.role is Role.SHAPE:
            return
        for operand in (self.of[name] for name in producer.inputs if name in self.of):
            if operand.is_real or operand.producer is None:
                activation.sources |= {operand}
            else:
                activation.sources |= operand.sources
                if operand.role is Role.PRODUCT:
                    activation.operator = operand.operator
        if activation.is_real:
            for source in activation.sources:
                source.readers.append(activation)

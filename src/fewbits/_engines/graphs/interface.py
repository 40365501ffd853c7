"""Pairing two models' inputs and outputs. Models that differ there are not two versions of one."""

from typing import Any, NamedTuple

import numpy as np

from fewbits._engines.graphs.graph import Graph, Port

Shape = tuple[int | None, ...]


class Input(NamedTuple):
    """What both models take for one input."""

    name: str
    #: The reference's tensor, whose name users may give too.
    tensor: str
    dtype: np.dtype[Any]
    shape: Shape | None

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {shape_in_words(self.shape)}"


def shape_in_words(shape: Shape | None) -> str:
    if shape is None:
        return "of any shape"
    return f"[{', '.join('?' if length is None else str(length) for length in shape)}]"


def fits(shape: Shape | None, other: Shape | None) -> bool:
    if shape is None or other is None:
        return True
    if len(shape) != len(other):
        return False
    return all(None in lengths or lengths[0] == lengths[1] for lengths in zip(shape, other, strict=True))


def paired_ports(ours: list[Port], theirs: list[Port]) -> dict[Port, Port]:
    """Pair by name. What is left pairs by position, if it is equally many."""
    pairs: dict[Port, Port] = {}
    for field in ("name", "tensor"):
        free = {getattr(port, field): port for port in theirs if port not in pairs.values()}
        pairs |= {port: free[name] for port in ours if port not in pairs and (name := getattr(port, field)) in free}
    our_rest = [port for port in ours if port not in pairs]
    their_rest = [port for port in theirs if port not in pairs.values()]
    if len(our_rest) == len(their_rest):
        pairs.update(zip(our_rest, their_rest, strict=True))
    return {port: pairs[port] for port in ours if port in pairs}


def common_inputs(reference: Graph, actual: Graph) -> list[Input]:
    """Return what to feed both models, or refuse them."""
    pairs = paired_ports(reference.inputs, actual.inputs)
    our_inputs = {port: _input(reference, port) for port in reference.inputs}
    their_inputs = {port: _input(actual, port) for port in actual.inputs}
    couples = [(our_inputs[ours], their_inputs[theirs]) for ours, theirs in pairs.items()]
    are_all_paired = len(pairs) == len(our_inputs) == len(their_inputs)
    if not are_all_paired or not all(_take_the_same(*couple) for couple in couples):
        our_words = "; ".join(map(str, our_inputs.values()))
        their_words = "; ".join(map(str, their_inputs.values()))
        raise unrelated(reference, actual, f"one takes {our_words}, and the other {their_words}")
    return [ours._replace(shape=_narrower(ours.shape, theirs.shape)) for ours, theirs in couples]


def common_outputs(reference: Graph, actual: Graph) -> dict[Port, Port]:
    pairs = paired_ports(reference.outputs, actual.outputs)
    if not pairs or not all(fits(ours.shape, theirs.shape) for ours, theirs in pairs.items()):
        raise unrelated(reference, actual, f"one gives {_outputs(reference)}, and the other {_outputs(actual)}")
    return pairs


def unrelated(reference: Graph, actual: Graph, evidence: str) -> ValueError:
    return ValueError(f"{reference.label} and {actual.label} are unrelated models: {evidence}")


def _input(graph: Graph, port: Port) -> Input:
    tensor = graph.tensors.get(port.tensor)
    if tensor is None or tensor.dtype is None:
        raise ValueError(f"the input {port.name} of {graph.label} is no array of numbers, so fewbits cannot feed it")
    # Real numbers are given, and quantized here for a model that takes codes.
    dtype = np.dtype(np.float32) if tensor.holds_codes else tensor.dtype
    return Input(port.name, port.tensor, dtype, port.shape)


def _take_the_same(ours: Input, theirs: Input) -> bool:
    return ours.dtype.kind == theirs.dtype.kind and fits(ours.shape, theirs.shape)


def _narrower(shape: Shape | None, other: Shape | None) -> Shape | None:
    if shape is None or other is None:
        return other if shape is None else shape
    return tuple(second if first is None else first for first, second in zip(shape, other, strict=True))


def _outputs(graph: Graph) -> str:
    return "; ".join(f"{port.name} {shape_in_words(port.shape)}" for port in graph.outputs)

"""Each layer's weight against its quantized version, and whether the two models have anything in common."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fewbits._analysis.graphs.built_up import Couple
from fewbits._analysis.samples import compare_named
from fewbits._arrays import as_array
from fewbits._engines.graphs.activations import Activation
from fewbits._engines.graphs.interface import unrelated
from fewbits._engines.graphs.likeness import FEWEST_VALUES, are_alike, are_like_weights, corner_of, turned_like
from fewbits._engines.graphs.matching import steps_to
from fewbits._engines.graphs.paired_graphs import PairedGraphs
from fewbits._stats import ErrorStats


class Weight(NamedTuple):
    name: str
    #: None if the actual's cannot be read, or has had a norm folded into it.
    stats: ErrorStats | None = None
    is_alike: bool = False


def compare_weights(graphs: PairedGraphs) -> dict[Activation, Weight]:
    """Compare the weight of each layer that has just one."""
    labels = graphs.reference.graph.label, graphs.actual.graph.label
    their_pairs = set(graphs.pairs.values())
    weights = {}
    for ours, theirs in graphs.pairs.items():
        our_steps = steps_to(ours, graphs.pairs)
        their_steps = steps_to(theirs, their_pairs)
        our_holders = {step: name for step in our_steps if (name := graphs.reference.weight_of(step))}
        their_holders = [step for step in their_steps if graphs.actual.weight_of(step)]
        if len(our_holders) != 1:
            continue
        [(holder, name)] = our_holders.items()
        weights[ours] = Weight(name)
        original = graphs.reference.weight_values(holder)
        quantized = graphs.actual.weight_values(their_holders[0]) if len(their_holders) == 1 else None
        if original is None or quantized is None:
            continue
        # For one type of operator, a square weight that is transposed is a fault.
        turned = turned_like(original, quantized, may_turn=_type_of(holder) != _type_of(their_holders[0]))
        if turned is None:
            continue
        stats = None
        if _scalings(our_steps) == _scalings(their_steps):
            stats = compare_named(as_array(original, name), as_array(turned, name), name, labels)
        weights[ours] = Weight(name, stats, are_like_weights(corner_of(original), corner_of(turned)))
    return weights


def check_related(
    graphs: PairedGraphs, weights: Mapping[Activation, Weight], run: Callable[[], Mapping[Activation, Couple]]
) -> None:
    """Refuse two models, unless one weight is alike in both, or else what one weight gives when both `run`."""
    if any(weight.is_alike for weight in weights.values()):
        return
    reference = graphs.reference
    originals = (reference.weight_values(ours) for ours in reference.all)
    if not any(original is not None and original.size >= FEWEST_VALUES for original in originals):
        return
    for ours, (original, found) in run().items():
        has_weight = any(map(reference.weight_of, steps_to(ours, graphs.pairs)))
        if has_weight and original.shape == found.shape and are_alike(original, found):
            return
    raise unrelated(reference.graph, graphs.actual.graph, "no layer has like weights, or gives like values, in both")


def _type_of(activation: Activation) -> str | None:
    return None if activation.operator is None else activation.operator.type


def _scalings(steps: list[Activation]) -> int:
    return sum(step.kind in ("BatchNormalization", "Mul", "MUL") for step in steps)

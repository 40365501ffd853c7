"""What a report on two graphs lists besides figures: operators and layers, the data flow, and what was left out."""

from typing import Any

from fewbits._analysis.differences.difference import Difference
from fewbits._analysis.graphs.built_up import BuiltUp
from fewbits._analysis.pairing import Pairing
from fewbits._checkpoints.selection import modules_above, reason_to_leave_out
from fewbits._engines.graphs.activations import Activation
from fewbits._engines.graphs.graph import Port, Role
from fewbits._engines.graphs.layer_names import layer_names
from fewbits._engines.graphs.matching import nearest_among, steps_to
from fewbits._engines.graphs.paired_graphs import PairedGraphs
from fewbits._report import Row
from fewbits._report.gaps import DIFFERS, NOT_COMPARED
from fewbits._words import counted

# These fail no gate, since their error shows in the tensors after them.
NO_PARTNER_IN_ACTUAL = "no partner in the actual"
NO_PARTNER_IN_REFERENCE = "no partner in the reference"
OTHER_SHAPE = "another shape in the actual"

_MOST_OPERATORS = 3


class Listing:
    def __init__(self, graphs: PairedGraphs, pairing: Pairing) -> None:
        self.graphs = graphs
        self._pairing = pairing
        self._layers = layer_names(graphs.reference) | layer_names(graphs.actual)
        self._order = {ours: place for place, ours in enumerate(graphs.reference.all)}
        #: For each pair, the reference's activations that lead up to it without a partner, and then itself.
        self._steps = {ours: sorted(steps_to(ours, graphs.pairs), key=self._order.__getitem__) for ours in graphs.pairs}
        #: What the model's signature calls each output.
        self.output_names = {
            graphs.reference.of[port.tensor]: port.name for port in graphs.outputs if port.tensor in graphs.reference.of
        }
        self._reasons = {ours: self._why_left_out(ours) for ours in graphs.pairs if self._is_worth_a_row(ours)}
        #: The reference's activations that get a row.
        self.chosen = [ours for ours, reason in self._reasons.items() if reason is None]

    def description(self, activation: Activation) -> Row:
        """Name the operators and the layer. Where several are fused, the layer is the product's."""
        steps = self._steps.get(activation, [activation])
        types = [step.operator.type for step in steps if step.operator is not None] or ["input"]
        if len(types) > _MOST_OPERATORS:
            # The actual's fused operator, such as Attention, says more than a long list.
            fused = self.graphs.pairs[activation].operator
            types = types[-1:] if fused is None else [fused.type]
        main = next((step for step in reversed(steps) if step.role is Role.PRODUCT), activation)
        return {"operator": "+".join(types), "layer": self._layers[main]}

    def flow(self) -> dict[str, Any]:
        places = {ours: place for place, ours in enumerate(self.graphs.pairs)}
        nodes = [{"name": ours.name, "call": 0} for ours in places]
        edges = [[places[source], places[ours]] for ours in places for source in nearest_among(ours, places)]
        return {"nodes": nodes, "edges": sorted(edges)}

    def skipped(self, built_up: BuiltUp) -> list[Row]:
        graphs = self.graphs
        entries = [self._entry(ours, reason) for ours, reason in self._reasons.items() if reason is not None]
        entries += [self._entry(ours, OTHER_SHAPE) | {"samples": count} for ours, count in built_up.misshapen.items()]
        hosts = {step: ours for ours, steps in reversed(self._steps.items()) for step in steps}
        for ours in graphs.reference.all:
            if ours.is_real and ours not in graphs.pairs:
                host = {"into": hosts[ours].name} if ours in hosts else {}
                entries.append(self._entry(ours, NO_PARTNER_IN_ACTUAL) | host)
        paired = set(graphs.pairs.values())
        unpaired = [theirs for theirs in graphs.actual.all if theirs.is_real and theirs not in paired]
        return entries + [self._entry(theirs, NO_PARTNER_IN_REFERENCE) for theirs in unpaired]

    def differences(self, built_up: BuiltUp) -> list[Row]:
        """List the outputs, and the other graphs in the files, that no row vouches for."""
        found = [
            difference for port in self.graphs.reference.graph.outputs if (difference := self._gap(port, built_up))
        ]
        for name in self.graphs.reference.graph.other_signatures:
            found.append(Difference(name, NOT_COMPARED, "it is another signature of the file, and only the first runs"))
        return [difference.entry(self._pairing.exclude) for difference in found]

    def _gap(self, port: Port, built_up: BuiltUp) -> Difference | None:
        ours = self.graphs.reference.of.get(port.tensor)
        if port not in self.graphs.outputs:
            return Difference(port.name, DIFFERS, "the actual lacks this output")
        if ours is None or ours not in self.graphs.pairs:
            return Difference(port.name, NOT_COMPARED, "this output is a constant, or no array of numbers")
        if count := built_up.misshapen[ours]:
            return Difference(port.name, DIFFERS, f"this output has another shape in {counted(count, 'sample')}")
        return None

    def _is_worth_a_row(self, ours: Activation) -> bool:
        """An input has error only where the actual rounds it."""
        if ours.producer is not None:
            return True
        theirs = self.graphs.pairs[ours]
        their_tensor = self.graphs.actual.graph.tensors[theirs.compared_form]
        our_tensor = self.graphs.reference.graph.tensors[ours.compared_form]
        return theirs.is_real and (their_tensor.grid is not None or their_tensor.dtype != our_tensor.dtype)

    def _why_left_out(self, ours: Activation) -> str | None:
        layer = self.description(ours)["layer"]
        aliases = [layer, *modules_above(layer), self.output_names.get(ours, ours.name)]
        return reason_to_leave_out(ours.name, self._pairing.include, self._pairing.exclude, aliases)

    def _entry(self, activation: Activation, reason: str) -> Row:
        return {"name": activation.name, "reason": reason, **self.description(activation)}

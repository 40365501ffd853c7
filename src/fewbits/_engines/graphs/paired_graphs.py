"""Two versions of one model, with their activations paired."""

from collections.abc import Iterable, Mapping

from fewbits._engines.graphs.activations import Activation, Activations
from fewbits._engines.graphs.graph import Graph, Values
from fewbits._engines.graphs.interface import common_inputs, common_outputs, paired_ports
from fewbits._engines.graphs.matching import Partners, match, nearest_among


class PairedGraphs:
    """`names` pairs tensors of the reference with the actual's, whatever the graphs suggest."""

    def __init__(self, reference: Graph, actual: Graph, names: Mapping[str, str]) -> None:
        self.inputs = common_inputs(reference, actual)
        self.outputs = common_outputs(reference, actual)
        self.reference = Activations(reference)
        self.actual = Activations(actual)
        self._input_names = {
            ours.tensor: theirs.tensor for ours, theirs in paired_ports(reference.inputs, actual.inputs).items()
        }
        partners = match(self.reference, self.actual, self._certain_partners(names))
        theirs_for = {ours: theirs for theirs, ours in partners.items()}
        #: From the reference's activations, in their order, to the actual's.
        self.pairs = {ours: theirs_for[ours] for ours in self.reference.all if ours in theirs_for}

    def feeds(self, sample: Values) -> tuple[Values, Values]:
        """Return a sample as the reference takes it, and as the actual does."""
        ours = {name: self.reference.graph.tensors[name].encoded(values) for name, values in sample.items()}
        theirs = {}
        for name, values in sample.items():
            partner = self._input_names[name]
            theirs[partner] = self.actual.graph.tensors[partner].encoded(values)
        return ours, theirs

    def judged_outputs(self, paired: Iterable[Activation]) -> list[Activation]:
        """List the outputs. For labels, and any that is not `paired`, list the floats that it comes from."""
        real = {ours: None for ours in paired if ours.is_real}
        judged: set[Activation] = set()
        for ours in self.reference.all:
            if ours.is_output:
                judged |= {ours} if ours in real else nearest_among(ours, real)
        return [ours for ours in real if ours in judged]

    def _certain_partners(self, names: Mapping[str, str]) -> Partners:
        tensors = dict(self._input_names)
        for our_port, their_port in self.outputs.items():
            if _can_be_read(self.reference, our_port.tensor) and _can_be_read(self.actual, their_port.tensor):
                tensors[our_port.tensor] = their_port.tensor
        for our_name, their_name in names.items():
            for side, name in ((self.reference, our_name), (self.actual, their_name)):
                if name not in side.of or not side.of[name].is_real:
                    raise ValueError(f"names gives {name!r}, but {side.graph.label} computes no such tensor of floats")
            tensors[our_name] = their_name
        partners: dict[Activation, Activation] = {}
        for our_name, their_name in tensors.items():
            ours = self.reference.of[our_name]
            theirs = self.actual.of[their_name]
            if theirs not in partners and ours not in partners.values():
                partners[theirs] = ours
        return partners


def _can_be_read(side: Activations, name: str) -> bool:
    return name in side.of and side.graph.tensors[name].dtype is not None

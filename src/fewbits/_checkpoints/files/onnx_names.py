"""The names in an ONNX model, and the modules that they tell of."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

from fewbits._architectures.exported_names import module_of, scope_in, telling_name
from fewbits._checkpoints.tensor import Use

#: Where torch's exporter lists the modules around a node, from the whole model inwards, and then the node's name.
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
#: These only change a weight's form, on its way to the operator that computes with it.
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Transpose", "Reshape", "Unsqueeze")
#: The limit ends the search in a damaged graph, whose nodes may form a circle.
_MOST_CONVERSIONS = 8


def as_text(name: str | bytes) -> str:
    """protobuf hands over bytes where they are not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def scope_of(node: Any) -> str:
    for entry in node.metadata_props:
        if entry.key == _NAME_SCOPES:
            return str(next(reversed(re.findall(r"'([^']*)',", as_text(entry.value))), ""))
    return scope_in(as_text(node.name))


class _Readers:
    """The nodes that read each tensor's values, by their positions."""

    def __init__(self, nodes: list[Any]) -> None:
        self._nodes = nodes
        self._positions: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(nodes):
            if node.op_type not in ("Shape", "Size"):
                for name in node.input:
                    self._positions[as_text(name)].append(position)

    def next_after(self, position: int) -> int | None:
        """Find the first reader of a node's result. Later nodes go first, since subgraphs may share a name."""
        outputs = self._nodes[position].output
        readers = self._positions[as_text(outputs[0])] if outputs else []
        return min(readers, key=lambda reader: (reader <= position, reader), default=None)

    def first_to_compute_with(self, weight: str) -> int | None:
        position = next(iter(self._positions[as_text(weight)]), None)
        for _ in range(_MOST_CONVERSIONS):
            if position is None or self._nodes[position].op_type not in _CONVERSIONS:
                break
            position = self.next_after(position)
        return position


def uses_of(weights: Mapping[str, str], nodes: list[Any]) -> dict[str, Use]:
    """Find each weight's operator and layer. `weights` maps their names in the graph to their own."""
    readers = _Readers(nodes)

    @cache
    def layer_at(position: int) -> str:
        node = nodes[position]
        inputs = list(node.input)
        following = readers.next_after(position)
        # An export renames a linear layer's transposed weight, but not the bias that is added next.
        if following is not None and nodes[following].op_type == "Add":
            inputs += nodes[following].input
        modules = (module_of(weights[name]) for name in inputs if name in weights)
        module = scope_of(node) or next(filter(None, modules), "")
        return module or telling_name(as_text(node.name), as_text(node.op_type)) or f"operator {position}"

    uses = {}
    for weight, own_name in weights.items():
        position = readers.first_to_compute_with(weight)
        if position is not None:
            uses[weight] = Use(as_text(nodes[position].op_type), module_of(own_name) or layer_at(position))
    return uses

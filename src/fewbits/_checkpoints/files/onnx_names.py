"""The names in an ONNX model, and the modules that they tell of."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from fewbits._architectures.exported_names import module_of, scope_in, telling_name
from fewbits._checkpoints.tensor import Use

#: Where torch's exporter lists the modules around a node, from the whole model inwards, and then the node's name.
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"
#: A weight may pass through these on its way to the operator that computes with it.
_PASSING_ON = ("QuantizeLinear", "DequantizeLinear", "Cast", "Identity", "Transpose")
_LONGEST_WAY = 8


def as_text(name: str | bytes) -> str:
    """protobuf hands over bytes where they are not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def scope_of(node: Any) -> str:
    for entry in node.metadata_props:
        if entry.key == _NAME_SCOPES:
            return str(next(reversed(re.findall(r"'([^']*)',", as_text(entry.value))), ""))
    return scope_in(as_text(node.name))


def uses_of(weights: Mapping[str, str], nodes: list[Any]) -> dict[str, Use]:
    """Find the first operator that computes with each weight. `weights` maps their names in the graph to their own."""
    readers = _readers_in(nodes)
    uses = {}
    for weight in weights:
        position = _first_reader(weight, nodes, readers)
        if position is None:
            continue
        node = nodes[position]
        operator = as_text(node.op_type)
        # An export renames a linear layer's transposed weight, but not the bias that is added next.
        following = [nodes[later] for name in node.output for later in readers[name]]
        holders = [node, *(later for later in following if later.op_type == "Add")]
        parameters = (module_of(weights[name]) for holder in holders for name in holder.input if name in weights)
        module = module_of(weights[weight]) or scope_of(node) or next(filter(None, parameters), "")
        uses[weight] = Use(operator, module or telling_name(as_text(node.name), operator) or f"operator {position}")
    return uses


def _readers_in(nodes: list[Any]) -> dict[str, list[int]]:
    """List the positions of the nodes that read each tensor."""
    readers = defaultdict(list)
    for position, node in enumerate(nodes):
        for name in node.input:
            readers[name].append(position)
    return readers


def _first_reader(name: str, nodes: list[Any], readers: dict[str, list[int]]) -> int | None:
    # The bound ends the walk in a damaged graph whose nodes form a circle.
    for _ in range(_LONGEST_WAY):
        if not readers[name]:
            return None
        position = readers[name][0]
        node = nodes[position]
        if node.op_type not in _PASSING_ON or not node.output:
            return position
        name = node.output[0]
    return None

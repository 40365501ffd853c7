"""The names in an ONNX model, and the modules that they tell of."""

import re
from typing import Any

from fewbits._architectures.exported_names import scope_in

#: Where torch's exporter lists the modules around a node, from the whole model inwards, and then the node's name.
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"


def as_text(name: str | bytes) -> str:
    """protobuf hands over bytes where they are not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def scope_of(node: Any) -> str:
    for entry in node.metadata_props:
        if entry.key == _NAME_SCOPES:
            return str(next(reversed(re.findall(r"'([^']*)',", entry.value)), ""))
    return scope_in(node.name)

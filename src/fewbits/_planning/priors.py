"""How much a tensor's relative error usually costs, for plans that have no text to measure that on."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from fewbits._architectures import Architecture, Role
from fewbits._architectures.gguf_draft_layers import gguf_draft_layers

#: KL over relative squared error, as a multiple of that of a layer's up projection. docs/plans.md gives the method.
_OF_ATTENTION = {"q": 0.6, "k": 0.5, "v": 2.3, "qkv": 3.4, "o": 0.4}
_OF_MLP = {"gate": 0.8, "up": 1, "gate_up": 1.8, "down": 1}
#: The last layer's MLP writes straight to the head, and costs this many times more.
_LAST_MLP = 10
#: For each layer of the model: a layer's share of the KL falls with their number, and these two's does not.
_OF_END = {Role.EMBEDDING: 0.15, Role.HEAD: 1.35}


def sensitivities(shapes: Mapping[str, Sequence[int]], architecture: Architecture) -> dict[str, float]:
    """`shapes` has all the model's tensors. Where there is no head, the embedding is also that.

    A draft layer only proposes tokens. So it is not the last layer, and its own embedding and head are not the model's.
    """
    drafts = gguf_draft_layers(shapes)
    own = [name for name in shapes if not (name.startswith(drafts) or architecture.is_in_draft(name))]
    roles = {name: architecture.role(name) for name in own}
    numbered = {name: re.search(r"\.(\d+)\.", name) for name, role in roles.items() if role.is_projection}
    layers = {name: int(match[1]) for name, match in numbered.items() if match}
    depth = max(layers.values(), default=0) + 1
    ends = _OF_END | ({} if Role.HEAD in roles.values() else {Role.EMBEDDING: sum(_OF_END.values())})
    counts = Counter(map(architecture.experts.stack_of, shapes))
    found = {}
    for name in shapes:
        if name in roles and roles[name] in ends:
            found[name] = ends[roles[name]] * depth
        elif (part := architecture.part(name)) in _OF_ATTENTION:
            found[name] = _OF_ATTENTION[part]
        else:
            found[name] = _OF_MLP[part] * (_LAST_MLP if layers.get(name) == depth - 1 else 1)
        if stack := architecture.experts.stack_of(name):
            found[name] *= len(architecture.experts.parts_in(stack)) / counts[stack]
    return found


def for_outliers(ratio: float) -> float:
    """A further factor, for a projection whose inputs have this many times their usual power in a few columns.

    Such a one makes an attention sink, or takes it away again.
    """
    return min(30, math.cbrt(ratio))

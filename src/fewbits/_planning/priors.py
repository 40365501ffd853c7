"""How much a tensor's relative error usually costs, for plans that have no text to measure that on."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from fewbits._architectures import Architecture, Role

#: KL over relative squared error, as a multiple of that of a layer's up projection. docs/plans.md gives the method.
_OF_PART = {"q": 0.3, "k": 0.3, "v": 1, "qkv": 1, "o": 0.7, "gate": 0.7, "up": 1, "gate_up": 1.7, "down": 1.2}
#: The same, for each layer of the model: a layer's share of the KL falls with their number, and these two's does not.
_OF_END = {Role.EMBEDDING: 0.1, Role.HEAD: 0.5}


def sensitivities(shapes: Mapping[str, Sequence[int]], architecture: Architecture) -> dict[str, float]:
    """`shapes` has all the model's tensors. Where there is no head, the embedding is also that."""
    roles = {name: architecture.role(name) for name in shapes}
    layers = len({match[0] for name in shapes if roles[name].is_projection and (match := re.search(r"\.\d+\.", name))})
    ends = _OF_END | ({} if Role.HEAD in roles.values() else {Role.EMBEDDING: sum(_OF_END.values())})
    counts = Counter(map(architecture.experts.stack_of, shapes))
    found = {}
    for name, role in roles.items():
        found[name] = ends[role] * max(layers, 1) if role in ends else _OF_PART.get(architecture.part(name), 1)
        if stack := architecture.experts.stack_of(name):
            found[name] *= len(architecture.experts.parts_in(stack)) / counts[stack]
    return found

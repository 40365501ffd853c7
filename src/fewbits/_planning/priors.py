"""How much a tensor's relative error usually costs, for plans that have no text to measure that on."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from fewbits._architectures import (
    Architecture,
    Projection,
    Role,
    is_per_layer_embedding,
    is_position_table,
    layer_of,
    projections_in,
    without_expert,
)
from fewbits._architectures.gguf_draft_layers import gguf_draft_layers
from fewbits._formats import Scheme

#: KL over relative squared error, far from both ends of the model. docs/plans.md gives the method.
_OF_PROJECTION = {
    # These were measured.
    Projection.Q: 0.7,
    Projection.K: 0.6,
    Projection.V: 1.8,
    Projection.OUTPUT: 0.35,
    Projection.GATE: 0.45,
    Projection.UP: 0.75,
    Projection.DOWN: 0.8,
    # A matrix that holds several of those, or feeds them, costs their sum.
    Projection.QKV: 3.1,
    Projection.KV: 2.4,
    Projection.Q_LATENT: 0.7,
    Projection.KV_LATENT: 2.4,
    Projection.GATE_UP: 1.2,
    Projection.INTO_EXPERTS: 1.2,
    # These cost what their nearest kin does: an MLP's down, its gate, and q and k together, which also weigh tokens.
    Projection.OUT_OF_EXPERTS: 0.8,
    Projection.OUTPUT_GATE: 0.45,
    Projection.STATE_CONTROL: 1.3,
    Projection.INDEXER: 1.3,
    # Too few bits lose more than too many waste, so this costs what the most sensitive single projection does.
    Projection.UNKNOWN: 1.8,
}
#: What only a draft layer has cannot change the model's output, so it needs no such caution.
_OF_DRAFT_ONLY = 0.75
#: What the first layer adds to the factor of its MLP and its attention's output: they write most of a young stream.
_IN_FIRST_LAYER = 3
#: What the last layer adds to that of its MLP, which writes straight to the head.
_IN_LAST_LAYER = 5
#: A layer's routed experts together, as a share of an MLP.
_OF_EXPERTS = 0.5
#: For each layer of the model: a layer's share of the KL falls with their number, and these two's does not.
_OF_EMBEDDING = 0.25
_OF_HEAD = 1.55


def sensitivities(shapes: Mapping[str, Sequence[int]], architecture: Architecture) -> dict[str, float]:
    """Return the factor of each of a model's tensors. Where there is no head, the embedding is also that.

    A draft layer only proposes tokens. So it is not the last layer, and its own embedding and head are not the model's.
    """
    drafts = gguf_draft_layers(shapes)
    own = [name for name in shapes if not (name.startswith(drafts) or architecture.is_in_draft(name))]
    roles = {name: architecture.role(name) for name in own}
    layers = {name: layer_of(name) for name in own if roles[name].is_projection}
    last_layer = max((layer for layer in layers.values() if layer is not None), default=0)
    depth = last_layer + 1
    is_tied = Role.HEAD not in roles.values()
    expert_counts = Counter(map(without_expert, shapes))

    found = {}
    for name, projection in projections_in(shapes).items():
        if roles.get(name) is Role.HEAD:
            factor = _OF_HEAD * depth
        elif roles.get(name) is Role.EMBEDDING:
            is_also_head = is_tied and not (is_per_layer_embedding(name) or is_position_table(name))
            factor = (_OF_EMBEDDING + _OF_HEAD if is_also_head else _OF_EMBEDDING) * depth
        elif projection is Projection.UNKNOWN and name not in roles:
            factor = _OF_DRAFT_ONLY
        else:
            factor = _OF_PROJECTION[projection] * _for_place(projection, layers.get(name), depth)
        if architecture.role(name) is Role.EXPERT:
            factor *= _OF_EXPERTS
        found[name] = factor / expert_counts[without_expert(name)]
    return found


def _for_place(projection: Projection, layer: int | None, depth: int) -> float:
    """Return the factor for being near an end of the model."""
    factor = 1.0
    if layer is None:
        return factor
    if projection.is_in_mlp or projection is Projection.OUTPUT:
        factor += _IN_FIRST_LAYER / (layer + 1)
    if projection.is_in_mlp:
        factor += _IN_LAST_LAYER / (depth - layer) ** 2
    return factor


def for_few_bits(role: Role, scheme: Scheme) -> float:
    """Return a further factor for a projection below four bits, where the KL grows faster than the squared error.

    It is 1.36 for Q2_K, as was measured on granite-4.0-350m's q, and follows the scheme's usual error.
    """
    if not role.is_projection:
        return 1.0
    return 1 + max(0, math.pow(4, 2 - scheme.format.bits) - 1 / 16)


def for_sink(ratio: float) -> float:
    """Return a further factor for a projection that makes or removes an attention sink, from its `sink_ratio`.

    It is small, since the search fits the sink's columns almost exactly: a ratio of a thousand gives 2.
    """
    return math.pow(ratio, 0.1)

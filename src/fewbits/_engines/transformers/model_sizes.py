"""The sizes of a model that decide the memory of a run, from its tensors' shapes and its config."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fewbits._architectures import Architecture, Role, expert_of, layer_of
from fewbits._engines.memory import GRADIENT_BLOCK


@dataclass
class ModelSizes:
    """All are counts of values."""

    layers: int = 0
    hidden: int = 0
    vocabulary: int = 0
    #: The largest layer, and all the layers together.
    layer: int = 0
    all_layers: int = 0
    #: A layer's largest matrix, its largest parameter, which may be a stack of experts, and its widest input.
    matrix: int = 0
    parameter: int = 0
    widest: int = 0
    #: The inputs and outputs of the projections that one token passes through in a layer.
    by_token: int = 0
    #: The second moments of the gradients, in the largest layer and in all.
    moments: int = 0
    all_moments: int = 0
    #: A layer's experts, and those that a token is routed to.
    experts: int = 0
    routed: int = 0

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def whole(self) -> int:
        return self.all_layers + 2 * self.head


def sizes_of(shapes: Mapping[str, tuple[int, ...]], architecture: Architecture, config: Any) -> ModelSizes:
    sizes = ModelSizes()
    # By layer.
    values = Counter[int]()
    widths = Counter[int]()
    moments = Counter[int]()
    expert_values = Counter[int]()
    expert_widths = Counter[int]()
    for name, shape in shapes.items():
        role = architecture.role(name)
        layer = layer_of(name)
        if role in (Role.EMBEDDING, Role.HEAD) and len(shape) == 2 and math.prod(shape) > sizes.head:
            sizes.vocabulary, sizes.hidden = shape
        if layer is None or len(shape) < 2 or role in (Role.EMBEDDING, Role.HEAD, Role.VISION, Role.BUFFER):
            continue
        values[layer] += math.prod(shape)
        sizes.matrix = max(sizes.matrix, math.prod(shape[-2:]))
        sizes.widest = max(sizes.widest, shape[-1])
        # Some families' names for a stack of experts are those of a plain MLP.
        is_stack = len(shape) == 3 and role.is_projection and min(shape[1:]) > 1
        if role is Role.EXPERT or is_stack:
            count = shape[0] if is_stack else 1
            first_expert = expert_of(name) or 0
            sizes.experts = max(sizes.experts, first_expert + count)
            expert_values[layer] += math.prod(shape)
            expert_widths[layer] += count * sum(shape[-2:])
        else:
            widths[layer] += sum(shape)
            moments[layer] += shape[0] * min(shape[0], GRADIENT_BLOCK)

    sizes.routed = _routed(config, sizes.experts)
    for layer, width in expert_widths.items():
        widths[layer] += width * sizes.routed // sizes.experts
    sizes.layers = len(values)
    sizes.layer = max(values.values(), default=0)
    sizes.all_layers = values.total()
    # The gate and up projections of all the experts are one parameter.
    sizes.parameter = max(sizes.matrix, 2 * max(expert_values.values(), default=0) // 3)
    sizes.by_token = max(widths.values(), default=0)
    sizes.moments = max(moments.values(), default=0)
    sizes.all_moments = moments.total()
    return sizes


def _routed(config: Any, experts: int) -> int:
    if getattr(config, "model_type", None) == "llama4_text":  # It gives every expert every token.
        return experts
    return min(experts, setting_of(config, "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k") or 8)


def setting_of(config: Any, *names: str) -> int:
    """Return the first of these counts that the config states, or 0. Of one for each layer, return the largest."""
    stated = {} if config is None else config.to_dict()
    aliases = getattr(config, "attribute_map", {})
    for name in names:
        value = stated.get(aliases.get(name, name))
        if isinstance(value, list):
            value = max(value, default=None)
        if isinstance(value, int) and value:
            return value
    return 0

"""Naming the layer that an activation belongs to, for people who know the model and not its export."""

from collections import Counter

from fewbits._architectures.exported_names import module_of, scope_in, telling_name
from fewbits._engines.graphs.activations import Activation, Activations
from fewbits._engines.graphs.graph import Role


def layer_names(activations: Activations) -> dict[Activation, str]:
    names: dict[Activation, str] = {}
    order = {activation: place for place, activation in enumerate(activations.all)}
    uses = Counter(activations.weight_of(activation) for activation in activations.all)
    #: For each activation, the latest layer with a telling name that it is computed from.
    landmarks: dict[Activation, str] = {}
    for activation in activations.all:
        operator = activation.operator
        if operator is None:
            names[activation] = "input"
            continue
        latest = max(
            (source for source in activation.sources if source in landmarks), key=order.__getitem__, default=None
        )
        weight = activations.weight_of(activation) or ""
        # A convolution with a norm folded in can bear the norm's scope. A tied weight's name fits only one layer.
        owner = module_of(weight) if uses[weight] == 1 else ""
        module = owner or operator.scope or _module_of_parameters(activations, activation)
        if name := module or telling_name(operator.name, operator.type):
            names[activation] = name
            landmarks[activation] = name
        elif latest is not None:
            names[activation] = f"after {landmarks[latest]}"
            landmarks[activation] = landmarks[latest]
        else:
            names[activation] = operator.name.strip("/") or f"operator {activations.positions[operator]}"
    return names


def _module_of_parameters(activations: Activations, activation: Activation) -> str:
    """An export renames a linear layer's transposed weight, but not the bias that is added next."""
    holders = [activation]
    if activation.role is Role.PRODUCT:
        holders += [reader for reader in activation.readers if reader.role is Role.AFFINE]
    for operator in (holder.operator for holder in holders if holder.operator is not None):
        for constant in activations.constants_of(operator):
            if module := module_of(constant):
                return module
    # TensorFlow renames the model's outputs, but their weights keep their paths.
    return scope_in(activations.weight_of(activation) or "")

"""What a decoder layer is made of, found by watching it run: which projections share an input, and which branches
it adds to the residual stream."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fewbits._engines.transformers.hidden_states import Wrapper, first_tensor, wrapper_like


class Branch(NamedTuple):
    """The layer adds `multiplier` times this module's output to the residual stream."""

    module: nn.Module
    multiplier: float
    #: The linear layer whose output that is, if there is one.
    writer: nn.Module | None
    #: If `module` is a norm after the writer, as in Gemma: what it multiplies each normalized channel by.
    gains: torch.Tensor | None = None


class Structure(NamedTuple):
    #: In the order that they run: linear layers that share an input, or one module of stacked experts.
    groups: list[list[nn.Module]]
    #: Empty if the layer is not a sum of such branches.
    branches: list[Branch]
    #: The layer's children that hold projections, each with the form of what it returns.
    parts: dict[nn.Module, Wrapper]
    #: For a linear layer whose output is its part's, that part.
    part_ended_by: dict[nn.Module, nn.Module]


class _Call(NamedTuple):
    """What a module got and returned, the first time that it ran."""

    input: Any
    output: torch.Tensor
    wrapper: Wrapper


#: By module, in the order in which they returned.
_Calls = dict[nn.Module, _Call]


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def holds_experts(module: nn.Module) -> bool:
    parameters = module.named_parameters(recurse=False)
    return any(name.endswith("_proj") and parameter.ndim == 3 for name, parameter in parameters)


def structure_of(layer: nn.Module, run: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor) -> Structure:
    """Watch the layer as `run` calls it on the hidden states `before`."""
    calls: _Calls = {}
    # A part's output can stand in for it only if it runs once, and its caller needs nothing else from it.
    uncachable: set[nn.Module] = set()

    def watch(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        other_outputs = () if torch.is_tensor(output) else output[1:]
        if module in calls or any(other is not None for other in other_outputs):
            uncachable.add(module)
        if module not in calls and torch.is_tensor(first_tensor(output)):
            given = arguments[0] if arguments else None
            calls[module] = _Call(given, first_tensor(output).clone(), wrapper_like(output))

    all_projections = {module for module in layer.modules() if is_linear(module) or holds_experts(module)}
    with ExitStack() as hooks:
        for module in {*all_projections, *layer.children()}:
            hooks.enter_context(module.register_forward_hook(watch))
        after = run(before.clone())

    projections = [module for module in calls if module in all_projections]
    children = [module for module in calls if module in set(layer.children())]
    projections_by_part = {}
    norms = []
    for child in children:
        inside = [module for module in projections if module in set(child.modules())]
        if inside:
            projections_by_part[child] = inside
        elif isinstance(getattr(child, "weight", None), torch.Tensor):
            norms.append(child)

    parts = {}
    part_ended_by = {}
    branches = []
    for part, inside in projections_by_part.items():
        last = inside[-1]
        ends_part = is_linear(last) and _are_same(calls[last].output, calls[part].output)
        if part not in uncachable:
            parts[part] = calls[part].wrapper
            if ends_part:
                part_ended_by[last] = part
        branch = _branch(part, inside, last if ends_part else None, norms, calls)
        if calls[branch.module].output.numel() == after.numel() == before.numel():
            branches.append(branch)

    return Structure(
        groups=_groups(projections, calls),
        branches=_with_multipliers(branches, calls, before, after),
        parts=parts,
        part_ended_by=part_ended_by,
    )


def _groups(projections: list[nn.Module], calls: _Calls) -> list[list[nn.Module]]:
    """Group the linear layers that got the very same tensor. A module of experts is a group of its own."""
    groups: dict[object, list[nn.Module]] = {}
    for module in projections:
        given = calls[module].input
        if torch.is_tensor(given):
            key = id(given) if is_linear(module) else module
            groups.setdefault(key, []).append(module)
    return list(groups.values())


def _branch(
    part: nn.Module, projections: list[nn.Module], writer: nn.Module | None, norms: list[nn.Module], calls: _Calls
) -> Branch:
    """Guess what the part adds to the residual stream. `writer` is the linear layer whose output it returns, if any."""
    has_experts = any(isinstance(module, nn.ModuleList) for module in part.modules())
    is_dense = all(map(is_linear, projections)) and not has_experts
    if writer is None and is_dense:
        # It may add the residual itself, as in BLOOM, and so return more than its branch.
        return Branch(projections[-1], 1, projections[-1])

    output = calls[part].output
    for norm in norms:
        given = calls[norm].input
        if torch.is_tensor(given) and _are_same(given, output):
            if writer is None or "RMS" not in type(norm).__name__:
                return Branch(norm, 1, None)
            gains = norm(torch.ones(1, 1, output.shape[-1])).flatten()
            return Branch(norm, 1, writer, gains)
    return Branch(part, 1, writer)


def _with_multipliers(branches: list[Branch], calls: _Calls, before: torch.Tensor, after: torch.Tensor) -> list[Branch]:
    """Fit the multipliers by least squares, since Granite and others scale their branches.

    Without a close fit, the layer is not a sum of these branches, and none is returned.
    """
    if not branches or not after.isfinite().all():
        return []
    outputs = torch.stack([calls[branch.module].output.flatten() for branch in branches]).double()
    added = (after.flatten() - before.flatten()).double()
    multipliers = torch.linalg.pinv(outputs @ outputs.T, hermitian=True) @ (outputs @ added)
    is_close = (multipliers @ outputs - added).norm() <= 1e-3 * added.norm()
    if not is_close:
        return []
    fitted = zip(branches, multipliers.tolist(), strict=True)
    return [branch._replace(multiplier=multiplier) for branch, multiplier in fitted if abs(multiplier) > 1e-3]


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second)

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


class _Seen(NamedTuple):
    given: Any
    output: torch.Tensor
    wrapper: Wrapper


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def holds_experts(module: nn.Module) -> bool:
    return any(name.endswith("_proj") and held.ndim == 3 for name, held in module.named_parameters(recurse=False))


def structure_of(layer: nn.Module, run: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor) -> Structure:
    """`run` calls the layer on hidden states, such as `before`."""
    seen: dict[nn.Module, _Seen] = {}
    uncached: set[nn.Module] = set()

    def watch(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        # A part's output stands in for it only if it runs once, and its caller needs nothing else from it.
        others = () if torch.is_tensor(output) else output[1:]
        if module in seen or any(other is not None for other in others):
            uncached.add(module)
        if torch.is_tensor(first_tensor(output)):
            seen.setdefault(
                module, _Seen(arguments[0] if arguments else None, first_tensor(output).clone(), wrapper_like(output))
            )

    projections = {module for module in layer.modules() if is_linear(module) or holds_experts(module)}
    with ExitStack() as hooks:
        for module in {*projections, *layer.children()}:
            hooks.enter_context(module.register_forward_hook(watch))
        after = run(before.clone())

    groups: dict[object, list[nn.Module]] = {}
    for module in (module for module in seen if module in projections and torch.is_tensor(seen[module].given)):
        groups.setdefault(id(seen[module].given) if is_linear(module) else module, []).append(module)
    children = [child for child in seen if child in set(layer.children())]
    members = {child: [m for m in seen if m in projections and m in set(child.modules())] for child in children}
    lasts = {child: inside[-1] for child, inside in members.items() if inside}
    ended = {
        last: part
        for part, last in lasts.items()
        if is_linear(last) and _are_same(seen[last].output, seen[part].output)
    }
    parts = {part: seen[part].wrapper for part in lasts if part not in uncached}
    norms = [
        child for child in children if child not in lasts and isinstance(getattr(child, "weight", None), torch.Tensor)
    ]
    candidates = [_branch(part, members[part], ended, norms, seen) for part in lasts]
    fitting = [branch for branch in candidates if seen[branch.module].output.numel() == after.numel() == before.numel()]
    branches = _with_multipliers(fitting, seen, before, after)
    return Structure(
        list(groups.values()), branches, parts, {last: part for last, part in ended.items() if part in parts}
    )


def _branch(
    part: nn.Module,
    members: list[nn.Module],
    ended: dict[nn.Module, nn.Module],
    norms: list[nn.Module],
    seen: dict[nn.Module, _Seen],
) -> Branch:
    last, output = members[-1], seen[part].output
    writer = last if last in ended else None
    is_dense = all(map(is_linear, members)) and not any(isinstance(m, nn.ModuleList) for m in part.modules())
    if writer is None and is_dense:  # It may add the residual itself, as in BLOOM, and so return more than its branch.
        return Branch(last, 1, last)
    if norm := next((n for n in norms if torch.is_tensor(seen[n].given) and _are_same(seen[n].given, output)), None):
        if writer is None or "RMS" not in type(norm).__name__:
            return Branch(norm, 1, None)
        return Branch(norm, 1, writer, norm(torch.ones(1, 1, output.shape[-1])).flatten())
    return Branch(part, 1, writer)


def _with_multipliers(
    branches: list[Branch], seen: dict[nn.Module, _Seen], before: torch.Tensor, after: torch.Tensor
) -> list[Branch]:
    """Fitted by least squares, since Granite and others scale their branches. Without a close fit, there are none."""
    if not branches or not after.isfinite().all():
        return []
    outputs = torch.stack([seen[branch.module].output.flatten() for branch in branches]).double()
    change = (after.flatten() - before.flatten()).double()
    multipliers = torch.linalg.pinv(outputs @ outputs.T, hermitian=True) @ (outputs @ change)
    if not (multipliers @ outputs - change).norm() <= 1e-3 * change.norm():
        return []
    fitted = zip(branches, multipliers.tolist(), strict=True)
    return [branch._replace(multiplier=multiplier) for branch, multiplier in fitted if abs(multiplier) > 1e-3]


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and torch.equal(first, second)

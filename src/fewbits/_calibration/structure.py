"""What a decoder layer is made of, found by watching it run: which projections share an input, and which branches
it adds to the residual stream."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._llm.stream import first_tensor


class Branch(NamedTuple):
    """The layer adds `multiplier` times this module's output to the residual stream."""

    module: nn.Module
    multiplier: float


class Structure(NamedTuple):
    #: The linear layers that share an input, in the order that they run.
    groups: list[list[nn.Module]]
    #: In the order that they run. Empty if the layer is not a sum of such branches.
    branches: list[Branch]


class _Seen(NamedTuple):
    given: Any
    output: torch.Tensor


def structure_of(layer: nn.Module, run: Callable[[torch.Tensor], torch.Tensor], before: torch.Tensor) -> Structure:
    """`run` calls the layer on hidden states, such as `before`."""
    seen: dict[nn.Module, _Seen] = {}

    def watch(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        seen.setdefault(module, _Seen(arguments[0], first_tensor(output).clone()))

    with ExitStack() as hooks:
        for linear in (module for module in layer.modules() if isinstance(module, nn.Linear)):
            hooks.enter_context(linear.register_forward_hook(watch))
        after = run(before.clone())
    groups: dict[int, list[nn.Module]] = {}
    for module, (given, _) in seen.items():
        groups.setdefault(id(given), []).append(module)
    return Structure(list(groups.values()), _branches(layer, seen, before, after))


def _branches(
    layer: nn.Module, seen: dict[nn.Module, _Seen], before: torch.Tensor, after: torch.Tensor
) -> list[Branch]:
    """The last projection to run in each part of the layer is taken for a branch, and then the sum is checked."""
    parts = [[module for module in seen if module in set(part.modules())] for part in layer.children()]
    lasts = {part[-1] for part in parts if part}
    ends = [module for module in seen if module in lasts and seen[module].output.shape == after.shape]
    if not ends or before.shape != after.shape:
        return []
    added = sum(seen[module].output for module in ends)
    return (
        [Branch(end, 1.0) for end in ends] if (before + added - after).norm() <= 1e-3 * (after - before).norm() else []
    )

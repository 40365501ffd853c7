"""Running a module of stacked experts one expert at a time, so that each product's input can be seen or changed."""

from collections.abc import Callable
from typing import Any

import torch

Change = Callable[[torch.Tensor], torch.Tensor]


def first_stack(module: Any) -> str:
    return "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj"


def activated(module: Any, outputs: torch.Tensor) -> Any:
    """What the down projection gets, from the first stack's outputs."""
    if not hasattr(module, "gate_up_proj"):
        return module.act_fn(outputs)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(outputs)
    gate, up = outputs.chunk(2, dim=-1)
    return module.act_fn(gate) * up


class ChangedExperts:
    """A stand-in for the module's `forward`. Its first call checks that, but for the changes, it computes the same."""

    def __init__(self, module: Any, is_transposed: bool, at_input: Change, at_down: Change) -> None:
        self._module, self._is_transposed, self._changes = module, is_transposed, (at_input, at_down)
        self._own_forward = module.forward

    def __call__(self, hidden: torch.Tensor, *routing: torch.Tensor, **more: torch.Tensor) -> torch.Tensor:
        if self._own_forward is not None:
            with torch.no_grad():
                expected = self._own_forward(hidden.clone(), *routing, **more).float()
                found = self._run(hidden, (*routing, *more.values()), torch.clone, torch.clone)
            # Products may be in bfloat16.
            if found.shape != expected.shape or (found - expected).norm() > 0.03 * expected.norm():
                raise ValueError(f"fewbits cannot round the inputs of {type(self._module).__name__} as a runtime would")
            self._own_forward = None
        return self._run(hidden, (*routing, *more.values()), *self._changes)

    def _run(
        self, hidden: torch.Tensor, routing: tuple[torch.Tensor, ...], at_input: Change, at_down: Change
    ) -> torch.Tensor:
        def output_of(expert: int, rows: torch.Tensor) -> torch.Tensor:
            inner = activated(self._module, self._product(first_stack(self._module), expert, rows))
            return self._product("down_proj", expert, at_down(inner))

        rows = at_input(hidden).flatten(0, -2)
        if not routing:  # Llama 4 gives every expert every token, times a score that is zero unless it was chosen.
            shares = rows.tensor_split(len(self._module.down_proj))
            return torch.cat([output_of(*share) for share in enumerate(shares)])
        chosen, scores, total = routing[0].flatten(0, -2), routing[1].flatten(0, -2), torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            total.index_add_(0, tokens, (output_of(expert, rows[tokens]) * scores[tokens, places, None]).to(total))
        return total.view(hidden.shape)

    def _product(self, stack: str, expert: int, rows: torch.Tensor) -> torch.Tensor:
        weight, biases = getattr(self._module, stack)[expert], getattr(self._module, f"{stack}_bias", None)
        weight = weight.T if self._is_transposed else weight
        return torch.nn.functional.linear(rows, weight, None if biases is None else biases[expert])

"""Running a module of stacked experts one expert at a time, so that each product's input can be seen or changed."""

from collections.abc import Callable
from typing import Any

import torch

#: What a hook does to the activations that pass it.
Transform = Callable[[torch.Tensor], torch.Tensor]


def first_stack(module: Any) -> str:
    """Name the parameter that the experts' inputs are multiplied by."""
    return "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj"


def activated(module: Any, outputs: torch.Tensor) -> Any:
    """Return what the down projection gets, from the first stack's outputs."""
    if not hasattr(module, "gate_up_proj"):
        return module.act_fn(outputs)
    if hasattr(module, "_apply_gate"):
        return module._apply_gate(outputs)
    gate, up = outputs.chunk(2, dim=-1)
    return module.act_fn(gate) * up


class HookedExperts:
    """Stands in for the module's `forward`. Its first call checks that, but for the hooks, it computes the same."""

    def __init__(self, module: Any, is_transposed: bool, at_input: Transform, at_down: Transform) -> None:
        self._module = module
        self._is_transposed = is_transposed
        self._at_input = at_input
        self._at_down = at_down
        self._own_forward = module.forward
        self._is_checked = False

    def __call__(self, hidden: torch.Tensor, *arguments: torch.Tensor, **keywords: torch.Tensor) -> torch.Tensor:
        routing = (*arguments, *keywords.values())
        if not self._is_checked:
            with torch.no_grad():
                expected = self._own_forward(hidden.clone(), *arguments, **keywords).float()
                found = self._run(hidden, routing, torch.clone, torch.clone)
            # Products may be in bfloat16.
            if found.shape != expected.shape or (found - expected).norm() > 0.03 * expected.norm():
                raise ValueError(f"fewbits cannot round the inputs of {type(self._module).__name__} as a runtime would")
            self._is_checked = True
        return self._run(hidden, routing, self._at_input, self._at_down)

    def _run(
        self, hidden: torch.Tensor, routing: tuple[torch.Tensor, ...], at_input: Transform, at_down: Transform
    ) -> torch.Tensor:
        def output_of(expert: int, rows: torch.Tensor) -> torch.Tensor:
            inner = activated(self._module, self._product(first_stack(self._module), expert, rows))
            return self._product("down_proj", expert, at_down(inner))

        rows = at_input(hidden).flatten(0, -2)
        if not routing:  # Llama 4 gives every expert every token, times a score that is zero unless it was chosen.
            rows_by_expert = rows.tensor_split(len(self._module.down_proj))
            return torch.cat([output_of(expert, own) for expert, own in enumerate(rows_by_expert)])

        chosen = routing[0].flatten(0, -2)
        scores = routing[1].flatten(0, -2)
        total = torch.zeros_like(rows)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            output = output_of(expert, rows[tokens]) * scores[tokens, places, None]
            total.index_add_(0, tokens, output.to(total))
        return total.view(hidden.shape)

    def _product(self, stack: str, expert: int, rows: torch.Tensor) -> torch.Tensor:
        weight = getattr(self._module, stack)[expert]
        if self._is_transposed:
            weight = weight.T
        biases = getattr(self._module, f"{stack}_bias", None)
        bias = None if biases is None else biases[expert]
        return torch.nn.functional.linear(rows, weight, bias)

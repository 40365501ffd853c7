"""For a model whose layers cannot be run apart: all that lies between its embedding and its head, as one layer."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn


class _AtHead(Exception):
    """Ends the model's forward pass there. It is no `StopForward`, which must pass through to whoever raised it."""


class WholeModel(nn.Module):
    def __init__(self, model: Any, layers: list[nn.Module]) -> None:
        super().__init__()
        self.__dict__["model"] = model  # Not a child: its layers are.
        for number, layer in enumerate(layers):
            self.add_module(str(number), layer)

    def forward(self, embedded: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        model = self.__dict__["model"]
        reached: list[torch.Tensor] = []

        def stop(_: nn.Module, arguments: tuple[torch.Tensor]) -> None:
            reached.append(arguments[0])
            raise _AtHead

        with (
            model.get_input_embeddings().register_forward_hook(lambda *_: embedded.clone()),
            model.get_output_embeddings().register_forward_pre_hook(stop),
            suppress(_AtHead),
        ):
            model(input_ids=tokens, use_cache=False)
        return reached.pop()

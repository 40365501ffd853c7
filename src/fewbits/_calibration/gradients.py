"""The second moments of the gradient at each projection's output, which `RowFeedback` needs. They are kept on disk."""

import io
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fewbits._calibration.hessian import HessianSum
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import file_name_for
from fewbits._engines.transformers.backward import backward_through
from fewbits._engines.transformers.memory import GRADIENT_BLOCK
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.snapshot import snapshots_in

_DONE = "done"


class GradientMoments:
    def __init__(self, folder: Path) -> None:
        self._kept = KeptFiles(folder)

    def collect(
        self, model: ModelOnText, names: Collection[str], seed: int, progress: Callable[[int, int], object]
    ) -> None:
        """Of those named weights that are linear layers'. What an earlier run finished is not done again."""
        if _DONE in self._kept.names:
            return

        stream = model.stream
        batches = in_batches(model.samples.tokens)
        for layer, run in backward_through(stream, batches, seed, model.scratch, progress, self._kept):
            sums: dict[str, list[HessianSum]] = {}
            with ExitStack() as hooks:
                for name, location in stream.locations(layer, names).items():
                    if isinstance(module := stream.module_at(location), nn.Linear):
                        parts = torch.arange(module.out_features).tensor_split(
                            -(-module.out_features // GRADIENT_BLOCK)
                        )
                        sums[name] = [HessianSum(len(part)) for part in parts]
                        hooks.enter_context(module.register_forward_hook(partial(_watch, sums[name])))
                run()
            for name, blocks in sums.items():
                # With a mean diagonal of 1, float16 holds them. The damping covers its rounding.
                np.savez(content := io.BytesIO(), *(block.normalized()[0].half().cpu().numpy() for block in blocks))
                self._kept.write(file_name_for(name), [content.getvalue()])
        self._kept.write(_DONE, [])
        self._kept.commit(obsolete=snapshots_in(self._kept))

    def blocks(self, name: str, row_scales: torch.Tensor | None) -> list[torch.Tensor] | None:
        """`row_scales` are what the weight's rows have since been divided by, which multiplies their gradients."""
        if file_name_for(name) not in self._kept.names:
            return None
        with np.load(self._kept.folder / file_name_for(name)) as stored:
            blocks = [torch.tensor(block).float() for block in stored.values()]
        if row_scales is None:
            return blocks
        parts = torch.split(row_scales, [len(block) for block in blocks])
        return [block * part * part[:, None] for block, part in zip(blocks, parts, strict=True)]


def _watch(blocks: list[HessianSum], _: nn.Module, arguments: Any, output: torch.Tensor) -> None:
    def add(gradient: torch.Tensor) -> None:
        for block, columns in zip(blocks, gradient.flatten(0, -2).tensor_split(len(blocks), 1), strict=True):
            block.add(columns)

    if output.requires_grad:
        output.register_hook(add)

"""The second moments of the gradient at each projection's output, which `RowFeedback` needs. They are kept on disk."""

import io
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fewbits._calibration.hessian import HessianSum
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import file_name_for
from fewbits._engines.memory import GRADIENT_BLOCK
from fewbits._engines.snapshot import final_progress, finish
from fewbits._engines.transformers.backward import backward_through
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.stream import LayerStream


class GradientMoments:
    """Each projection's moments are a list of blocks along the diagonal."""

    def __init__(self, folder: Path) -> None:
        self._kept = KeptFiles(folder)

    @property
    def is_finished(self) -> bool:
        return final_progress(self._kept) is not None

    def collect(
        self, model: ModelOnText, names: Collection[str], seed: int, progress: Callable[[int, int], object]
    ) -> None:
        """Take them for those named weights that are linear layers'. What an earlier run finished is not redone."""
        if self.is_finished:
            return

        stream = model.stream
        batches = in_batches(model.samples.tokens)
        for layer, run_backward in backward_through(stream, batches, seed, model.scratch, progress, self._kept):
            with self.watching(stream, names, layer):
                run_backward()
        self.finish()

    @contextmanager
    def watching(self, stream: LayerStream, names: Collection[str], layer: Layer) -> Iterator[None]:
        """Take them from the layer's backward pass within this. After the last layer, call `finish`."""
        sums: dict[str, list[HessianSum]] = {}
        with ExitStack() as hooks:
            for name, location in stream.locations(layer, names).items():
                module = stream.module_at(location)
                if isinstance(module, nn.Linear):
                    sums[name] = _empty_blocks(module.out_features)
                    hooks.enter_context(module.register_forward_hook(partial(_watch_gradient, sums[name])))
            yield
        for name, blocks in sums.items():
            self._save(name, blocks)

    def finish(self) -> None:
        finish(self._kept, {})

    def blocks(self, name: str, row_scales: torch.Tensor | None) -> list[torch.Tensor] | None:
        """Return a weight's blocks, if it has any.

        `row_scales` are what the weight's rows have since been divided by, which multiplies their gradients.
        """
        file_name = file_name_for(name)
        if file_name not in self._kept.names:
            return None
        with np.load(self._kept.folder / file_name) as stored:
            blocks = [torch.tensor(block).float() for block in stored.values()]
        if row_scales is None:
            return blocks
        scales_by_block = torch.split(row_scales, [len(block) for block in blocks])
        return [block * scales * scales[:, None] for block, scales in zip(blocks, scales_by_block, strict=True)]

    def _save(self, name: str, blocks: list[HessianSum]) -> None:
        arrays = []
        for block in blocks:
            # With a mean diagonal of 1, float16 holds them. The damping covers its rounding.
            moments, _ = block.normalized()
            arrays.append(moments.half().cpu().numpy())
        content = io.BytesIO()
        np.savez(content, *arrays)
        self._kept.write(file_name_for(name), [content.getvalue()])


def _empty_blocks(outputs: int) -> list[HessianSum]:
    count = math.ceil(outputs / GRADIENT_BLOCK)
    return [HessianSum(len(rows)) for rows in torch.arange(outputs).tensor_split(count)]


def _watch_gradient(blocks: list[HessianSum], _: nn.Module, arguments: Any, output: torch.Tensor) -> None:
    def add(gradient: torch.Tensor) -> None:
        by_block = gradient.flatten(0, -2).tensor_split(len(blocks), 1)
        for block, columns in zip(blocks, by_block, strict=True):
            block.add(columns)

    if output.requires_grad:
        output.register_hook(add)

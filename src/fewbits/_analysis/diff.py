"""How far one thing is from another: arrays, checkpoints, dump folders or live models."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from fewbits._analysis.checkpoint_diff import diff_checkpoints
from fewbits._analysis.differences import are_models
from fewbits._analysis.dumps import diff_dumps
from fewbits._analysis.pairing import Pairing
from fewbits._arrays import is_module
from fewbits._checkpoints import Checkpoint, open_source
from fewbits._checkpoints.files.dumps import is_dump
from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._checkpoints.workers import Workers
from fewbits._engines.run_options import text_named
from fewbits._ops.backends import device_for_files
from fewbits._report import Report
from fewbits._text.names import GivenText

Progress = Callable[[int, int], object]


def diff(
    reference: Any,
    actual: Any,
    *,
    inputs: Any = None,
    text: GivenText | None = None,
    names: Mapping[str, str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    executor: Executor | None = None,
    device: Any = None,
    samples: int = 16,
    seq_len: int = 512,
    progress: Progress | None = None,
) -> Report:
    """Compare two arrays, checkpoints, visq dump folders or torch models. What only one side has is listed.

    Of two models' folders or GGUFs, the settings, tokenizers and chat templates are compared too.

    Args:
        reference, actual: arrays, anything that `analyze` reads, dump folders, or torch modules.
        inputs: for models, the batches on which every module's output is compared. A batch is a tensor, a tuple of
            arguments or a mapping of keywords. Without it, their state dicts are compared.
        text: as for `export`, or "auto". The report's `kl` is then measured from the reference, a language model's
            folder or hub id, to that model with the actual's weights, on `samples` samples of `seq_len` tokens.
            Each projection's row gets its own predicted `kl`.
        names: pairs names that differ, from the reference's to the actual's.
        include, exclude: globs on the reference's names. `exclude` also takes "tokenizer", "chat_template",
            "activations", "settings", or a setting's name.
        executor: compares checkpoints, a tensor to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to compare checkpoints, and to run the model on text.
        progress: for stored tensors, called with the work done and the work in all.
    """
    if not isinstance(names, Mapping | None) or not all(
        isinstance(n, str) for pair in (names or {}).items() for n in pair
    ):
        raise TypeError("names must be a mapping from the reference's names to the actual's")
    pairing = Pairing(names or {}, as_globs(include, "include"), as_globs(exclude, "exclude"))
    sides = reference, actual
    workers = Workers(executor, progress or (lambda done, total: None))
    corpus = text_named(text, samples, seq_len)
    are_dumps = all(isinstance(side, str | os.PathLike) for side in sides) and any(map(is_dump, sides))
    if (inputs is not None or are_dumps) and any(option is not None for option in (text, executor, device)):
        raise ValueError("text, a device and an executor are for checkpoints, not for dumps or models with inputs")
    if inputs is not None:
        if not all(map(is_module, sides)):
            raise TypeError("inputs are for comparing two torch models")
        from fewbits._analysis.live_diff import diff_models

        return diff_models(reference, actual, inputs, pairing)
    if are_dumps:
        return diff_dumps(reference, actual, pairing, workers.progress)

    device = device_for_files(device)
    first = _as_checkpoint(reference, "reference", whole_model=corpus is not None)
    second = _as_checkpoint(actual, "actual", whole_model=False)
    if are_models(first, second):
        first = first if corpus is not None else _with_side_files(first)
        second = _with_side_files(second)
    if all(map(_is_one_array, sides)) and not names:
        pairing.names = {first.tensors[0].name: second.tensors[0].name}
    if any(map(is_module, sides)):
        first.notes.append("These are the models' stored tensors. To compare their outputs, pass inputs.")
    return diff_checkpoints(first, second, pairing, workers, corpus, device)


def _with_side_files(checkpoint: Checkpoint) -> Checkpoint:
    """Of a model on the hub, only the weights and the config have been downloaded so far."""
    if checkpoint.revision is None or checkpoint.folder is None:
        return checkpoint
    return open_source(checkpoint.label, whole_model=True)


def _is_one_array(side: Any) -> bool:
    if isinstance(side, str | os.PathLike):
        return Path(side).suffix == ".npy" and not Path(side).is_dir()
    return hasattr(side, "shape")


def _as_checkpoint(side: Any, role: str, whole_model: bool) -> Checkpoint:
    checkpoint = open_source(
        side.state_dict() if is_module(side) else {"array": side} if hasattr(side, "shape") else side,
        whole_model=whole_model,
    )
    if not isinstance(side, str | os.PathLike):
        checkpoint.label = role
    return checkpoint

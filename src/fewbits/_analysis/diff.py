"""How far one thing is from another: arrays, checkpoints, dump folders, graph models or live models."""

import operator
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from fewbits._analysis.checkpoint_diff import DiffOptions, diff_checkpoints
from fewbits._analysis.differences import are_models
from fewbits._analysis.dumps import diff_dumps
from fewbits._analysis.pairing import Pairing
from fewbits._arrays import is_module
from fewbits._checkpoints import Checkpoint, open_source
from fewbits._checkpoints.files.dumps import is_dump
from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._checkpoints.workers import Workers
from fewbits._engines.graphs.formats import suffix_of
from fewbits._engines.run_options import text_named
from fewbits._ops.backends import device_for_files
from fewbits._report import Comparison, Report
from fewbits._text.names import GivenText

Progress = Callable[[int, int], object]


@overload
def diff(reference: Any, actual: list[Any], **options: Any) -> Comparison: ...
@overload
def diff(reference: Any, actual: object, **options: Any) -> Report: ...
def diff(  # type: ignore[misc]
    reference: Any,
    actual: Any,
    *,
    inputs: Any = None,
    probes: int | None = None,
    text: GivenText | None = None,
    names: Mapping[str, str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    executor: Executor | None = None,
    device: Any = None,
    samples: int = 16,
    seq_len: int = 512,
    progress: Progress | None = None,
) -> Report | Comparison:
    """Compare two arrays, checkpoints, visq dump folders, graph or torch models. What only one side has is listed.

    Of two models' folders or GGUFs, the settings, tokenizers and chat templates are compared too.
    A list of actuals gives a `Comparison`, with a `Report` for each.

    Args:
        reference, actual: arrays, anything that `analyze` reads, dump folders, or torch modules. With `inputs`, also
            .onnx, .tflite and .circle files.
        inputs: for models, the batches on which every layer's output is compared. A batch is a tensor, a tuple of
            arguments or a mapping of keywords. Without it, their weights are compared. For graph models, also an
            array or a mapping of arrays that holds all samples, or the path of an .npz, an .npy, a folder of those,
            or visq's HDF5.
        probes: for graph models, the number of samples on which each layer is tried alone, to rank it. By default
            that goes by the model's size.
        text: as for `export`, or "auto". The report's `kl` is then measured from the reference, a language model's
            folder or hub id, to that model with the actual's weights, on `samples` samples of `seq_len` tokens.
            GGUFs alone are run by llama.cpp. Unless `actual` is a list, each projection's row gets a predicted `kl`.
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
    are_several = isinstance(actual, list)
    actuals = actual if are_several else [actual]
    if not actuals:
        raise ValueError("the list of actuals is empty")
    sides = reference, *actuals
    workers = Workers(executor, progress or (lambda done, total: None))
    corpus = text_named(text, samples, seq_len)
    are_dumps = all(isinstance(side, str | os.PathLike) for side in sides) and any(map(is_dump, sides))
    if (inputs is not None or are_dumps) and any(option is not None for option in (text, executor, device)):
        raise ValueError("text, a device and an executor are for checkpoints, not for dumps or models with inputs")
    if (inputs is not None or are_dumps) and are_several:
        raise ValueError("dumps, and models with inputs, are compared with one actual at a time")
    if _are_graphs(sides, inputs, probes):
        from fewbits._analysis.graphs.diff import diff_graphs

        return diff_graphs(reference, actual, inputs, pairing, probes, workers.progress)
    if inputs is not None:
        if not all(map(is_module, sides)):
            raise TypeError("inputs are for comparing two torch models, or two .onnx, .tflite or .circle files")
        from fewbits._analysis.live_diff import diff_models

        return diff_models(reference, actual, inputs, pairing)
    if are_dumps:
        return diff_dumps(reference, actual, pairing, workers.progress)

    device = device_for_files(device)
    first = _as_checkpoint(reference, "reference", whole_model=corpus is not None)
    roles = [f"actual {number}" for number in range(1, len(actuals) + 1)] if are_several else ["actual"]
    others = [_as_checkpoint(side, role, whole_model=False) for side, role in zip(actuals, roles, strict=True)]
    if corpus is None and any(are_models(first, other) for other in others):
        first = _with_side_files(first)
    others = [_with_side_files(other) if are_models(first, other) else other for other in others]
    pairings = [pairing] * len(others)
    if all(map(_is_one_array, sides)) and not names:
        pairings = [replace(pairing, names={first.tensors[0].name: other.tensors[0].name}) for other in others]
    if any(map(is_module, sides)):
        first.notes.append("These are the models' stored tensors. To compare their outputs, pass inputs.")
    options = DiffOptions(workers, corpus, device, blames=not are_several)
    reports = diff_checkpoints(first, others, pairings, options)
    return Comparison(source=first.label, reports=reports) if are_several else reports[0]


def _are_graphs(sides: tuple[Any, ...], inputs: Any, probes: int | None) -> bool:
    """Tell whether graph models are to be run, and refuse the options that do not go with the answer."""
    if probes is not None and operator.index(probes) < 1:
        raise ValueError(f"the number of probes must be at least 1, not {probes}")
    if inputs is not None and all(isinstance(side, str | os.PathLike) for side in sides):
        if other := next((side for side in sides if suffix_of(side) is None), None):
            raise ValueError(f"inputs are for two .onnx, .tflite or .circle files, and {other} is none")
        return True
    if probes is not None:
        raise ValueError("probes are for two .onnx, .tflite or .circle files, with inputs")
    return False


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

"""`analyze`: settle the arguments, then look at a checkpoint or at a live model."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from fewbits._analysis.duration import expect_pass
from fewbits._analysis.kl import with_predicted_kl
from fewbits._analysis.weights import Options, measure_weights
from fewbits._arrays import is_module
from fewbits._checkpoints import open_source
from fewbits._checkpoints.axes import input_axes
from fewbits._checkpoints.selection import Globs, as_globs, select
from fewbits._checkpoints.workers import Workers
from fewbits._engines.transformers.opening import Run, open_on_text, runnable_config, text_named
from fewbits._formats import ActivationScheme, Scheme, activations_named, as_scheme
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed
from fewbits._progress import Stage
from fewbits._report import Report
from fewbits._text.names import GivenText

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix

#: From 4.25 to 8.25 bits a value.
DEFAULT_SCHEMES = ("mxfp4", "mxfp4:scale=search", "nvfp4", "int4", "mxfp6_e2m3", "mxfp8_e4m3")


def analyze(
    source: Any,
    schemes: str | Scheme | Iterable[str | Scheme] | None = None,
    *,
    inputs: Any = None,
    text: GivenText | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    activations: str | Scheme | None = None,
    include: Globs = None,
    exclude: Globs = None,
    seed: int = 0,
    executor: Executor | None = None,
    device: Any = None,
    samples: int = 16,
    seq_len: int = 512,
    axis: int | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Report:
    """Measure each scheme on every floating tensor of two or more dimensions, reading one tensor at a time.

    Args:
        source: a safetensors, GGUF, ONNX, .pt, .bin, .npy or .npz file, a folder, a hub id (`name@revision` too), a
            mapping of arrays, or a torch model. Weights that are already quantized are decoded.
        schemes: by default, six from 4.25 to 8.25 bits a value.
        inputs: for a model, batches on which to measure each layer's output too, as for `diff`.
        text: for a language model's folder or hub id, text as for `export`, or "auto". Each projection's rows then
            get `kl`, predicted from `samples` samples of `seq_len` tokens. This needs torch.
        imatrix: in place of `text`, an importance file from llama-imatrix. It guides schemes that search, and the rows
            that it covers get `weighted_sqnr`. This needs no torch.
        activations: with `text`, what a runtime would round each projection's inputs to, as for `export`. The rows then
            get `activation_kl` and `activation_sqnr`, and a plan rounds all but the inputs that suffer most.
        include, exclude: globs on whole tensor names, or for a model on module names as well.
        seed: for stochastic schemes. Each tensor gets its own noise, from the seed and its name.
        executor: measures the tensors, one to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to measure the tensors. A live model is still run where it is.
        axis: the axis to block along in every weight. By default, each one's input dimension.
        progress: called with the work done and the work in all, in each stage.
    """
    globs = as_globs(include, "include"), as_globs(exclude, "exclude")
    workers = Workers(executor, progress or (lambda done, total: None))
    rounding = None if activations is None else activations_named(activations)
    if rounding is not None and text is None:
        raise ValueError("--activations needs the model to run: give --text a file, or auto")
    options = Options(_distinct(schemes, rounding), *globs, checked_seed(seed), axis, workers, device_for_files(device))
    corpus = text_named(text, samples, seq_len)
    importance = imatrix_named(imatrix, corpus)
    if is_module(source):
        if importance is not None:
            raise TypeError("an imatrix goes with a checkpoint: give the model's folder, hub id or GGUF")
        if corpus is not None:
            raise TypeError("text needs a tokenizer: give the model's folder or hub id, or else pass inputs")
        from fewbits._analysis.live_analyze import analyze_model

        return analyze_model(source, inputs, options)
    if inputs is not None:
        raise TypeError(f"inputs need a torch model to run them, not {type(source).__name__}")
    if corpus is None:
        checkpoint = open_source(source)
    else:
        checkpoint = open_source(source, whole_model=True, check_outline=runnable_config)
    tensors, skipped = select(checkpoint, *globs, {})
    chosen = list(zip(tensors, input_axes(checkpoint, tensors, axis), strict=True))
    if importance is not None:
        by_tensor, notes = importance.for_tensors(checkpoint, checkpoint)
        options, checkpoint.notes = options._replace(importance=by_tensor), checkpoint.notes + notes
    expect_pass(Stage.MEASURE, tensors, options.schemes, is_all=corpus is None)
    run = Run(workers.progress, options.seed, options.device, (Stage.PREDICT,), schemes=len(options.schemes))
    model = None if corpus is None else open_on_text(checkpoint, corpus, run)
    report = measure_weights(checkpoint, chosen, skipped, options, {})
    return report if model is None else with_predicted_kl(report, model, options, activations=rounding)


def imatrix_named(name: str | os.PathLike[str] | None, text: object) -> "Imatrix | None":
    if name is None:
        return None
    if text is not None:
        raise ValueError("--imatrix stands in place of --text: give one of them")
    from fewbits._checkpoints.files.gguf.imatrix import read_imatrix

    return read_imatrix(name)


def _distinct(
    schemes: str | Scheme | Iterable[str | Scheme] | None, activations: ActivationScheme | None
) -> list[Scheme]:
    listed = DEFAULT_SCHEMES if schemes is None else [schemes] if isinstance(schemes, str | Scheme) else schemes
    distinct = list(dict.fromkeys(map(activations.weight_scheme if activations else as_scheme, listed)))
    if schemes is None and activations and not any(map(activations.goes_with, distinct)):
        distinct.append(as_scheme(activations.weights[0]))
    if not distinct:
        raise ValueError("the list of schemes is empty; name some, or pass None for the usual ones")
    return distinct

"""`analyze`: settle the arguments, then look at a checkpoint or at a live model."""

import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fewbits._analysis.advice import Guidance, advise, is_model
from fewbits._analysis.commands import flag, selection_flags, text_flags
from fewbits._analysis.duration import expect_pass
from fewbits._analysis.kl import with_perturbed_kl, with_predicted_kl
from fewbits._analysis.ladders import LADDERS, is_preset, ladders_of
from fewbits._analysis.preset_rows import schemes_of_presets
from fewbits._analysis.weights import Options, measure_weights
from fewbits._arrays import is_module
from fewbits._checkpoints import Checkpoint, open_source
from fewbits._checkpoints.axes import input_axes
from fewbits._checkpoints.selection import Globs, as_globs, select
from fewbits._checkpoints.workers import Workers
from fewbits._engines.llama_cpp.opening import GgufOnText, check_gguf_engine
from fewbits._engines.opening import open_on_text
from fewbits._engines.run_options import RunOptions, text_named
from fewbits._engines.transformers.opening import runnable_config
from fewbits._formats import ALIASES, FORMATS, ActivationScheme, Scheme, activations_named, as_scheme
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed
from fewbits._progress import Stage, expect
from fewbits._report import Report
from fewbits._targets.registry import TARGETS
from fewbits._text.names import GivenText
from fewbits._words import closest_to

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix

#: From 4.25 to 8.25 bits a value.
DEFAULT_SCHEMES = ("mxfp4", "mxfp4:scale=search", "nvfp4", "int4", "mxfp6_e2m3", "mxfp8_e4m3")
_NEEDS_A_MODEL = "To learn what to ship, give the model's folder with its config.json, its hub id or a GGUF."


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
    """Say what to ship of a model, and measure each scheme on every floating tensor of two or more dimensions.

    It reads one tensor at a time. `Report.advice` has a ladder of files for each runtime, if the source is a model's
    folder, hub id or GGUF.

    Args:
        source: a safetensors, GGUF, ONNX, .pt, .bin, .npy or .npz file, a folder, a hub id (`name@revision` too), a
            mapping of arrays, or a torch model. Weights that are already quantized are decoded.
        schemes: by default, six from 4.25 to 8.25 bits a value. If any are given, there is advice only on those that
            name a whole file, such as "Q4_K_M" or "W4A16". Such a name's rows are in its main scheme.
        inputs: for a model, batches on which to measure each layer's output too, as for `diff`.
        text: for a language model's folder, hub id or GGUF, text as for `export`, or "auto". Each projection's rows
            then get `kl`, predicted from `samples` samples of `seq_len` tokens. A folder needs torch, and a GGUF the
            `llama` extra.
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
    input_scheme = None if activations is None else activations_named(activations)
    if input_scheme is not None and text is None:
        raise ValueError("--activations needs the model to run: give --text a file, or auto")
    named, presets = _schemes_and_presets(schemes)
    ladders = LADDERS if schemes is None else ladders_of(presets)
    options = Options(
        schemes=_distinct(named, input_scheme),
        include=as_globs(include, "include"),
        exclude=as_globs(exclude, "exclude"),
        seed=checked_seed(seed),
        axis=axis,
        workers=Workers(executor, progress or (lambda done, total: None)),
        device=device_for_files(device),
    )
    corpus = text_named(text, samples, seq_len)
    importance = imatrix_named(imatrix, corpus)
    if is_module(source):
        if presets:
            raise _not_a_model(presets[0], "a live model")
        if importance is not None:
            raise TypeError("an imatrix goes with a checkpoint: give the model's folder, hub id or GGUF")
        if corpus is not None:
            raise TypeError("text needs a tokenizer: give the model's folder or hub id, or else pass inputs")
        from fewbits._analysis.live_analyze import analyze_model

        return analyze_model(source, inputs, options)
    if inputs is not None:
        raise TypeError(f"inputs need a torch model to run them, not {type(source).__name__}")

    checkpoint = _opened(source, runs_model=corpus is not None, advises=bool(ladders))
    if input_scheme is not None and checkpoint.gguf is not None:
        raise ValueError(
            f"--activations is for vLLM, which does not run {checkpoint.label}. Analyze the original model."
        )
    if presets and not is_model(checkpoint):
        raise _not_a_model(presets[0], checkpoint.label)
    tensors, skipped = select(checkpoint, options.include, options.exclude, {})
    chosen = list(zip(tensors, input_axes(checkpoint, tensors, axis), strict=True))
    if presets:
        role = checkpoint.architecture.role
        row_lengths = [tensor.shape[along or 0] for tensor, along in chosen if role(tensor.name).is_projection]
        listed = [*(named or ()), *schemes_of_presets(presets, row_lengths)]
        options = options._replace(schemes=_distinct(listed or None, input_scheme))
    if importance is not None:
        by_tensor, notes = importance.for_tensors(checkpoint, checkpoint)
        options = options._replace(importance=by_tensor)
        checkpoint.notes += notes
    expect_pass(Stage.MEASURE, tensors, options.schemes, is_all=corpus is None, device=options.device)
    engine = None
    if corpus is not None:
        run = RunOptions(
            options.workers.progress, options.seed, options.device, (Stage.PREDICT,), schemes=len(options.schemes)
        )
        engine = open_on_text(checkpoint, corpus, run)

    report, largest = measure_weights(checkpoint, chosen, skipped, options, {})
    sensitivities = None
    if isinstance(engine, GgufOnText):
        report, sensitivities = with_perturbed_kl(report, engine, options)
    elif engine is not None:
        start = time.monotonic()
        report = with_predicted_kl(report, engine, options, activations=input_scheme)
        if ladders:
            # The rungs take a second pass over the text, of about the same length.
            expect({Stage.PREDICT: time.monotonic() - start})
    if not ladders:
        return report
    if not is_model(checkpoint):
        # Arrays and graphs are never meant for these runtimes, but this may be a model's file away from its folder.
        if any(file.suffix == ".safetensors" for file in checkpoint.files):
            return replace(report, notes=[*report.notes, _NEEDS_A_MODEL])
        return report

    flags = selection_flags(options.include, options.exclude)
    if imatrix is not None:
        flags += flag("--imatrix", imatrix)
    if text is not None:
        flags += text_flags(text, samples, seq_len, options.seed)
    if options.device is not None:
        flags += flag("--device", options.device)
    guidance = Guidance(flags, importance, engine, sensitivities, largest)
    return replace(report, advice=advise(checkpoint, ladders, options, guidance))


def imatrix_named(name: str | os.PathLike[str] | None, text: object) -> "Imatrix | None":
    if name is None:
        return None
    if text is not None:
        raise ValueError("--imatrix stands in place of --text: give one of them")
    from fewbits._checkpoints.files.gguf.imatrix import read_imatrix

    return read_imatrix(name)


def _opened(source: Any, *, runs_model: bool, advises: bool) -> Checkpoint:
    if runs_model:
        return open_source(source, whole_model=True, check_outline=runnable_config, check_download=_check_download)
    if advises:
        # A file's size counts the tokenizer and the other side files, so the hub is asked for those too. It refuses
        # them for what is no whole model, such as an adapter, whose tensors can still be measured.
        with suppress(ValueError):
            return open_source(source, whole_model=True)
    return open_source(source)


def _check_download(outline: Checkpoint, weight_bytes: int) -> None:
    if outline.gguf is not None:
        check_gguf_engine(calibrates=False)


def _schemes_and_presets(
    given: str | Scheme | Iterable[str | Scheme] | None,
) -> tuple[list[str | Scheme] | None, list[str]]:
    """Return the schemes to measure, or None for the usual ones, and the names of whole files."""
    if given is None:
        return None, []
    listed = [given] if isinstance(given, str | Scheme) else list(given)
    if not listed:
        raise ValueError("the list of schemes is empty; name some, or pass None for the usual ones")
    schemes = [each for each in listed if not is_preset(each)]
    presets = [str(each) for each in listed if is_preset(each)]
    for each in schemes:
        _refuse_conversion(str(each))
        _refuse_misspelt_preset(str(each))
    return schemes or None, presets


def _refuse_conversion(spelling: str) -> None:
    name = spelling.strip()
    if any(name.lower() in target.conversions for target in TARGETS.values()):
        raise ValueError(f"{name} only converts, so there is nothing to analyze: leave it out, or give it to quantize")


def _refuse_misspelt_preset(spelling: str) -> None:
    """`Scheme` refuses any other unknown name, but it knows no presets to suggest."""
    name = spelling.partition(":")[0].strip()
    presets = [preset for target in TARGETS.values() for preset in target.presets]
    meant = closest_to(name.lower(), [*FORMATS, *ALIASES, *presets])
    if meant is None or not is_preset(meant):
        return
    if meant == name.lower():
        raise ValueError(f"{meant.upper()} takes no options: those are for the schemes that 'fewbits formats' lists")
    raise ValueError(f"unknown format or preset {name!r}; did you mean {meant.upper()}?")


def _distinct(schemes: list[str | Scheme] | None, activations: ActivationScheme | None) -> list[Scheme]:
    parse = activations.weight_scheme if activations else as_scheme
    distinct = list(dict.fromkeys(map(parse, schemes or DEFAULT_SCHEMES)))
    if schemes is None and activations and not any(map(activations.goes_with, distinct)):
        distinct.append(as_scheme(activations.weights[0]))
    return distinct


def _not_a_model(preset: str, label: str) -> ValueError:
    return ValueError(
        f"{preset} names a whole file, so it needs a model's folder, hub id or GGUF, which {label} is not. "
        "Give a scheme: 'fewbits formats' lists them"
    )

"""`export`, from top to bottom. The result gets its name only once it has been read back.

open -> convert -> candidates -> check that it can be done -> text -> losses -> choose -> layout -> calibrate
-> write -> verify -> score
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from fewbits._analysis.analyze import imatrix_named
from fewbits._calibration.effort import EFFORTS
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._checkpoints.tensor import Encoder, Encoding
from fewbits._checkpoints.workers import Workers
from fewbits._engines.opening import check_runnable
from fewbits._engines.run_options import text_named
from fewbits._export import on_text, staging
from fewbits._export.context import checked_context, memory_for
from fewbits._export.conversion import Converted, converted
from fewbits._export.duration import expect_export
from fewbits._export.loading import prepare_check
from fewbits._export.options import ExportOptions, check_rules_apply, converter_for, target_for
from fewbits._export.recipe import recipe_of
from fewbits._export.resuming import ResumeFolder, resume_folder, unused_work
from fewbits._export.source import open_for_export
from fewbits._export.summary import Exported
from fewbits._export.writing import write
from fewbits._formats import FloatType, Scheme, activations_named, one_of
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed
from fewbits._planning import Plan
from fewbits._planning.activations import activation_options
from fewbits._planning.candidates import candidates, menus_of
from fewbits._planning.choosing import choose, room_for
from fewbits._planning.losses import losses_from_noise
from fewbits._planning.magnitudes import MOST_USUAL
from fewbits._planning.request import BitBudget, Request, Selection, SizeBudget, request_from, tensor_types_from
from fewbits._targets.encodings import encodings_for
from fewbits._targets.layout import Layout
from fewbits._targets.model import TargetModel
from fewbits._targets.opening import check_exportable
from fewbits._targets.presets import SchemePreset
from fewbits._targets.scanning import largest_magnitudes
from fewbits._text.names import GivenText, names_in
from fewbits._text.sources import read_text
from fewbits._words import bytes_in, counted, size_in_words

if TYPE_CHECKING:
    from concurrent.futures import Executor


def export(
    source: Any,
    scheme_or_plan: str | Scheme | Plan | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    context: int | None = None,
    pure: bool = False,
    text: GivenText | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    effort: str = "default",
    eval_text: GivenText | None = None,
    activations: str | Scheme | None = None,
    kv_cache: str | None = None,
    tensor_types: Mapping[str, str | Scheme] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    seed: int = 0,
    executor: Executor | None = None,
    device: Any = None,
    samples: int = 16,
    seq_len: int = 512,
    shard_size: int | str | None = None,
    llama_cpp: str | os.PathLike[str] | None = None,
    mmproj: bool = True,
    progress: Callable[[int, int], object] | None = None,
) -> Exported:
    """Quantize a model's weights, and write a checkpoint that a runtime loads.

    Args:
        source: a model's folder or hub id, a GGUF, or another source of `analyze`. A quantized one is decoded.
        scheme_or_plan: a scheme, a `Plan`, a name of llama-quantize's such as "Q4_K_M" or "F16" for GGUF, or one of
            llm-compressor's such as "W4A16". None with `bits` or `size`. mxfp4, nvfp4, int4 and iq4_nl search for
            their scales, unless a rule is named: "mxfp4:scale=floor".
        path: the folder or file to make. It must not exist, and gets its name only once it has been read back.
        target: "compressed-tensors" or "gguf". By default gguf if the path ends so, else the plan's, else a folder.
        bits: make the plan here, with at most these bits a value as a mean over the tensors that are quantized.
        size: or with at most these bytes of output in all, such as "4.5GB". The plan is the same as for
            the `bits` that give this size.
        context: for GGUF, a number of tokens. `size` then counts memory: the file, and the cache and buffers that
            llama.cpp needs for them.
        pure: for GGUF, give every projection one type. "Q4_K" is then that type, and not the size of a mix.
        text: what to calibrate on, in `samples` samples of `seq_len` tokens: a file, a folder, a data set on the hub, a
            list of those, or an iterable of strings or rows. With "auto" the model writes its own. A folder needs
            the `torch` extra, and a GGUF the `llama` extra. A run that is cut off goes on when it is called again.
        imatrix: in place of `text`, an importance file from llama-imatrix. This needs no torch.
        effort: how long calibration may take: "fast", "default" or "max".
        eval_text: text on whose first `samples` the written model is scored. It is never calibrated on, and needs
            the same extra, but no `text`.
        activations: what the runtime rounds each projection's inputs to: "fp8_e4m3" or "int8" by token, either with
            ":block=tensor" for a static scale, "fp8_e4m3:block=128", "nvfp4", "mxfp4" or "mxfp8".
        kv_cache: "fp8". Like static scales and nvfp4 activations, it needs `text`.
        tensor_types: by glob, a scheme for the weights that it matches, such as `{"blk.*.ffn_down*": "q6_k"}`. A budget
            chooses the others' within what that leaves.
        include, exclude: globs on the names of tensors or modules, in the source or the target. Only what
            `include` matches is quantized. A glob that matches no projection takes weights that are usually kept:
            `["*", "lm_head"]` adds the head.
        executor: runs the writing and checking, a tensor to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to quantize and calibrate.
        shard_size: the largest output file. By default that is 5 GB in a folder, and a GGUF is not split.
        llama_cpp: a checkout of llama.cpp, by default FEWBITS_LLAMA_CPP. Its converter makes a GGUF of a family that
            fewbits does not convert, and the projector of a vision or audio model.
        mmproj: whether to write that projector. It goes beside the GGUF, and `size` does not count it.
        progress: called with the work done and the work in all, in each stage.
    """
    if path is None:
        raise TypeError("export needs the path to write to")
    kind = target_for(target, path, scheme_or_plan)
    prepare_check(kind)
    request = request_from(scheme_or_plan, bits, size, kind, pure=pure)
    context = checked_context(context, kind, has_size=size is not None)
    pins = tensor_types_from(tensor_types, kind)
    if activations is not None:
        inputs = activations_named(activations)
        if _is_int8(request):
            assert isinstance(scheme_or_plan, str | Scheme)
            request = inputs.weight_scheme(scheme_or_plan)
        for glob, spelling in (tensor_types or {}).items():
            if _is_int8(pins[glob]):
                pins[glob] = inputs.weight_scheme(spelling)
    selection = Selection(
        include=as_globs(include, "include"),
        exclude=as_globs(exclude, "exclude"),
        tensor_types=pins,
        activations=activation_options(activations, kv_cache, request, kind, has_text=text is not None),
        calibrates=text is not None,
    )
    private = [*names_in(text), *names_in(eval_text), *names_in(imatrix)]
    destination = staging.vacant(path, source, *private, is_folder=kind.is_folder)

    calibration_text = text_named(text, samples, seq_len)
    calibration_effort = EFFORTS[one_of(effort, EFFORTS, "effort")]
    if text is None and effort != "default":
        raise ValueError("--effort goes with calibration: give --text a file, or auto")
    if selection.activations.input_schemes:
        # Inputs cannot be rounded well until their outliers have been moved into the weights.
        calibration_effort = calibration_effort._replace(folds_scales=True)
    if isinstance(request, FloatType) and (text is not None or imatrix is not None):
        raise ValueError(f"{scheme_or_plan} only converts, so it takes neither --text nor --imatrix")
    check_rules_apply(request, selection, has_text=text is not None, has_imatrix=imatrix is not None)

    options = ExportOptions(
        request=request,
        context=context,
        selection=selection,
        kind=kind,
        destination=destination,
        shard_size=None if shard_size is None else bytes_in(shard_size, "shard size"),
        text=calibration_text,
        imatrix=imatrix_named(imatrix, calibration_text),
        evaluation=None if eval_text is None else read_text(eval_text, samples, seq_len),
        private=private,
        converter=converter_for(llama_cpp, kind),
        writes_projector=mmproj,
        effort=calibration_effort,
        seed=checked_seed(seed),
        device=device_for_files(device),
        workers=Workers(executor, progress or (lambda done, total: None)),
    )
    for_recipe: dict[str, object] = {"text": text, "imatrix": imatrix, "eval_text": eval_text}
    if options.runs_model:
        for_recipe |= {"effort": effort, "samples": samples, "seq_len": seq_len}
    for_recipe |= {"activations": activations, "kv_cache": kv_cache}
    for_recipe["tensor_type"] = [f"{glob}={spelling}" for glob, spelling in (tensor_types or {}).items()]
    for_recipe |= {"include": selection.include, "exclude": selection.exclude, "seed": seed}
    return _export(source, options, for_recipe)


def _is_int8(request: object) -> bool:
    return isinstance(request, Scheme) and request.format.name == "int8"


def _export(source: Any, options: ExportOptions, for_recipe: Mapping[str, object]) -> Exported:
    # Open.
    checkpoint = open_for_export(source, options)
    check_exportable(checkpoint)
    notes = staging.clear_leftovers(options.destination)
    if options.text is None:
        notes += unused_work(options.destination)

    # Convert.
    with (
        resume_folder(options.destination) if options.text else nullcontext() as work,
        converted(checkpoint, work, options) as conversion,
    ):
        if conversion.is_by_converter:
            for_recipe = {**for_recipe, "llama_cpp": "DIR"}
        if options.context is not None:
            assert isinstance(options.request, SizeBudget)
            memory = memory_for(conversion.model, options.context)
            options = replace(options, request=replace(options.request, memory=memory))
        written = _quantize(checkpoint, conversion, work, options, for_recipe)
    notes += conversion.notes
    if work:
        notes += work.notes
    return replace(written, notes=[*written.notes, *notes])


def _quantize(
    original: Checkpoint,
    conversion: Converted,
    work: ResumeFolder | None,
    options: ExportOptions,
    for_recipe: Mapping[str, object],
) -> Exported:
    request = options.request
    budget = request if isinstance(request, BitBudget | SizeBudget) else None
    model = conversion.model
    if options.selection.activations.input_schemes:
        model = model.with_rounded_inputs()
    importance, notes = options.imatrix.for_tensors(model.source, model.source) if options.imatrix else ({}, [])

    # Candidates. Without a budget each weight has only one, so the smallest layout is the export's.
    found = candidates(model, request, options.selection)
    weight_bytes = room_for(found, budget) if budget else found.bytes_of(found.smallest)
    layout = model.layout(found.assignment(found.smallest))
    if options.runs_model:
        check_runnable(model.source, calibrates=options.text is not None)
    expected_bytes = expect_export(found, weight_bytes, options)

    # Check that it can be done.
    largest = largest_magnitudes(layout.tensors, model.target.architecture, options.workers)
    if budget is None:
        _check_can_write(layout, _encoder(model, layout, options)(largest), options)
    elif any(largest[name] > MOST_USUAL for name in layout.schemes):
        # The candidates came from a sample, which may have missed that value.
        found = candidates(model, budget, options.selection, scanned=largest)
        room_for(found, budget)

    # Text.
    session = None
    engine = None
    if options.text and work:
        session = on_text.start_session(model.source, options.text, work, options, expected_bytes)
        engine = session.engine
    elif options.evaluation:
        engine = on_text.open_to_score(model.source, options.evaluation, options, expected_bytes)

    # Losses, choose, layout.
    if budget is None:
        choice = choose(found, request)
    else:
        if session:
            losses = on_text.predicted_losses(session, model.source, menus_of(found), options)
        else:
            losses = losses_from_noise(model, menus_of(found), importance, options.workers)
        choice = choose(found, budget, losses)
        layout = model.layout(choice.assignment)
    encode = _encoder(model, layout, options)
    encodings = encode(largest)
    if budget is not None:
        _check_can_write(layout, encodings, options)

    # Calibrate.
    tensors = on_text.calibrate(session, layout, encodings, encode, options) if session else layout.tensors

    # Write, verify, score.
    recipe = recipe_of(model.source, request, options.kind, for_recipe)
    written = write(choice, layout, tensors, encodings, engine, recipe, conversion.projector, options)

    notes = [*model.source.notes, *written.notes, *notes, *layout.notes]
    notes += _notes_on_result(written, original, found.selection, choice.schemes, model, options)
    if engine:
        notes += engine.notes
    return replace(written, plan=choice.plan() if budget else None, notes=notes)


def _encoder(model: TargetModel, layout: Layout, options: ExportOptions) -> Encoder:
    importance = options.imatrix.for_tensors(layout.tensors, model.source)[0] if options.imatrix else {}
    return partial(
        encodings_for,
        layout.schemes,
        target=model.target,
        without_tensor_scale=layout.without_tensor_scale,
        importance=importance,
        seed=options.seed,
        device=options.device,
        calibrating=options.text is not None,
    )


def _check_can_write(layout: Layout, encodings: Mapping[str, Encoding], options: ExportOptions) -> None:
    if not options.kind.is_folder:
        for name in layout.files:
            staging.vacant(options.destination.with_name(name), is_folder=False)
    weights = layout.quantized(encodings)
    staging.check_room(options.destination, sum(map(layout.tensor_bytes, weights.tensors)))
    layout.dry_run_load(weights)


def _notes_on_result(
    written: Exported,
    original: Checkpoint,
    selection: Selection,
    schemes: Mapping[str, Scheme],
    model: TargetModel,
    options: ExportOptions,
) -> list[str]:
    notes = []
    role = model.target.architecture.role
    if schemes and all(name in selection.include and not role(name).is_projection for name in schemes):
        notes.append("Add --include '*' to quantize the projections too: --include takes only what it matches.")
    unpinned = [scheme for name, scheme in schemes.items() if role(name).is_projection and name not in selection.pinned]
    notes += _on_fallbacks(options.request, unpinned)
    if original.is_quantized:
        source_bytes = sum(file.stat().st_size for file in original.files)
        if 0 < source_bytes < written.nbytes:
            notes.append(f"The export is larger than its source, which has {size_in_words(source_bytes)}.")
    if options.size_limit is not None and written.nbytes < 0.9 * options.size_limit:
        limit = size_in_words(options.size_limit)
        room = f"the {limit} that the context leaves" if written.memory else limit
        notes.append(f"That is well below {room}: no better mix of types fits in between.")
    return notes


def _on_fallbacks(request: Request, of_projections: list[Scheme]) -> list[str]:
    """Say where the projections did not get the scheme that was named."""
    if not isinstance(request, Scheme | SchemePreset):
        return []
    named = request.weights if isinstance(request, SchemePreset) else request
    others = Counter(scheme for scheme in of_projections if scheme != named)
    notes = []
    for scheme, count in others.items():
        if isinstance(request, SchemePreset):
            change = f"{request.name} has groups of {scheme.format.block} here"
        else:
            change = f"{named} fell back to {scheme.format.name} in {counted(count, 'projection')}"
        notes.append(f"{change}: {named.format.block} does not divide all the rows.")
    return notes

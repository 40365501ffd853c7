"""`export`, from top to bottom. The result gets its name only once it has been read back.

open -> convert -> candidates -> check that it can be done -> text -> losses -> choose -> layout -> calibrate
-> write -> verify -> score

Each request is a rung, and a ladder has several. Every stage does for all of them at once what does not depend on one.
"""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast, overload

from fewbits._analysis.analyze import imatrix_named
from fewbits._calibration.effort import EFFORTS
from fewbits._calibration.rungs import Calibrated
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._checkpoints.tensor import Encoder, Encoding
from fewbits._checkpoints.workers import Workers
from fewbits._engines.opening import check_runnable
from fewbits._engines.run_options import text_named
from fewbits._export import on_text, staging
from fewbits._export.context import checked_context, memory_for
from fewbits._export.conversion import Converted, converted
from fewbits._export.duration import expect_export
from fewbits._export.ladder_folder import LadderFolder
from fewbits._export.ladder_requests import asks_for_ladder, ladder_requests, ladder_target, tag_of
from fewbits._export.ladder_summary import Ladder
from fewbits._export.loading import prepare_check
from fewbits._export.options import ExportOptions, check_rules_apply, converter_for, size_limit_of, target_for
from fewbits._export.recipe import recipe_of
from fewbits._export.resuming import ResumeFolder, resume_folder, unused_work
from fewbits._export.rung import Rung
from fewbits._export.source import open_for_export
from fewbits._export.summary import Exported
from fewbits._export.writing import Place, Written, write
from fewbits._formats import FloatType, Scheme, activations_named, one_of
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed
from fewbits._ops.slabs import Importance
from fewbits._planning import Plan
from fewbits._planning.activations import activation_options
from fewbits._planning.candidates import Candidates, Menus, candidates, menus_of
from fewbits._planning.choosing import choose, room_for
from fewbits._planning.losses import Losses, losses_from_noise
from fewbits._planning.magnitudes import MOST_USUAL
from fewbits._planning.request import BitBudget, Request, Selection, SizeBudget, request_from, tensor_types_from
from fewbits._progress import Stage, expect
from fewbits._targets.encodings import encodings_for
from fewbits._targets.layout import Layout
from fewbits._targets.memory import ContextMemory
from fewbits._targets.model import TargetModel
from fewbits._targets.opening import check_exportable
from fewbits._targets.presets import SchemePreset
from fewbits._targets.scanning import largest_magnitudes
from fewbits._targets.target import Target
from fewbits._text.names import GivenText, names_in
from fewbits._text.sources import read_text
from fewbits._words import bytes_in, counted, size_in_words

if TYPE_CHECKING:
    from concurrent.futures import Executor

_LOSSES = "losses.json"
_Path = str | os.PathLike[str]
_Several = list[Any] | tuple[Any, ...]


@overload
def export(source: Any, scheme_or_plan: _Several, path: _Path, **options: Any) -> Ladder: ...


@overload
def export(
    source: Any, scheme_or_plan: Any = None, path: _Path | None = None, *, size: _Several, **options: Any
) -> Ladder: ...


@overload
def export(
    source: Any,
    scheme_or_plan: str | Scheme | Plan | None = None,
    path: _Path | None = None,
    *,
    size: int | str | None = None,
    **options: Any,
) -> Exported: ...


def export(  # type: ignore[misc]
    source: Any,
    scheme_or_plan: str | Scheme | Plan | Sequence[str | Scheme] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    bits: float | None = None,
    size: int | str | Sequence[int | str] | None = None,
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
) -> Exported | Ladder:
    """Quantize a model's weights, and write a checkpoint that a runtime loads.

    A list of schemes, or of sizes, or both, makes a ladder: `path` is then a folder with a GGUF for each,
    a card and an imatrix. The files share the work that does not depend on their types.

    Args:
        source: a model's folder or hub id, a GGUF, or another source of `analyze`. A quantized one is decoded.
        scheme_or_plan: a scheme, a `Plan`, a name of llama-quantize's such as "Q4_K_M" or "F16" for GGUF, or one of
            llm-compressor's such as "W4A16". None with `bits` or `size`. mxfp4, nvfp4, int4, iq4_nl and MLX's
            formats search for their scales, unless a rule is named: "mxfp4:scale=floor".
        path: the folder or file to make. It must not exist, and gets its name only once it has been read back.
        target: "compressed-tensors", "gguf" or "mlx". By default gguf if the path ends so, else the plan's, else mlx
            for mlx2 to mlx8, else compressed-tensors.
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
    is_ladder = asks_for_ladder(scheme_or_plan, size)
    kind = ladder_target(target, path) if is_ladder else target_for(target, path, scheme_or_plan)
    prepare_check(kind)
    if is_ladder:
        requests = ladder_requests(scheme_or_plan, bits, size, pure=pure)
    else:
        requests = (request_from(scheme_or_plan, bits, cast("int | str | None", size), kind, pure=pure),)
    context = checked_context(context, kind, has_size=size not in (None, [], ()))
    pins = tensor_types_from(tensor_types, kind)
    if activations is not None:
        inputs = activations_named(activations)
        if _is_int8(requests[0]) and not is_ladder:
            assert isinstance(scheme_or_plan, str | Scheme)
            requests = (inputs.weight_scheme(scheme_or_plan),)
        for glob, spelling in (tensor_types or {}).items():
            if _is_int8(pins[glob]):
                pins[glob] = inputs.weight_scheme(spelling)
    selection = Selection(
        include=as_globs(include, "include"),
        exclude=as_globs(exclude, "exclude"),
        tensor_types=pins,
        activations=activation_options(activations, kv_cache, requests[0], kind, has_text=text is not None),
        calibrates=text is not None,
    )
    private = [*names_in(text), *names_in(eval_text), *names_in(imatrix)]
    destination = staging.vacant(path, source, *private, is_folder=kind.is_folder or is_ladder)

    calibration_text = text_named(text, samples, seq_len)
    calibration_effort = EFFORTS[one_of(effort, EFFORTS, "effort")]
    if text is None and effort != "default":
        raise ValueError("--effort goes with calibration: give --text a file, or auto")
    if selection.activations.input_schemes:
        # Inputs cannot be rounded well until their outliers have been moved into the weights.
        calibration_effort = calibration_effort._replace(folds_scales=True)
    only_converts = all(isinstance(request, FloatType) for request in requests)
    if only_converts and (text is not None or imatrix is not None):
        name = tag_of(requests[0]) if is_ladder else scheme_or_plan
        raise ValueError(f"{name} only converts, so it takes neither --text nor --imatrix")
    if only_converts and is_ladder and pins:
        raise ValueError("in a ladder F16 and BF16 only convert, so --tensor-type has no rung to apply to")
    for request in requests:
        check_rules_apply(request, selection, kind, has_text=text is not None, has_imatrix=imatrix is not None)

    options = ExportOptions(
        requests=requests,
        is_ladder=is_ladder,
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


def _export(source: Any, options: ExportOptions, for_recipe: Mapping[str, object]) -> Exported | Ladder:
    # Open.
    checkpoint = open_for_export(source, options)
    check_exportable(checkpoint)
    notes = staging.clear_leftovers(options.destination)
    has_text = options.text is not None
    if not has_text:
        notes += unused_work(options.destination)

    # Convert.
    keeps_work = has_text or options.is_ladder
    with (
        resume_folder(options.destination, has_text=has_text) if keeps_work else nullcontext() as work,
        converted(checkpoint, work, options) as conversion,
    ):
        if conversion.is_by_converter:
            for_recipe = {**for_recipe, "llama_cpp": "DIR"}
        if options.context is not None:
            memory = memory_for(conversion.model, options.context)
            options = replace(options, requests=tuple(_counting(memory, request) for request in options.requests))
        written = _quantize(checkpoint, conversion, work, options, for_recipe)
    notes += conversion.notes
    if work:
        notes += work.notes
    return replace(written, notes=[*written.notes, *notes])


def _counting(memory: ContextMemory, request: Request) -> Request:
    """A preset in a ladder keeps its own size."""
    if isinstance(request, SizeBudget) and isinstance(request.limit, int):
        return replace(request, memory=memory)
    return request


def _quantize(
    original: Checkpoint,
    conversion: Converted,
    work: ResumeFolder | None,
    options: ExportOptions,
    for_recipe: Mapping[str, object],
) -> Exported | Ladder:
    requests = options.requests
    model = conversion.model
    if options.selection.activations.input_schemes:
        model = model.with_rounded_inputs()
    source = model.source
    importance, imatrix_notes = options.imatrix.for_tensors(source, source) if options.imatrix else ({}, [])
    selection = options.selection._replace(in_imatrix=frozenset(importance))

    # Candidates. Without a budget each weight has only one, so the smallest layout is the export's.
    models = [model.with_output(options.output_for(request)) for request in requests]
    all_found = [
        candidates(own, request, _selection_for(request, selection, options))
        for own, request in zip(models, requests, strict=True)
    ]
    weight_bytes = [_weight_bytes(found, request) for found, request in zip(all_found, requests, strict=True)]
    layouts = [own.layout(found.assignment(found.smallest)) for own, found in zip(models, all_found, strict=True)]
    if options.runs_model:
        check_runnable(source, calibrates=options.text is not None)
    expected_sizes = expect_export(all_found, weight_bytes, options)

    # Check that it can be done.
    all_largest = _scan(all_found, layouts, options)
    for number, request in enumerate(requests):
        layout = layouts[number]
        largest = all_largest[number]
        if not isinstance(request, BitBudget | SizeBudget):
            _check_can_write(layout, _encoder(model, layout, options)(largest), options)
            continue
        if options.text and options.kind.loader_lacks_families:
            # A budget's own layout is known only after the pass over the text.
            layout.dry_run_load(layout.outlined({}))
        if any(largest[name] > MOST_USUAL for name in layout.schemes):
            # The candidates came from a sample, which may have missed that value.
            all_found[number] = candidates(models[number], request, selection, scanned=largest)
            room_for(all_found[number], request)
    disk = sum(expected_sizes)
    ladder = LadderFolder(original, conversion, work, options) if options.is_ladder and work else None
    if ladder:
        disk += ladder.more_disk()
        if not options.runs_model:
            staging.check_room(options.destination, disk, "the ladder")

    # Text.
    session = None
    engine = None
    if options.text and work:
        # Calibration has its own copy of each rung's weights, until that rung is written.
        session = on_text.start_session(source, options.text, work, options, disk + max(expected_sizes))
        engine = session.engine
    elif options.evaluation:
        engine = on_text.open_to_score(source, options.evaluation, options, disk)

    # Losses.
    has_budget = [isinstance(request, BitBudget | SizeBudget) for request in requests]
    menus = menus_of(*compress(all_found, has_budget))
    gradients_folder = None
    if not any(has_budget):
        losses = None
    elif session:
        losses, gradients_folder = on_text.predict(session, source, menus, menus_of(*all_found).keys(), options)
    elif ladder and work:
        folder = work.stage("analysis", ladder.inputs, menus)
        losses = _kept_losses_from_noise(model, menus, importance, folder, options)
    else:
        losses = losses_from_noise(model, menus, importance, options.workers)

    # Choose, layout.
    rungs = []
    for number, request in enumerate(requests):
        choice = choose(all_found[number], request, losses if has_budget[number] else None)
        tag = ""
        layout = layouts[number]
        if ladder:
            tag, layout = ladder.named_layout(models[number], request, choice.assignment)
        elif has_budget[number]:
            layout = models[number].layout(choice.assignment)
        encode = _encoder(model, layout, options)
        encodings = encode(all_largest[number])
        if has_budget[number]:
            _check_can_write(layout, encodings, options)
        own_options = _of_one_rung(for_recipe, request) if ladder else for_recipe
        recipe = recipe_of(source, [request], options.kind, own_options)
        rungs.append(Rung(request, tag, all_found[number].selection, choice, layout, encodings, encode, recipe))
    unfinished = ladder.unfinished(rungs, engine, session.inputs if session else None) if ladder else rungs

    # Calibrate.
    calibration = on_text.calibrate(session, rungs, unfinished, gradients_folder, options) if session else None

    # Write, verify, score.
    def write_rung(rung: Rung, place: Place) -> Written:
        calibrated = Calibrated(rung.layout.tensors, [])
        if calibration:
            calibrated = calibration.rungs.get(rung.tag, calibrated)
        exported, figures = write(rung, calibrated.tensors, engine, place, options)
        notes = [*source.notes, *exported.notes, *imatrix_notes, *rung.layout.notes]
        notes += _notes_on_result(exported, original, rung)
        notes += calibrated.notes
        if engine:
            notes += dict.fromkeys(engine.notes)
        return Written(replace(exported, plan=rung.plan(), notes=notes), figures)

    if ladder is None:
        return write_rung(rungs[0], Place(options.destination, conversion.projector)).exported
    for rung in unfinished:
        ladder.keep(rung, partial(write_rung, rung))
        if calibration:
            calibration.discard(rung.tag)
    imatrix = calibration.imatrix if calibration else options.imatrix
    return ladder.publish(rungs, imatrix, recipe_of(source, requests, options.kind, for_recipe))


def _selection_for(request: Request, selection: Selection, options: ExportOptions) -> Selection:
    """A file that a ladder names F16 or BF16 is taken for the original, so no pin may quantize a part of it."""
    if options.is_ladder and isinstance(request, FloatType):
        return selection._replace(tensor_types={})
    return selection


def _weight_bytes(found: Candidates, request: Request) -> int:
    """Refuse a budget that cannot be met."""
    if isinstance(request, BitBudget | SizeBudget):
        return room_for(found, request)
    return found.bytes_of(found.smallest)


def _scan(all_found: Sequence[Candidates], layouts: Sequence[Layout], options: ExportOptions) -> list[dict[str, float]]:
    """Return each rung's largest magnitudes. Only a rung that rounds weights to another float needs its own pass."""
    by_dtypes: dict[object, dict[str, float]] = {}
    all_largest = []
    for found, layout in zip(all_found, layouts, strict=True):
        dtypes = frozenset(found.dtypes.items())
        if dtypes not in by_dtypes:
            by_dtypes[dtypes] = largest_magnitudes(layout.tensors, found.model.target.architecture, options.workers)
        all_largest.append(by_dtypes[dtypes])
    return all_largest


def _kept_losses_from_noise(
    model: TargetModel, menus: Menus, importance: Mapping[str, Importance], folder: Path, options: ExportOptions
) -> Losses:
    """Measure them, unless an earlier run has."""
    kept = KeptFiles(folder / "losses")
    if _LOSSES not in kept.names:
        measured = losses_from_noise(model, menus, importance, options.workers).by_tensor
        in_order = {name: [float(measured[name][scheme]) for scheme in menu] for name, menu in menus.items()}
        kept.write(_LOSSES, [json.dumps(in_order).encode()])
        kept.commit()
    expect({Stage.MEASURE: 0})
    in_order = json.loads((kept.folder / _LOSSES).read_bytes())
    by_tensor = {name: dict(zip(menu, in_order[name], strict=True)) for name, menu in menus.items()}
    return Losses(by_tensor, is_kl=False, noise={})


def _of_one_rung(for_recipe: Mapping[str, object], request: Request) -> Mapping[str, object]:
    """A ladder's rung that only converts was not calibrated, and has no pins."""
    if isinstance(request, FloatType):
        unused = ["text", "imatrix", "effort", "tensor_type"]
        if for_recipe["eval_text"] is None:
            unused += ["samples", "seq_len"]
        return {option: value for option, value in for_recipe.items() if option not in unused}
    return for_recipe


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
    """A ladder checks the disk for all its rungs together, and its folder is new."""
    weights = layout.quantized(encodings)
    if not options.is_ladder:
        if not options.kind.is_folder:
            for name in layout.files:
                staging.vacant(options.destination.with_name(name), is_folder=False)
        staging.check_room(options.destination, sum(map(layout.tensor_bytes, weights.tensors)))
    layout.dry_run_load(weights)


def _notes_on_result(written: Exported, original: Checkpoint, rung: Rung) -> list[str]:
    notes = []
    schemes = rung.choice.schemes
    selection = rung.selection
    role = rung.choice.model.target.architecture.role
    if schemes and all(name in selection.include and not role(name).is_projection for name in schemes):
        notes.append("Add --include '*' to quantize the projections too: --include takes only what it matches.")
    unpinned = [scheme for name, scheme in schemes.items() if role(name).is_projection and name not in selection.pinned]
    notes += _on_fallbacks(rung.request, unpinned, rung.choice.model.target)
    if original.is_quantized:
        source_bytes = sum(file.stat().st_size for file in original.files)
        if 0 < source_bytes < written.nbytes:
            notes.append(f"The export is larger than its source, which has {size_in_words(source_bytes)}.")
    size_limit = size_limit_of(rung.request)
    if size_limit is not None and written.nbytes < 0.9 * size_limit:
        limit = size_in_words(size_limit)
        room = f"the {limit} that the context leaves" if written.memory else limit
        notes.append(f"That is well below {room}: no better mix of types fits in between.")
    return notes


def _on_fallbacks(request: Request, of_projections: list[Scheme], target: Target) -> list[str]:
    """Say where the projections did not get the scheme that was named."""
    if not isinstance(request, Scheme | SchemePreset):
        return []
    named = request.weights if isinstance(request, SchemePreset) else request
    others = Counter(scheme for scheme in of_projections if scheme != named)
    notes = []
    for scheme, count in others.items():
        if isinstance(request, SchemePreset):
            cause = f"{named.format.block} does not divide all the rows"
            notes.append(f"{request.name} has groups of {scheme.format.block} here: {cause}.")
        else:
            notes.append(target.fallback_note(named, scheme, counted(count, "projection")))
    return notes

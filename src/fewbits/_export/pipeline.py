"""`export`: open, plan, arrange, calibrate, convert, write and verify. Only then does the result get its name."""

from __future__ import annotations

import math
import operator
import os
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from fewbits._analysis.analyze import imatrix_named
from fewbits._analysis.weights import Options
from fewbits._calibration.effort import EFFORTS
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.matrices import matrices_of
from fewbits._checkpoints.runtime_rounding import is_cache
from fewbits._checkpoints.selection import Globs, as_globs
from fewbits._checkpoints.workers import Workers
from fewbits._engines.transformers.opening import Run, check_runnable, text_named
from fewbits._export import staging
from fewbits._export.budget import plan_within
from fewbits._export.drafts import Draft, Drafter
from fewbits._export.duration import expect_export
from fewbits._export.on_text import OnText
from fewbits._export.recipe import recipe_of
from fewbits._export.resuming import resume_folder, unused_work
from fewbits._export.sizing import losses_from_weights, plan_for_size
from fewbits._export.summary import Exported, count_values, kept_weights
from fewbits._export.wanted import Budget, Size, Wanted, check_rules_apply, label_of, target_for, wanted_from
from fewbits._formats import FloatType, Scheme, activations_named, one_of
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan
from fewbits._planning.activations import asked_rounding
from fewbits._progress import Stage, begin
from fewbits._targets import contents
from fewbits._targets.target import Output, Writer
from fewbits._text.names import GivenText, names_in
from fewbits._text.sources import HELD_BACK, read_text
from fewbits._words import bytes_in, size_in_words

if TYPE_CHECKING:
    from concurrent.futures import Executor
    from pathlib import Path


def export(
    source: Any,
    scheme_or_plan: str | Scheme | Plan | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    text: GivenText | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    effort: str = "default",
    eval_text: GivenText | None = None,
    activations: str | Scheme | None = None,
    kv_cache: str | None = None,
    include: Globs = None,
    exclude: Globs = None,
    seed: int = 0,
    executor: Executor | None = None,
    device: Any = None,
    samples: int = 16,
    seq_len: int = 512,
    shard_size: int | str | None = None,
    shard_bytes: int = 5_000_000_000,
    progress: Callable[[int, int], object] | None = None,
) -> Exported:
    """Quantize a model's weights, and write a checkpoint that a runtime loads.

    Args:
        source: a model's folder or hub id, a GGUF, or another source of `analyze`. A quantized one is decoded.
        scheme_or_plan: for GGUF also a preset such as "q4_k_m", or "f16" or "bf16". None with `bits` or `size`.
        path: the folder or file to make. It must not exist, and gets its name only once it has been read back.
        target: "compressed-tensors" or "gguf". By default gguf if the path ends so, else the plan's, else a folder.
        bits: make the plan here, with at most these bits a value as a mean over the tensors that are quantized.
        size: or with at most these bytes of output in all, such as "4.5GB". The embedding and head take part.
        text: what to calibrate on, in `samples` samples of `seq_len` tokens: a file, a folder, a data set on the hub, a
            list of those, or an iterable of strings or rows. With "auto" the model writes its own. This needs torch.
            A run that is cut off goes on when it is called again.
        imatrix: in place of `text`, an importance file from llama-imatrix. This needs no torch.
        effort: how long calibration may take: "fast", "default" or "max".
        eval_text: text on which the written model is scored. It is never calibrated on.
        activations: what the runtime rounds each projection's inputs to: "fp8_e4m3" or "int8" by token, either with
            ":block=tensor" for a static scale, "fp8_e4m3:block=128", "nvfp4", "mxfp4" or "mxfp8".
        kv_cache: "fp8". Like static scales and nvfp4 activations, it needs `text`.
        include, exclude: globs on the names of tensors or modules. Only what `include` matches is quantized. A glob
            that matches no projection takes weights that are usually kept: `["*", "lm_head"]` adds the head.
        executor: runs the writing and checking, a tensor to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to quantize and calibrate.
        shard_size: the largest output file. A GGUF is split only if this is given.
        shard_bytes: the same for a folder, where `shard_size` is not given.
        progress: called with the work done and the work in all, in each stage.
    """
    if path is None:
        raise TypeError("export needs the path to write to")
    kind, progress = target_for(target, path, scheme_or_plan), progress or (lambda done, total: None)
    if activations is not None and kind.holds_rounding and isinstance(scheme_or_plan, str | Scheme):
        scheme_or_plan = activations_named(activations).weight_scheme(scheme_or_plan)
    wanted, globs = (
        wanted_from(scheme_or_plan, bits, size, kind),
        (as_globs(include, "include"), as_globs(exclude, "exclude")),
    )
    if operator.index(shard_bytes) < 1:
        raise ValueError(f"shard_bytes must be at least 1, not {shard_bytes}")
    largest_file = bytes_in(shard_size, "shard size") if shard_size is not None else shard_bytes * kind.is_folder
    asked = asked_rounding(activations, kv_cache, wanted, kind, has_text=text is not None)
    menu, workers = asked.menu(kind.menu), Workers(executor, progress)
    options = Options(menu, *globs, checked_seed(seed), None, workers, device_for_files(device))
    private = [*names_in(text), *names_in(eval_text), *names_in(imatrix)]
    destination = staging.vacant(path, source, *private, is_folder=kind.is_folder)
    corpus, how_hard = text_named(text, samples, seq_len), EFFORTS[one_of(effort, EFFORTS, "effort")]
    if corpus is None and (eval_text is not None or effort != "default"):
        raise ValueError("--effort and --eval-text go with calibration: give --text a file, or auto")
    if asked.input_schemes:
        # Inputs cannot be rounded well until their outliers have been moved into the weights.
        how_hard = how_hard._replace(folds_scales=True)
    if isinstance(wanted, FloatType) and (corpus is not None or imatrix is not None):
        raise ValueError(f"{scheme_or_plan} only converts, so it takes neither --text nor --imatrix")
    check_rules_apply(wanted, has_text=corpus is not None, has_imatrix=imatrix is not None)
    evaluation = None if eval_text is None else read_text(eval_text, HELD_BACK, seq_len)

    output = Output(destination.name, largest_file or None, label_of(wanted), imatrix_named(imatrix, corpus))
    drafter = Drafter(source, kind, output, options, asked, calibrates=corpus is not None, private=private)
    drafter.notes += staging.clear_leftovers(destination) + (unused_work(destination) if corpus is None else [])
    sampling = {} if corpus is None else {"effort": effort, "samples": samples, "seq_len": seq_len}
    files = {"text": text, "imatrix": imatrix, "eval_text": eval_text}
    others = {"activations": activations, "kv_cache": kv_cache, "include": globs[0], "exclude": globs[1], "seed": seed}
    recipe = recipe_of(drafter.source, wanted, kind.name, files | sampling | others)
    if corpus is None:
        expect_export(drafter, wanted, calibrates=False)
        return _export(drafter, wanted, destination, recipe, None)
    check_runnable(drafter.source)
    # The disk must hold the export, and calibration's own copy of its weights.
    disk, stages = (
        2 * expect_export(drafter, wanted, calibrates=True),
        (Stage.PREDICT,) * isinstance(wanted, Budget | Size),
    )
    run = Run(progress, options.seed, options.device, stages, evaluation=evaluation, more_disk=disk)
    with resume_folder(destination) as work:
        return _export(drafter, wanted, destination, recipe, OnText(drafter, wanted, corpus, how_hard, run, work))


def _export(drafter: Drafter, wanted: Wanted, destination: Path, recipe: str, on_text: OnText | None) -> Exported:
    writer, workers, is_folder = drafter.writer, drafter.options.workers, drafter.target.is_folder
    settled = _planned(wanted, drafter, on_text) if isinstance(wanted, Budget | Size) else wanted
    draft = drafter.draft(settled)
    files = None if is_folder else [*draft.file_sizes]
    for name in files or ():
        staging.vacant(destination.with_name(name), is_folder=False)
    staging.check_room(destination, sum(map(writer.nbytes, draft.converted().tensors)))
    writer.dry_run_load(draft.converted())

    checkpoint = draft.arranged if on_text is None else on_text.calibrate(draft)
    converted = draft.converted(checkpoint)
    adapters_fit = not _has_folded_scales(draft.arranged, checkpoint)
    nbytes = sum(writer.file_sizes(converted).values())
    if isinstance(wanted, Size) and isinstance(wanted.limit, int) and nbytes > wanted.limit:
        raise contents.VerificationError(
            f"calibration widened some scales, to {nbytes:,} bytes in all; give a larger size"
        )

    architecture, quantized = drafter.target.architecture, [tensor for tensor in converted.tensors if tensor.encoding]
    values, total = sum(math.prod(tensor.shape) for tensor in quantized), count_values(converted, architecture)
    overall_bits = 8 * sum(map(writer.nbytes, converted.tensors)) / total

    with staging.staged(destination, files) as stage:
        begin(Stage.WRITE)
        slots, encodings = writer.lay_out(converted, stage), {t.name: t.encoding for t in converted.tensors}
        sums = workers.run(
            contents.write, [checkpoint], [((name,), encodings[name], slots[name]) for name in converted]
        )
        begin(Stage.VERIFY)
        written = _read_back(writer, stage)
        checks = [((n, n), encodings[n], own, slots[n].is_exact) for n, own in zip(converted, sums, strict=True)]
        workers.run(contents.verify, [checkpoint, written], checks)
        begin(Stage.LOAD)
        loading = writer.check_loading(stage)
        changed = {name: written[name] for name in converted if converted[name] is not draft.arranged[name]}
        score = None if on_text is None else on_text.score(draft, changed)
        # Not after: what is slow to reach the disk must be there before anything looks complete.
        staging.flush(stage)
        figures: dict[str, float | str] = {"bits_per_value": overall_bits, "quantized_share": values / total}
        if not adapters_fit:
            figures["adapters"] = "do not fit: channel scales were folded"
        if on_text and score:
            figures.update(on_text.figures(score))
        writer.complete(stage, recipe, figures)

    notes = [*drafter.source.notes, *_notes(drafter, draft), *drafter.notes, *writer.notes]
    if isinstance(wanted, Size) and isinstance(wanted.limit, int) and nbytes < 0.9 * wanted.limit:
        notes.append(f"That is well below {size_in_words(wanted.limit)}: no better mix of types fits in between.")
    return Exported(
        path=destination.with_name(files[0]) if files else destination,
        nbytes=nbytes,
        tensors=len(quantized),
        bits=8 * sum(map(_quantized_bytes, quantized)) / values if values else overall_bits,
        share=values / total,
        overall_bits=overall_bits,
        kept=kept_weights(converted, architecture, _by_arranged_name(drafter, draft.assignment.kept)),
        plan=settled if isinstance(settled, Plan) and settled is not wanted else None,
        activations=dict(Counter(each.name for site, each in draft.rounding.items() if not is_cache(site))),
        kv_cache="fp8" if any(map(is_cache, draft.rounding)) else None,
        adapters_fit=adapters_fit,
        loading=loading,
        serving=writer.serving,
        score=score,
        scored_on=on_text.scored_on if on_text and score else None,
        notes=notes + (on_text.model.notes + on_text.work.notes if on_text else []),
    )


def _planned(budget: Budget | Size, drafter: Drafter, on_text: OnText | None) -> Plan:
    if isinstance(budget, Budget):
        return (on_text.plan_within if on_text else plan_within)(budget, drafter)
    losses = on_text.losses if on_text else partial(losses_from_weights, drafter)
    return plan_for_size(budget, drafter, losses, is_kl=on_text is not None)


def _has_folded_scales(before: Checkpoint, after: Checkpoint) -> bool:
    """Every layer with a fold has one into a norm, which nothing else changes."""
    norms = (tensor for tensor in before.tensors if len(tensor.shape) == 1 and tensor.name.endswith(".weight"))
    return any(after[norm.name] is not norm for norm in norms)


def _by_arranged_name(drafter: Drafter, reasons: Mapping[str, str]) -> dict[str, str]:
    source, architecture = drafter.source, drafter.target.architecture
    return {
        part: reason for name, reason in reasons.items() for part in (name, *matrices_of(source[name], architecture))
    }


def _read_back(writer: Writer, stage: Path) -> Checkpoint:
    try:
        return writer.read(stage)
    except ValueError as error:
        raise contents.VerificationError(f"the export cannot be read back, so nothing was written: {error}") from None


def _quantized_bytes(tensor: Tensor) -> int:
    assert tensor.encoding is not None
    scheme, count = tensor.encoding.scheme, math.prod(tensor.shape)
    # With an exponent, its float16 scales are stored as float32.
    widening = 2 * count // scheme.format._block_in(tensor.shape[1]) if tensor.encoding.exponent else 0
    return stored_bytes(tensor.shape, 1, scheme) + widening


def _notes(drafter: Drafter, draft: Draft) -> list[str]:
    target = drafter.target
    schemes = draft.assignment.schemes
    include = drafter.options.include
    notes = []
    if schemes and all(name in include and not target.architecture.role(name).is_projection for name in schemes):
        notes.append("Add --include '*' to quantize the projections too: --include takes only what it matches.")
    if 0 < drafter.quantized_bytes < draft.nbytes:
        notes.append(f"The export is larger than its source, which has {size_in_words(drafter.quantized_bytes)}.")
    return notes

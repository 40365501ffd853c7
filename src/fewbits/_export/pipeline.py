"""`export`: open, plan, arrange, calibrate, convert, write and verify. Only then does the result get its name."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from fewbits._analysis.selection import Globs, as_globs, idle_globs, natural_order
from fewbits._analysis.weights import Options
from fewbits._analysis.workers import Workers
from fewbits._architectures import Architecture, Role
from fewbits._architectures.inspection import inspected
from fewbits._calibration.effort import EFFORTS
from fewbits._checkpoints import Checkpoint, Tensor, contents, open_source
from fewbits._checkpoints.model_folder import check_whole_model
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.target import Target, Writer, objection_to_scheme
from fewbits._checkpoints.targets import target_named
from fewbits._checkpoints.tensor import Encoding
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._export import staging
from fewbits._export.assignment import assign
from fewbits._export.budget import Budget, plan_within
from fewbits._export.encodings import encodings_for
from fewbits._export.on_text import OnText
from fewbits._export.resuming import kept_work
from fewbits._export.summary import Exported, count_values, kept_weights
from fewbits._formats import Scheme, as_scheme, one_of
from fewbits._llm.opening import Run, text_named
from fewbits._llm.text import HELD_BACK, read_text
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan
from fewbits._words import first_few

if TYPE_CHECKING:
    from concurrent.futures import Executor
    from pathlib import Path


def export(
    source: Any,
    scheme_or_plan: str | Scheme | Plan | Budget,
    path: str | os.PathLike[str],
    *,
    target: str,
    text: str | os.PathLike[str] | None = None,
    effort: str = "default",
    eval_text: str | os.PathLike[str] | None = None,
    include: Globs = None,
    exclude: Globs = None,
    seed: int = 0,
    executor: Executor | None = None,
    device: Any = None,
    samples: int = 16,
    seq_len: int = 512,
    shard_bytes: int = 5_000_000_000,
    progress: Callable[[int, int], object] | None = None,
) -> Exported:
    """Quantize a model's projections, and write a checkpoint that a runtime loads. Activations are not quantized.

    Args:
        source: a model's folder or hub id, or another source of `analyze`. FP8 and MXFP4 releases are decoded.
        path: the folder or file to make. It must not exist, and gets its name only once it has been read back.
        target: "compressed-tensors" or "gguf".
        text: a file to calibrate on, in `samples` samples of `seq_len` tokens: plain text, JSON Lines or Parquet. With
            "auto" the model writes its own. This needs torch. A run that is cut off goes on when it is called again.
        effort: how long calibration may take: "fast", "default" or "max".
        eval_text: a file on which the written model is scored. It is never calibrated on.
        include, exclude: globs on tensor names. Only what `include` matches is quantized, and an exact name there also
            takes a tensor that is usually kept: `["*", "lm_head.weight"]` adds the head to the projections.
        executor: runs the writing and checking, a tensor to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to quantize and calibrate.
        shard_bytes: for compressed-tensors, the size at which another file is begun.
        progress: called with the work done and the work in all, in each stage.
    """
    kind, seed, progress = target_named(target), checked_seed(seed), progress or (lambda done, total: None)
    globs = as_globs(include, "include"), as_globs(exclude, "exclude")
    wanted = scheme_or_plan if isinstance(scheme_or_plan, Plan | Budget) else as_scheme(scheme_or_plan)
    if isinstance(wanted, Scheme) and (objection := objection_to_scheme(kind, wanted)):
        raise ValueError(objection)
    if operator.index(shard_bytes) < 1:
        raise ValueError(f"shard_bytes must be at least 1, not {shard_bytes}")
    device, workers = device_for_files(device), Workers(executor, progress)
    destination = staging.vacant(path, is_folder=kind.is_folder)
    corpus, how_hard = text_named(text, samples, seq_len), EFFORTS[one_of(effort, EFFORTS, "effort")]
    if corpus is None and (eval_text is not None or effort != "default"):
        raise ValueError("--effort and --eval-text go with calibration: give --text a file, or auto")
    evaluation = None if eval_text is None else read_text(eval_text, HELD_BACK, seq_len)

    original, architecture = open_model(source)
    runtime = kind(architecture)
    writer = runtime.writer(original, shard_bytes)
    with ExitStack() as stack:
        on_text = None
        if corpus is not None:
            run = Run(progress, seed, device, goes_backward=isinstance(wanted, Budget), evaluation=evaluation)
            on_text = OnText(original, corpus, how_hard, run, stack.enter_context(kept_work(destination)))
        plan = None
        if isinstance(wanted, Budget):
            options = Options([Scheme(each) for each in kind.menu], *globs, seed, None, workers, device)
            wanted = plan = (on_text.plan_within if on_text else plan_within)(wanted, original, runtime, options)
        assignment = assign(original, wanted, runtime, *globs)

        arranged, schemes = writer.arrange(original, assignment.schemes)
        encode = partial(encodings_for, schemes, target=runtime, seed=seed, device=device, calibrating=bool(on_text))
        encodings = encode(_largest_magnitudes(arranged, architecture, workers))
        converted = _converted(arranged, encodings)
        staging.check_room(destination, size := sum(map(writer.nbytes, converted.tensors)))
        writer.rehearse(converted)

        checkpoint = arranged if on_text is None else on_text.calibrate(arranged, encodings, encode, size)
        converted = _converted(checkpoint, encodings)
        with staging.staged(destination, is_folder=kind.is_folder) as stage:
            slots, tasks = writer.lay_out(converted, stage), {t.name: t.encoding for t in converted.tensors}
            workers.run(contents.write, [checkpoint], [((name,), each, slots[name]) for name, each in tasks.items()])
            written = _read_back(writer, stage)
            workers.run(contents.verify, [checkpoint, written], [((name, name), each) for name, each in tasks.items()])
            loading = writer.check_loading(stage)
            changed = {name: written[name] for name in converted if converted[name] is not arranged[name]}
            score = None if on_text is None else on_text.score(arranged, changed)
            # Not after: what is slow to reach the disk must be there before anything looks complete.
            staging.flush(stage)
            writer.complete(stage)

    quantized_tensors, total = [t for t in converted.tensors if t.encoding], count_values(converted, architecture)
    values = sum(math.prod(tensor.shape) for tensor in quantized_tensors)
    notes = [*original.notes, *_notes(original, assignment.schemes, runtime, *globs), *writer.notes]
    return Exported(
        path=destination,
        nbytes=sum(file.stat().st_size for file in (destination, *destination.rglob("*")) if file.is_file()),
        tensors=len(schemes),
        bits=8 * sum(map(_quantized_bytes, quantized_tensors)) / values,
        share=values / total,
        overall_bits=8 * sum(map(writer.nbytes, converted.tensors)) / total,
        kept=kept_weights(converted, architecture, assignment.kept),
        plan=plan,
        loading=loading,
        score=score,
        scored_on=on_text.scored_on if on_text and score else None,
        notes=notes + (on_text.model.notes + on_text.work.notes if on_text else []),
    )


def open_model(source: Any) -> tuple[Checkpoint, Architecture]:
    checkpoint = open_source(source, whole_model=True)
    check_whole_model(checkpoint)
    checkpoint = as_unquantized(checkpoint)
    return checkpoint, inspected(checkpoint.architecture, checkpoint.config, checkpoint)


def _largest_magnitudes(checkpoint: Checkpoint, architecture: Architecture, workers: Workers) -> dict[str, float]:
    """Refuses NaN and infinity, except in buffers: a stored attention mask may hold minus infinity."""
    names = [name for name in checkpoint if architecture.role(name) is not Role.BUFFER]
    return dict(
        zip(names, workers.run(contents.largest_magnitude, [checkpoint], [((n,),) for n in names]), strict=True)
    )


def _converted(checkpoint: Checkpoint, encodings: Mapping[str, Encoding]) -> Checkpoint:
    """In the order of the file, with all that has an encoding quantized."""
    tensors = sorted(checkpoint.tensors, key=natural_order)
    return Checkpoint(checkpoint.label, [quantized(tensor, encodings.get(tensor.name)) for tensor in tensors])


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


def _notes(
    source: Checkpoint, schemes: Mapping[str, Scheme], target: Target, include: list[str], exclude: list[str]
) -> list[str]:
    notes, groups = [], set(map(target.fused_group, schemes))
    if apart := [name for name in source if name not in schemes and target.fused_group(name) in groups]:
        notes.append(f"A runtime that fuses projections will refuse {first_few(apart, 1)} beside quantized ones.")
    if all(name in include and not target.architecture.role(name).is_projection for name in schemes):
        notes.append("Add --include '*' to quantize the projections too: --include takes only what it matches.")
    if idle := idle_globs(source, include + exclude, {}):
        notes.append(f"No tensor matches {first_few([repr(glob) for glob in idle])}.")
    return notes

"""`export`: open, plan, arrange, calibrate, convert, write and verify. Only then does the result get its name."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fewbits._analysis.selection import Globs, as_globs, idle_globs, natural_order
from fewbits._analysis.workers import Workers
from fewbits._architectures import Architecture, Role
from fewbits._architectures.inspection import inspected
from fewbits._checkpoints import Checkpoint, contents, open_source
from fewbits._checkpoints.model_folder import check_whole_model
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.target import Target, Writer, objection_to_scheme
from fewbits._checkpoints.targets import target_named
from fewbits._checkpoints.tensor import Encoding
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._export import staging
from fewbits._export.assignment import assign
from fewbits._export.encodings import encodings_for
from fewbits._export.summary import Exported, count_values, kept_weights
from fewbits._formats import Scheme, as_scheme
from fewbits._llm.opening import ModelOnText, open_on_text
from fewbits._llm.text import read_text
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
    scheme_or_plan: str | Scheme | Plan,
    path: str | os.PathLike[str],
    *,
    target: str,
    text: str | os.PathLike[str] | None = None,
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
        source: a model's folder or hub id, or any other source of `analyze` that is not quantized yet.
        path: the folder or file to make. It must not exist, and gets its name only once it has been read back.
        target: "compressed-tensors" or "gguf".
        text: the path of a text file to calibrate on, in `samples` samples of `seq_len` tokens. This needs torch.
        include, exclude: globs on tensor names. Only what `include` matches is quantized, and an exact name there also
            takes a tensor that is usually kept: `["*", "lm_head.weight"]` adds the head to the projections.
        executor: runs the writing and checking, a tensor to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to quantize. Calibration is always on the CPU.
        shard_bytes: for compressed-tensors, the size at which another file is begun.
        progress: called with the work done and the work in all, in each stage.
    """
    kind, seed, progress = target_named(target), checked_seed(seed), progress or (lambda done, total: None)
    globs = as_globs(include, "include"), as_globs(exclude, "exclude")
    wanted = scheme_or_plan if isinstance(scheme_or_plan, Plan) else as_scheme(scheme_or_plan)
    if isinstance(wanted, Scheme) and (objection := objection_to_scheme(kind, wanted)):
        raise ValueError(objection)
    if operator.index(shard_bytes) < 1:
        raise ValueError(f"shard_bytes must be at least 1, not {shard_bytes}")
    device, workers = device_for_files(device), Workers(executor, progress)
    destination = staging.vacant(path, is_folder=kind.is_folder)
    corpus = None if text is None else read_text(text, samples, seq_len)

    original, architecture = open_model(source)
    runtime = kind(architecture)
    writer = runtime.writer(original, shard_bytes)
    assignment = assign(original, wanted, runtime, *globs)
    checkpoint, schemes = writer.arrange(original, assignment.schemes)
    largest = _largest_magnitudes(checkpoint, architecture, workers)
    encodings = encodings_for(schemes, largest, runtime, seed, device, calibrating=corpus is not None)
    planned = _converted(checkpoint, encodings)
    staging.check_room(destination, sum(map(writer.nbytes, planned.tensors)))
    writer.rehearse(planned)

    with staging.work_folder(destination) as work, staging.staged(destination, is_folder=kind.is_folder) as stage:
        model = None
        if corpus is not None:
            work.mkdir()
            model = open_on_text(checkpoint, corpus, spill=work, calibrating=True)
            checkpoint = _calibrated(model, encodings, work, progress)
        converted = _converted(checkpoint, encodings)
        slots = writer.lay_out(converted, stage)
        workers.run(contents.write, [checkpoint], [((name,), encodings.get(name), slots[name]) for name in converted])
        written = _read_back(writer, stage)
        workers.run(contents.verify, [checkpoint, written], [((name, name), encodings.get(name)) for name in converted])
        loading = writer.check_loading(stage)
        kl = None if model is None else _measured(model, {name: written[name] for name in encodings}, progress)
        # Not after: what is slow to reach the disk must be there before anything looks complete.
        staging.flush(stage)
        writer.complete(stage)

    values, total = sum(math.prod(converted[name].shape) for name in schemes), count_values(converted, architecture)
    notes = [*original.notes, *_notes(original, assignment.schemes, runtime, *globs), *writer.notes]
    return Exported(
        path=destination,
        nbytes=sum(file.stat().st_size for file in (destination, *destination.rglob("*")) if file.is_file()),
        tensors=len(schemes),
        bits=8 * sum(_quantized_bytes(converted[name].shape, each) for name, each in encodings.items()) / values,
        share=values / total,
        overall_bits=8 * sum(map(writer.nbytes, converted.tensors)) / total,
        kept=kept_weights(converted, architecture, assignment.kept),
        loading=loading,
        kl=kl,
        notes=notes + (model.notes if model else []),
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


def _calibrated(
    model: ModelOnText, encodings: Mapping[str, Encoding], work: Path, progress: Callable[[int, int], object]
) -> Checkpoint:
    from fewbits._calibration.layers import calibrate

    if device := next(iter(encodings.values())).device:
        model.notes.append(f"Calibration runs on the CPU, not on {device}.")
    return calibrate(model, encodings, Overlay(work), progress)


def _converted(checkpoint: Checkpoint, encodings: Mapping[str, Encoding]) -> Checkpoint:
    """In the order of the file, with all that has an encoding quantized."""
    tensors = sorted(checkpoint.tensors, key=natural_order)
    return Checkpoint(checkpoint.label, [quantized(tensor, encodings.get(tensor.name)) for tensor in tensors])


def _read_back(writer: Writer, stage: Path) -> Checkpoint:
    try:
        return writer.read(stage)
    except ValueError as error:
        raise contents.VerificationError(f"the export cannot be read back, so nothing was written: {error}") from None


def _measured(model: ModelOnText, written: Mapping[str, Any], progress: Callable[[int, int], object]) -> float | None:
    from fewbits._llm.divergence import divergence

    if not len(model.samples.held_back):
        model.notes.append("No text was left after the calibration samples, so the KL was not measured.")
        return None
    weights = model.stream.checkpoint.with_tensors(written)
    return divergence(model.stream, weights, model.samples.held_back, model.scratch, progress)


def _quantized_bytes(shape: tuple[int, ...], encoding: Encoding) -> int:
    size = stored_bytes(shape, 1, encoding.scheme)
    # Its float16 scales are stored as float32.
    return size + 2 * math.prod(shape) // encoding.scheme.format._block_in(shape[1]) if encoding.exponent else size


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

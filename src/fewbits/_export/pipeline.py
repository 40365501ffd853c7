"""`export`: check everything, calibrate if there is text, write, read back, and only then give the final name."""

from __future__ import annotations

import math
import operator
import os
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbits._analysis.language import language_model
from fewbits._analysis.selection import Globs, as_globs, natural_order
from fewbits._analysis.weights import seed_for
from fewbits._analysis.workers import Workers
from fewbits._checkpoints import Checkpoint, contents, open_source
from fewbits._checkpoints.compressed_tensors.write import CompressedTensors
from fewbits._checkpoints.contents import Entry
from fewbits._checkpoints.model_folder import check_whole_model
from fewbits._export import assignment, staging
from fewbits._formats import Scheme, as_scheme
from fewbits._llm.text import read_text
from fewbits._ops.backends import device_for_files
from fewbits._ops.options import checked_seed, tensor_scale_for
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan, Target, fused_group, target_named
from fewbits._words import counted, first_few, printable, size_in_words

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from fewbits._checkpoints.gguf.write import Gguf
    from fewbits._llm.language import LanguageModel

#: Calibration moves weights, and tries block scales above absmax's. This leaves both room under the largest scale.
_HEADROOM = 1.75
#: So that its reciprocal is a float32 too.
_LEAST_TENSOR_SCALE = 2.0**-126


@dataclass(frozen=True, kw_only=True)
class Exported:
    """What `export` wrote. `print` it for a summary."""

    path: Path
    nbytes: int
    #: How many tensors were quantized, and their mean bits a value.
    tensors: int
    bits: float
    #: With text: the measured KL in nats per token, on samples that calibration did not see.
    kl: float | None
    notes: list[str]

    def __str__(self) -> str:
        lines = [
            f"Wrote {self.path.name}: {size_in_words(self.nbytes)}, read back and verified.",
            f"Quantized {counted(self.tensors, 'tensor')} to {self.bits:.2f} bits: weights only, not activations.",
            *([] if self.kl is None else [f"KL from the original on held-back text: {self.kl:.4g} nats per token."]),
            *self.notes,
        ]
        return "\n".join(
            textwrap.fill(printable(line), 80, break_long_words=False, break_on_hyphens=False) for line in lines
        )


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
        include, exclude: globs on tensor names. An exact name in `include` also takes a tensor that is usually kept.
        executor: runs the writing and checking, a tensor to a task. Its workers must see the same files.
        device: a CUDA or ROCm device on which to quantize. Calibration is always on the CPU.
        shard_bytes: for compressed-tensors, the size at which another file is begun.
        progress: called with the work done and the work in all, in each stage.
    """
    holder, seed, progress = target_named(target), checked_seed(seed), progress or (lambda done, total: None)
    globs = as_globs(include, "include"), as_globs(exclude, "exclude")
    wanted = scheme_or_plan if isinstance(scheme_or_plan, Plan) else as_scheme(scheme_or_plan)
    if isinstance(wanted, Scheme):
        holder.check_scheme(wanted)
    if operator.index(shard_bytes) < 1:
        raise ValueError(f"shard_bytes must be at least 1, not {shard_bytes}")
    device = device_for_files(device)
    destination = staging.vacant(path, is_folder=holder.name != "gguf")
    corpus = None if text is None else read_text(text, samples, seq_len)
    checkpoint = open_model(source)
    schemes = assignment.assign(checkpoint, wanted, holder, *globs)
    writer = writer_for(holder, checkpoint, schemes, shard_bytes)
    tensors = {t.name: t for t in sorted(checkpoint.tensors, key=natural_order) if t.name in writer.names}
    schemes = {name: scheme for name, scheme in schemes.items() if name in tensors}
    sizes = {name: stored_bytes(tensors[name].shape, 1, scheme) for name, scheme in schemes.items()}
    staging.check_room(destination, sum(sizes.get(name, tensor.nbytes) for name, tensor in tensors.items()))

    workers = Workers(executor, progress)
    largest = dict(
        zip(
            tensors,
            workers.run(contents.largest_magnitude, [checkpoint], [((name,),) for name in tensors]),
            strict=True,
        )
    )
    scales = _tensor_scales(schemes, largest, holder, _HEADROOM if corpus else 1)
    entries = [Entry(name, schemes.get(name), scales.get(name), seed_for(name, seed), device) for name in tensors]
    model = None if corpus is None else language_model(checkpoint, corpus, calibrating=True)
    if model is not None:
        model.notes += [f"Calibration runs on the CPU, not on {device}."] * bool(device)
        # What calibration makes is here, and tasks carry no arrays.
        entries, workers = _calibrated(model, entries, progress), Workers(None, progress)

    with staging.staged(destination, is_folder=writer.is_folder) as stage:
        places = writer.lay_out(entries, stage)
        workers.run(contents.write, [checkpoint], [((entry.name,), entry, places[entry.name]) for entry in entries])
        workers.run(contents.verify, [checkpoint, _read_back(writer, stage)], [((e.name, e.name), e) for e in entries])
        kl = None if model is None else _divergence(model, writer.read(stage), schemes, progress)
        # Not after: what is slow to reach the disk must be there before anything looks complete.
        staging.flush(stage)
        writer.complete(stage)

    notes = [*checkpoint.notes, *assignment.notes_on(checkpoint, schemes, holder, globs[0] + globs[1]), *writer.notes]
    return Exported(
        path=destination,
        nbytes=sum(file.stat().st_size for file in (destination, *destination.rglob("*")) if file.is_file()),
        tensors=len(schemes),
        bits=8 * sum(sizes.values()) / sum(math.prod(tensors[name].shape) for name in schemes),
        kl=kl,
        notes=notes + (model.notes if model else []),
    )


def open_model(source: Any) -> Checkpoint:
    checkpoint = open_source(source, whole_model=True)
    check_whole_model(checkpoint)
    if checkpoint.is_quantized:
        raise ValueError(f"{checkpoint.label} is already quantized; give the original model")
    return checkpoint


def writer_for(
    target: Target, checkpoint: Checkpoint, schemes: Mapping[str, Scheme], shard_bytes: int = 1
) -> CompressedTensors | Gguf:
    """Refuses a model that the target cannot hold."""
    if target.name != "gguf":
        return CompressedTensors(checkpoint, schemes, shard_bytes)
    from fewbits._checkpoints.gguf.write import Gguf

    return Gguf(checkpoint)


def _read_back(writer: CompressedTensors | Gguf, stage: Path) -> Checkpoint:
    try:
        written = writer.read(stage)
    except ValueError as error:
        raise contents.VerificationError(f"the export cannot be read back, so nothing was written: {error}") from None
    written.reopen = (writer.read, stage)
    return written


def _tensor_scales(
    schemes: Mapping[str, Scheme], largest: Mapping[str, float], target: Target, room: float
) -> dict[str, float]:
    groups = {
        name: fused_group(name) if target.fuses else name for name, s in schemes.items() if s.format.has_tensor_scale
    }
    peaks: dict[str, float] = {}
    for name, group in groups.items():
        peaks[group] = max(peaks.get(group, 0.0), largest[name])
    return {
        name: max(tensor_scale_for(peaks[group] * room, schemes[name].format), _LEAST_TENSOR_SCALE)
        for name, group in groups.items()
    }


def _calibrated(model: LanguageModel, entries: list[Entry], progress: Callable[[int, int], object]) -> list[Entry]:
    from fewbits._calibration.layers import Request, calibrate

    requests = {entry.name: Request(entry.scheme, entry.tensor_scale) for entry in entries if entry.scheme is not None}
    results = calibrate(model, requests, progress)
    if others := [name for name in requests if name not in results]:
        model.notes.append(f"Not calibrated, since no linear layer ran them on the text: {first_few(others, 2)}.")
    return [entry._replace(calibrated=results.get(entry.name)) for entry in entries]


def _divergence(
    model: LanguageModel, written: Checkpoint, schemes: Mapping[str, Scheme], progress: Callable[[int, int], object]
) -> float | None:
    if not len(model.held_back):
        model.notes.append("No text was left after the calibration samples, so the KL was not measured.")
    elif unknown := [name for name in schemes if model.parameter(name) is None]:
        model.notes.append(f"The KL was not measured: transformers renames or merges {first_few(unknown, 1)}.")
    else:
        return model.divergence(
            model.held_back, {t.name: t.read for t in written.tensors if t.name in schemes}, progress
        )
    return None

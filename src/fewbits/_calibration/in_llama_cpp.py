"""Calibrating a GGUF. The work is done in llama.cpp's process, and only that one imports torch."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fewbits._architectures import Role
from fewbits._calibration.effort import Effort
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.tensor import Encoding
from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.lanes import ContentFolder, scratch_folder
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.llama_cpp.process import Progress, in_llama_cpp
from fewbits._engines.memory import release_freed_memory
from fewbits._engines.samples import Tokens
from fewbits._progress import Stage, begin
from fewbits._words import counted, first_few


class _Job(NamedTuple):
    file: GgufFile
    tokens: Tokens
    encodings: dict[str, Encoding]
    refinements: int
    device: str
    results: Path
    scratch: Path


class _Outcome(NamedTuple):
    #: The weights that the graph reads in any way.
    used: set[str]
    #: By stack, how many experts no token chose.
    unreached_experts: dict[str, int]


def calibrate_gguf(
    model: GgufOnText,
    tensors: Checkpoint,
    encodings: Mapping[str, Encoding],
    effort: Effort,
    device: str | None,
    folder: Path,
    progress: Progress,
) -> Checkpoint:
    """Return `tensors` with the results, which are kept in `folder`, over them. What was left out goes in the notes."""
    begin(Stage.CALIBRATE)
    results = (folder / "layers").absolute()
    with scratch_folder(model.spill) as scratch:
        tokens = model.samples.tokens
        job = _Job(model.file, tokens, dict(encodings), effort.refinements, device or "cpu", results, scratch)
        outcome = in_llama_cpp(model.file.label, partial(_calibrate, job), progress)
    calibrated = Overlay(KeptFiles(results)).over(tensors)
    plain = [name for name in encodings if calibrated[name].encoding is None]
    model.notes.extend(_notes_on_uncalibrated(plain, outcome, tensors))
    return calibrated


def _notes_on_uncalibrated(names: list[str], outcome: _Outcome, tensors: Checkpoint) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for name in names:
        if name not in outcome.used:
            cause = "no token reaches them"
        elif tensors.architecture.role(name) is Role.EMBEDDING:
            cause = "rows that are looked up have no inputs to calibrate on"
        else:
            cause = "llama.cpp does not simply multiply by them"
        by_cause.setdefault(cause, []).append(name)
    for cause, alike in by_cause.items():
        yield f"Rounded without calibration, as {cause}: {first_few(alike, 12)}."
    if outcome.unreached_experts:
        stacks = [f"{counted(count, 'expert')} of {name}" for name, count in outcome.unreached_experts.items()]
        yield f"Rounded without calibration, as no token chose them: {first_few(stacks, 3)}."


def _calibrate(job: _Job) -> _Outcome:
    import torch

    from fewbits._calibration.graph_loop import GraphCalibration
    from fewbits._engines.llama_cpp.capture import captured, mapped_model
    from fewbits._engines.llama_cpp.replay import replaying
    from fewbits._engines.precision import bfloat16, running
    from fewbits._kernels.cpu.pool import num_threads

    torch.set_num_threads(num_threads())
    device = torch.device(job.device)
    source = read_gguf(job.file.path, job.file.label, as_matrices=True)
    folder = ContentFolder(job.scratch)
    # bfloat16 products would add about as much noise as rounding to 8 bits does.
    is_coarse = any(encoding.scheme.format.element.bits < 8 for encoding in job.encodings.values())
    with mapped_model(job.file) as model:
        graph, lanes = captured(model, job.file.embeds, job.tokens, folder)
        with replaying(graph, folder) as replay, running(device), bfloat16(device, allowed=is_coarse):
            overlay = Overlay(KeptFiles(job.results))
            unreached = GraphCalibration(replay, lanes, source, job.encodings, job.refinements, overlay).run()
    # This process goes on to the score, for which llama.cpp wants the GPU's memory, and then stays idle.
    torch.cuda.empty_cache()
    release_freed_memory()
    used = {graph.storages[storage].name for operation in graph.operations for storage in operation.storages_read()}
    return _Outcome(used, unreached)

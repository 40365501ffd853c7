"""Calibrating a GGUF. The work is done in llama.cpp's process, and only that one imports torch."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fewbits._architectures import Role
from fewbits._calibration.effort import Effort
from fewbits._calibration.rungs import Calibrated, GraphRung, RungToCalibrate, Shared
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.overlay import Overlay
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
    rungs: list[GraphRung]
    shared: Shared
    refinements: int
    device: str
    scratch: Path


class _Outcome(NamedTuple):
    #: The weights that the graph reads in any way.
    used: set[str]
    #: For each rung and by stack, how many experts no token chose.
    unreached_experts: list[dict[str, int]]


def calibrate_gguf(
    model: GgufOnText,
    rungs: Sequence[RungToCalibrate],
    shared: Shared,
    effort: Effort,
    device: str | None,
    progress: Progress,
) -> list[Calibrated]:
    begin(Stage.CALIBRATE)
    sent = [GraphRung(dict(rung.encodings), (rung.folder / "layers").absolute()) for rung in rungs]
    shared = shared._replace(folder=shared.folder.absolute())
    with scratch_folder(model.spill) as scratch:
        job = _Job(model.file, model.samples.tokens, sent, shared, effort.refinements, device or "cpu", scratch)
        outcome = in_llama_cpp(model.file.label, partial(_calibrate, job), progress)

    results = []
    for rung, graph_rung, unreached_experts in zip(rungs, sent, outcome.unreached_experts, strict=True):
        calibrated = Overlay(KeptFiles(graph_rung.results)).over(rung.tensors)
        plain = [name for name in rung.encodings if calibrated[name].encoding is None]
        notes = _notes_on_uncalibrated(plain, outcome.used, unreached_experts, rung.tensors)
        results.append(Calibrated(calibrated, list(notes)))
    return results


def _notes_on_uncalibrated(
    names: list[str], used: set[str], unreached_experts: Mapping[str, int], tensors: Checkpoint
) -> Iterator[str]:
    by_cause: dict[str, list[str]] = {}
    for name in names:
        if name not in used:
            cause = "no token reaches them"
        elif tensors.architecture.role(name) is Role.EMBEDDING:
            cause = "rows that are looked up have no inputs to calibrate on"
        else:
            cause = "llama.cpp does not simply multiply by them"
        by_cause.setdefault(cause, []).append(name)
    for cause, alike in by_cause.items():
        yield f"Rounded without calibration, as {cause}: {first_few(alike, 12)}."
    if unreached_experts:
        stacks = [f"{counted(count, 'expert')} of {name}" for name, count in unreached_experts.items()]
        yield f"Rounded without calibration, as no token chose them: {first_few(stacks, 3)}."


def _calibrate(job: _Job) -> _Outcome:
    import torch

    from fewbits._calibration.graph_loop import GraphCalibration
    from fewbits._engines.llama_cpp.capture import captured, mapped_model
    from fewbits._engines.llama_cpp.replay import replaying
    from fewbits._engines.precision import running
    from fewbits._kernels.cpu.pool import num_threads

    torch.set_num_threads(num_threads())
    device = torch.device(job.device)
    source = read_gguf(job.file.path, job.file.label, as_matrices=True)
    folder = ContentFolder(job.scratch)
    with mapped_model(job.file) as model:
        graph, lanes = captured(model, job.file.embeds, job.tokens, folder)
        with replaying(graph, folder) as replay, running(device):
            unreached = GraphCalibration(replay, lanes, source, job.rungs, job.shared, job.refinements).run()
    # This process goes on to the score, and then stays idle.
    release_freed_memory()
    used = {graph.storages[storage].name for operation in graph.operations for storage in operation.storages_read()}
    return _Outcome(used, unreached)

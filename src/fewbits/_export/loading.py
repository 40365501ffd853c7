"""Checking an export in its runtime's own loader. For a GGUF that is llama.cpp, which a target cannot reach."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits._architectures.gguf_embedders import gives_embeddings
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION
from fewbits._checkpoints.files.gguf.kinds import is_draft_model, is_projector, needs_rotation
from fewbits._engines.llama_cpp import trial_run
from fewbits._engines.llama_cpp.gguf_file import GgufFile, gguf_file_of
from fewbits._engines.llama_cpp.process import (
    LlamaCppError,
    UnknownArchitectureError,
    in_llama_cpp,
    is_installed,
    start_early,
)
from fewbits._export import staging
from fewbits._targets.contents import VerificationError
from fewbits._targets.layout import Layout, Loading
from fewbits._targets.target import Target

if TYPE_CHECKING:
    from fewbits._targets.gguf.layout import GgufLayout

#: Running a token reads every weight, which for a larger file may take as long as writing it did.
_LARGEST_TO_RUN = 2e9
_WHAT_WAS_SEEN: dict[trial_run.Depth, str] = {
    "tensors": "finds every tensor where it expects it",
    "graph": "finds every tensor, and builds the model's graph",
    "tokens": "finds every tensor, and runs the model",
}


def uses_llama_cpp(kind: type[Target]) -> bool:
    return kind.is_checked_in_llama_cpp and is_installed()


def prepare_check(kind: type[Target]) -> None:
    """Starting llama.cpp takes a good part of a short export, so that goes on beside it."""
    if uses_llama_cpp(kind):
        start_early()


def check_loading(layout: Layout, stage: Path, kind: type[Target]) -> Loading:
    """Raise VerificationError if the runtime takes the source, but not the export."""
    if not uses_llama_cpp(kind):
        return layout.check_loading(stage)
    return _check_in_llama_cpp(as_gguf(layout), stage)


def why_not_loaded(source: Checkpoint) -> str | None:
    """Say what the installed llama.cpp finds wrong with a GGUF. Without one, or its architecture, nothing is known."""
    if not is_installed():
        return None
    try:
        in_llama_cpp("its own start", trial_run.installed_version)
    except (ImportError, OSError, LlamaCppError):
        return None
    assert source.gguf is not None
    failure = _failure_on(gguf_file_of(source), "tensors" if is_draft_model(source.gguf) else "graph")
    return None if failure is None or _says_nothing_of_the_file(failure) else str(failure)


def as_gguf(layout: Layout) -> GgufLayout:
    # The gguf package is slow to import.
    from fewbits._targets.gguf.layout import GgufLayout

    assert isinstance(layout, GgufLayout)
    return layout


def file_at(path: Path, label: str, layout: GgufLayout) -> GgufFile:
    return GgufFile(path.absolute(), label, gives_embeddings(layout.model.conversion.metadata))


def _check_in_llama_cpp(layout: GgufLayout, stage: Path) -> Loading:
    metadata = layout.model.conversion.metadata
    if is_projector(metadata):
        return Loading(False, "llama.cpp loads a projector only beside its language model")
    if needs_rotation(metadata):
        return Loading(False, f"the installed llama.cpp does not read {GGUF_ROTATION}")
    try:
        version = in_llama_cpp("its own start", trial_run.installed_version)
    except (ImportError, OSError, LlamaCppError) as error:
        return Loading(False, str(error))

    depth: trial_run.Depth = "tokens" if layout.nbytes <= _LARGEST_TO_RUN else "graph"
    if is_draft_model(metadata):
        depth = "tensors"
    with layout.loadable(stage) as path, ThreadPoolExecutor(1) as background:
        # The files must reach the disk anyway, and that takes no processor.
        flushing = background.submit(staging.flush, stage)
        failure = _failure_on(file_at(path, "the export", layout), depth)
        flushing.result()
    if failure is None:
        return Loading(True, f"{version} {_WHAT_WAS_SEEN[depth]}")
    if _says_nothing_of_the_file(failure):
        return Loading(False, str(failure))

    source = layout.model.source
    if source.gguf is not None and (source_failure := _failure_on(gguf_file_of(source), depth)):
        return Loading(False, f"the source fails too: {source_failure}")
    raise VerificationError(f"{str(failure).removesuffix('.')}. Nothing was written.")


def _failure_on(file: GgufFile, depth: trial_run.Depth) -> LlamaCppError | ImportError | None:
    try:
        in_llama_cpp(file.label, partial(trial_run.try_file, file, depth))
    except (LlamaCppError, ImportError) as error:
        return error
    return None


def _says_nothing_of_the_file(failure: Exception) -> bool:
    return isinstance(failure, UnknownArchitectureError | ImportError)

"""From a GGUF and a text to samples that llama.cpp can run. None of this needs torch."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.header import GGUF_ROTATION
from fewbits._checkpoints.files.gguf.kinds import (
    has_tokenizer,
    is_draft_model,
    is_encoder_decoder,
    is_projector,
    needs_rotation,
)
from fewbits._engines.llama_cpp.gguf_file import GgufFile, gguf_file_of
from fewbits._engines.llama_cpp.lanes import scratch_folder
from fewbits._engines.llama_cpp.own_text import GgufWriter
from fewbits._engines.llama_cpp.process import INSTALL, check_installed, in_llama_cpp
from fewbits._engines.llama_cpp.tokenizer import GgufTokenizer
from fewbits._engines.llama_cpp.workload import Estimate, Workload, workload_of
from fewbits._engines.memory import activation_budget
from fewbits._engines.own_text import text_to_write, with_own_text
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.samples import TokenLimits, Tokens, TokenSamples, samples_from_files
from fewbits._progress import Stage, announce
from fewbits._text.sources import Text
from fewbits._text.tokenizing import Packer


class GgufOnText(NamedTuple):
    file: GgufFile
    checkpoint: Checkpoint
    samples: TokenSamples[Tokens]
    #: The folder for what does not stay in memory. None is the system's temporary one.
    spill: Path | None
    #: What the user should know about the run.
    notes: list[str]


def check_gguf_engine(*, calibrates: bool) -> None:
    """Refuse a run for which a package is missing. This needs no file."""
    check_installed("running a GGUF on text")
    if calibrates and find_spec("torch") is None:
        raise ImportError(f"calibrating a GGUF needs torch. Install it with: {INSTALL}")


def check_gguf_runnable(checkpoint: Checkpoint, *, calibrates: bool) -> None:
    """Refuse what the header shows, and then what llama.cpp finds as it loads the vocabulary."""
    assert checkpoint.gguf is not None
    if cause := _why_not_runnable(checkpoint.gguf):
        raise ValueError(f"{checkpoint.label} cannot be run on text: {cause}")
    check_gguf_engine(calibrates=calibrates)
    GgufTokenizer(gguf_file_of(checkpoint), checkpoint.gguf)


def could_write(checkpoint: Checkpoint) -> bool:
    """Tell from the header whether the model can continue a text."""
    metadata = checkpoint.gguf
    assert metadata is not None
    return not (_why_not_runnable(metadata) or gguf_file_of(checkpoint).embeds or is_encoder_decoder(metadata))


def open_gguf_on_text(checkpoint: Checkpoint, text: Text | OwnText, run: RunOptions) -> GgufOnText:
    """Too little text, memory or disk is refused before the long work."""
    metadata = checkpoint.gguf
    assert metadata is not None
    check_gguf_runnable(checkpoint, calibrates=run.calibrates)
    file = gguf_file_of(checkpoint)
    if isinstance(text, OwnText) and not could_write(checkpoint):
        raise ValueError(f"{file.label} does not continue a text, so it cannot write its own. Give --text a file.")

    tokenizer = GgufTokenizer(file, metadata)
    packer = Packer(tokenizer, encloses_samples=file.embeds, overwrites=run.cuts_as_llama_perplexity)
    limits = TokenLimits(tokenizer.vocabulary.size, _context_length(metadata))
    samples = samples_from_files(text, packer, limits, run)
    notes = [*samples.notes]
    own = text_to_write(text, run, samples.tokens.shape[1], packer.opening)
    if own.samples and not could_write(checkpoint):
        notes.append("This model does not continue a text, so it added no text of its own.")
        own = own._replace(samples=0)
    writer = GgufWriter(file, checkpoint, own) if own.samples else None

    work = workload_of(run, samples, own.samples)
    with scratch_folder(run.spill) as scratch:
        seconds, needs = in_llama_cpp(file.label, partial(_dry_run, file, tokenizer.size, work, scratch))
    activation_budget(needs, scratch.parent)
    memory = needs.memory
    if writer is not None:
        seconds[Stage.OWN_TEXT] = writer.seconds
        memory = max(memory, writer.pace.memory)
    announce(f"Running on {work.samples * work.length:,} tokens", seconds, memory, max(0, needs.disk), always=True)

    if writer is not None:
        samples = with_own_text(samples, own, tokenizer.size, writer.write, run)
    return GgufOnText(file, checkpoint, samples, run.spill, notes)


def _dry_run(file: GgufFile, vocabulary_size: int, work: Workload, scratch: Path) -> Estimate:
    from fewbits._engines.llama_cpp.dry_run import dry_run

    return dry_run(file, vocabulary_size, work, scratch)


def _why_not_runnable(metadata: Mapping[str, Any]) -> str | None:
    kind = metadata.get("general.type", "model")
    if is_projector(metadata):
        return "it is a projector, which takes images or sound"
    if kind in ("imatrix", "adapter"):
        return f"it is an {kind}, and not a model"
    if "general.architecture" not in metadata:
        return "it names no architecture"
    if is_draft_model(metadata):
        return "it is a draft model, which runs only beside its main model"
    if not has_tokenizer(metadata):
        return "it has no tokenizer"
    if needs_rotation(metadata):
        return f"it needs a llama.cpp that reads {GGUF_ROTATION}, and others give noise"
    return None


def _context_length(metadata: Mapping[str, Any]) -> int | None:
    stated = metadata.get(f"{metadata['general.architecture']}.context_length")
    return stated if isinstance(stated, int) and stated > 0 else None

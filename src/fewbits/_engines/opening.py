"""Opening a model on text, in the engine that runs it: llama.cpp for a GGUF, and transformers for a folder."""

from fewbits._checkpoints import Checkpoint
from fewbits._engines.llama_cpp.opening import GgufOnText, check_gguf_runnable, could_write, open_gguf_on_text
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.transformers.opening import (
    ModelOnText,
    check_is_folder,
    looks_runnable,
    open_folder_on_text,
    runnable_config,
)
from fewbits._text.sources import Text

OnText = ModelOnText | GgufOnText


def check_runnable(checkpoint: Checkpoint, *, calibrates: bool = False) -> None:
    """Refuse a model that its engine cannot run. This reads no weight, but for a folder it imports torch."""
    if checkpoint.gguf is not None:
        check_gguf_runnable(checkpoint, calibrates=calibrates)
    else:
        check_is_folder(checkpoint)
        runnable_config(checkpoint)


def could_write_text(checkpoint: Checkpoint) -> bool:
    """Tell, without loading any library, whether `--text auto` is worth suggesting."""
    if checkpoint.gguf is not None:
        return could_write(checkpoint)
    return looks_runnable(checkpoint)


def open_on_text(checkpoint: Checkpoint, text: Text | OwnText, run: RunOptions) -> OnText:
    if checkpoint.gguf is not None:
        return open_gguf_on_text(checkpoint, text, run)
    return open_folder_on_text(checkpoint, text, run)

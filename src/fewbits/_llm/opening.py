"""From a checkpoint and a text to a model that runs. Torch is imported only once the checks that need none pass."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fewbits._architectures.inspection import inspected
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.model_folder import check_whole_model
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._llm.memory import activation_budget, bytes_needed, check_memory
from fewbits._llm.text import Text
from fewbits._words import cause_of

if TYPE_CHECKING:
    from fewbits._llm.samples import Samples
    from fewbits._llm.scratch import Scratch
    from fewbits._llm.stream import LayerStream


class ModelOnText(NamedTuple):
    stream: LayerStream
    samples: Samples
    scratch: Scratch
    #: What the user should know about the run.
    notes: list[str]


def check_runnable(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.folder is None or not checkpoint.config:
        raise ValueError(
            f"to run {checkpoint.label} on text, give the folder or hub id that has its config.json and tokenizer"
        )
    return as_unquantized(checkpoint)


def open_on_text(
    checkpoint: Checkpoint, text: Text, *, spill: Path | None = None, calibrating: bool = False
) -> ModelOnText:
    """Too little text or memory is refused before any weight is read. Activations that do not fit go to `spill`."""
    check_whole_model(checkpoint)
    checkpoint = check_runnable(checkpoint)
    architecture = inspected(checkpoint.architecture, checkpoint.config, checkpoint)
    needed = bytes_needed(checkpoint.shapes, architecture, text.seq_len, calibrating)
    check_memory(needed)
    try:
        import torch  # noqa: F401
        import transformers
    except ImportError as error:
        raise ImportError(
            f"running a model on text needs {error.name}: install fewbits with its [torch] extra"
        ) from None
    from fewbits._architectures import meta_model
    from fewbits._llm.samples import samples_of
    from fewbits._llm.scratch import Scratch
    from fewbits._llm.stream import LayerStream

    with meta_model.quietly(), _as_one_error(checkpoint.label):
        config = meta_model.parsed_config(checkpoint.config)
        _check_is_causal(config)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, config=config, trust_remote_code=False
        )
    samples = samples_of(text, tokenizer, config.get_text_config(), spread=calibrating)
    with meta_model.quietly(), _as_one_error(checkpoint.label):
        stream = LayerStream(checkpoint, architecture, config)
    notes = [*samples.notes]
    if not stream.is_streamed:
        notes.append("This model's layers cannot be run one at a time, so all of it was held in memory.")
    return ModelOnText(stream, samples, Scratch(activation_budget(needed), spill), notes)


def _check_is_causal(config: Any) -> None:
    kind = (config.architectures or ["ForCausalLM"])[0]
    has_tower = kind.endswith("ForConditionalGeneration") and config.get_text_config() is not config
    if config.is_encoder_decoder or not (has_tower or kind.endswith(("ForCausalLM", "LMHeadModel"))):
        raise ValueError(f"it is a {kind}, not a causal language model")


@contextmanager
def _as_one_error(label: str) -> Iterator[None]:
    """transformers raises many kinds."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"transformers cannot run {label} on text: {cause_of(error)}") from error

"""From a checkpoint and a text to a model that runs. Torch is imported only once the checks that need none pass."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fewbits._architectures.inspection import inspected
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.model_folder import check_whole_model
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._engines.memory import activation_budget, check_memory
from fewbits._engines.own_text import text_to_write, with_own_text
from fewbits._engines.run_options import OwnText, RunOptions
from fewbits._engines.samples import TokenLimits, Tokens, TokenSamples, samples_from_files
from fewbits._engines.transformers.model_sizes import ModelSizes, sizes_of
from fewbits._engines.transformers.needs import Work, as_one_layer, memory_to_write, needs_of
from fewbits._engines.transformers.tokenizer import FolderTokenizer
from fewbits._progress import Stage, announce, is_watched
from fewbits._targets.copying import loader_folder
from fewbits._text.sources import HELD_BACK, Text
from fewbits._text.tokenizing import Packer
from fewbits._words import cause_of

if TYPE_CHECKING:
    import torch

    from fewbits._engines.transformers.scratch import Scratch
    from fewbits._engines.transformers.stream import LayerStream

#: A config that names no class is taken for a causal model's.
_UNSTATED_CLASS = "ForCausalLM"


class ModelOnText(NamedTuple):
    stream: LayerStream
    samples: TokenSamples[torch.Tensor]
    scratch: Scratch
    #: What the user should know about the run.
    notes: list[str]


def check_is_folder(checkpoint: Checkpoint) -> None:
    if checkpoint.folder is None or not checkpoint.config:
        raise ValueError(
            f"to run {checkpoint.label} on text, give the folder or hub id that has its config.json and tokenizer"
        )


def looks_runnable(checkpoint: Checkpoint) -> bool:
    """Tell from config.json as it stands, and so without torch, whether the model could be run on text."""
    config = checkpoint.config
    if checkpoint.folder is None or config.get("is_encoder_decoder"):
        return False
    classes = config.get("architectures")
    kind = str(classes[0]) if isinstance(classes, list) and classes else _UNSTATED_CLASS
    return _is_causal(kind, has_text_config="text_config" in config)


def runnable_config(checkpoint: Checkpoint) -> Any:
    """Parse the config, and refuse a model that it shows cannot be run. This needs no weights."""
    try:
        import torch  # noqa: F401

        from fewbits._architectures import meta_model
    except ImportError as error:
        raise ImportError(
            f"running a model on text needs {error.name}: install fewbits with its [torch] extra"
        ) from None
    with meta_model.quietly(), _as_one_error(checkpoint.label):
        config = meta_model.parsed_config(checkpoint.config)
        _check_is_causal(config)
    return config


def open_folder_on_text(checkpoint: Checkpoint, text: Text | OwnText, run: RunOptions) -> ModelOnText:
    """Too little text, memory or disk is refused before any weight is read."""
    check_whole_model(checkpoint)
    check_is_folder(checkpoint)
    checkpoint = as_unquantized(checkpoint)
    config = runnable_config(checkpoint)
    import torch

    from fewbits._architectures import meta_model
    from fewbits._engines.precision import gains_from_bfloat16, memory_errors
    from fewbits._engines.transformers.own_text import writer
    from fewbits._engines.transformers.samples import as_tensors
    from fewbits._engines.transformers.scratch import Scratch
    from fewbits._engines.transformers.stream import LayerStream

    tokenizer = _tokenizer_of(checkpoint, config)
    packer = Packer(tokenizer)
    decoder = config.get_text_config()
    limits = TokenLimits(decoder.vocab_size, getattr(decoder, "max_position_embeddings", None))
    samples = samples_from_files(text, packer, limits, run)
    own = text_to_write(text, run, samples.tokens.shape[1], packer.opening)
    work = _work_of(run, samples, own.samples, config)

    architecture = inspected(checkpoint.architecture, checkpoint.config, checkpoint)
    device = torch.device(run.device or "cpu")
    spill = run.spill or Path(tempfile.gettempdir())
    sizes = sizes_of(checkpoint.shapes, architecture, decoder)
    needs = needs_of(sizes, decoder, work)
    budget = activation_budget(needs, spill, device)

    with meta_model.quietly(), _as_one_error(checkpoint.label), memory_errors():
        stream = LayerStream(checkpoint, architecture, config, device)
    notes = [*samples.notes]
    if not stream.is_streamed:
        needs = needs_of(as_one_layer(sizes), decoder, work)
        check_memory(needs.memory - 4 * sizes.whole, device)  # Its weights are loaded by now.
        notes.append("This model's layers cannot be run one at a time, so all of it was held in memory.")

    memory = needs.memory_with(budget)
    if own.samples:
        itemsize = 2 if gains_from_bfloat16(device) else 4
        memory = max(memory, memory_to_write(sizes, decoder, itemsize))
    seconds = _seconds_by_stage(stream, sizes, work, own.all_samples, run)
    announce(f"Running on {work.samples * work.length:,} tokens", seconds, memory, needs.disk_with(budget), always=True)

    if own.samples:
        with writer(stream, seconds[Stage.OWN_TEXT]) as write:
            samples = with_own_text(samples, own, min(tokenizer.size, limits.vocabulary), write, run)
    scratch = Scratch(budget.activations, spill, budget.layer_inputs)
    return ModelOnText(stream, as_tensors(samples), scratch, notes)


def _tokenizer_of(checkpoint: Checkpoint, config: Any) -> FolderTokenizer:
    import transformers

    from fewbits._architectures import meta_model

    with loader_folder(checkpoint) as folder, meta_model.quietly(), _as_one_error(checkpoint.label):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    return FolderTokenizer(tokenizer)


def _work_of(run: RunOptions, from_files: TokenSamples[Tokens], own_count: int, config: Any) -> Work:
    from fewbits._architectures import meta_model

    file_count, length = from_files.tokens.shape
    return Work(
        samples=file_count + own_count,
        length=length,
        calibrates=run.calibrates,
        rungs=run.rungs,
        predicts=Stage.PREDICT in run.stages,
        feeds_rows=Stage.GRADIENTS in run.stages,
        schemes=run.schemes,
        has_fused_attention=getattr(meta_model.model_class(config), "_supports_sdpa", False),
        more_disk=run.more_disk - run.resumed_bytes(from_files.tokens),
    )


def _seconds_by_stage(
    stream: LayerStream, sizes: ModelSizes, work: Work, written_count: int, run: RunOptions
) -> dict[Stage, float]:
    from fewbits._engines.transformers.duration import Workload, seconds_by_stage

    # Writing is refused if it would take too long. The other stages' times are only shown.
    stages = [Stage.OWN_TEXT] if written_count else []
    if is_watched():
        stages += run.stages
    observed_count = min(work.samples, run.most_observed or work.samples)
    scored_count = HELD_BACK if run.calibrates else work.samples
    if run.evaluation is not None:
        scored_count = run.evaluation.samples
    workload = Workload(
        written=written_count * work.length,
        observed=observed_count * work.length,
        scored=scored_count * work.length,
        sample_length=work.length,
        sweeps=run.sweeps,
        rungs=run.rungs,
        scored_files=run.scored_files,
    )
    return seconds_by_stage(stream, sizes, stages, workload)


def _check_is_causal(config: Any) -> None:
    kind = (config.architectures or [_UNSTATED_CLASS])[0]
    if config.is_encoder_decoder or not _is_causal(kind, has_text_config=config.get_text_config() is not config):
        raise ValueError(f"it is a {kind}, not a causal language model")


def _is_causal(kind: str, *, has_text_config: bool) -> bool:
    has_tower = kind.endswith("ForConditionalGeneration") and has_text_config
    return has_tower or kind.endswith(("ForCausalLM", "LMHeadModel"))


@contextmanager
def _as_one_error(label: str) -> Iterator[None]:
    """Turn the many kinds of error that transformers raises into one."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"transformers cannot run {label} on text: {cause_of(error)}") from error

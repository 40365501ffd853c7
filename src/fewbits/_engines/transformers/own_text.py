"""Text that the model writes itself, which covers what it knows better than one document does.

The idea is that of "LLM-QAT" (Liu and others, 2023): sample at temperature 1, each sequence from one random token.
Every token needs every layer, so this alone holds the whole model.
"""

import copy
import io
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from fewbits._architectures import Role, meta_model
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.memory import available_memory, release_freed_memory
from fewbits._engines.transformers.drawing import drawn_tokens
from fewbits._engines.transformers.needs import WRITING_BATCH, WRITING_LENGTH
from fewbits._engines.transformers.products import bf16_autocast, gains_from_bfloat16, running
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Weights, weightless_model
from fewbits._progress import Stage, begin
from fewbits._text.tokenizing import special_tokens_around
from fewbits._words import size_in_words

_MOST_HOURS = 2


def own_samples(
    stream: LayerStream,
    tokenizer: Any,
    shape: tuple[int, int],
    seed: int,
    folder: Path | None,
    progress: Callable[[int, int], object],
    expected_seconds: float,
) -> torch.Tensor:
    """Return tokens of this shape, [samples, length]. Each batch is kept in `folder`, where a later run finds it.

    `expected_seconds` is the time to write them all.
    """
    begin(Stage.OWN_TEXT)
    samples, sample_length = shape
    prefix, _ = special_tokens_around(tokenizer)
    # A sequence has room for its random token, and for one that the model draws.
    length = max(min(WRITING_LENGTH, sample_length), len(prefix) + 2)
    vocabulary = min(len(tokenizer), stream.config.get_text_config().vocab_size)
    sequences = samples * math.ceil(sample_length / length)
    batch_count = math.ceil(sequences / WRITING_BATCH)
    batch_sizes = [len(batch) for batch in np.array_split(range(sequences), batch_count)]

    def report(batch: int, step: int) -> None:
        progress(batch * length + step, batch_count * length)

    kept = KeptFiles(folder / "samples") if folder else None
    model = None
    batches = []
    for number, size in enumerate(batch_sizes):
        name = f"{number}.npy"
        if kept and name in kept.names:
            batches.append(np.load(kept.folder / name))
            continue
        if model is None:
            seconds_left = expected_seconds * (batch_count - number) / batch_count
            model = _whole_model(stream, max(batch_sizes), length, seconds_left)
        random = np.random.default_rng([seed, number])
        prefix_columns = [np.full(size, token) for token in prefix]
        starts = np.column_stack([*prefix_columns, random.integers(vocabulary, size=size)])
        sampler = _Sampler(random, partial(report, number))
        batch = _write(model, torch.tensor(starts, device=stream.device), length, sampler)
        batches.append(batch)
        if kept:
            _keep(batch, kept, name)
    del model
    release_freed_memory()
    # Each sample starts with a sequence, and so with any BOS.
    packed = np.concatenate(batches).reshape(samples, -1)
    return torch.from_numpy(packed[:, :sample_length].copy())


def _keep(batch: NDArray[np.int64], kept: KeptFiles, name: str) -> None:
    content = io.BytesIO()
    np.save(content, batch)
    kept.write(name, [content.getvalue()])
    kept.commit()


class _Sampler(transformers.LogitsProcessor):
    """Draws each token itself, from our own generator, and leaves `generate` only that one to take."""

    def __init__(self, random: np.random.Generator, on_step: Callable[[int], object]) -> None:
        self._random = random
        self._on_step = on_step

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._on_step(input_ids.shape[1])
        probabilities = scores.softmax(-1)
        if not probabilities.sum().isfinite():
            raise ValueError("the model gives NaN or infinity, so it cannot write its own text")
        uniform = torch.tensor(self._random.random((len(scores), 1), np.float32))
        tokens = drawn_tokens(probabilities, uniform)
        return scores.zero_().scatter_(1, tokens, 1)


def _write(model: Any, starts: torch.Tensor, length: int, sampler: _Sampler) -> Any:
    # Not the model's own settings, which may cut off the distribution or stop at an end token.
    model.generation_config = transformers.GenerationConfig(max_length=length, do_sample=False, use_cache=True)  # type: ignore[no-untyped-call]
    with meta_model.quietly(), running(starts.device), bf16_autocast(starts.device):
        tokens = model.generate(input_ids=starts, attention_mask=torch.ones_like(starts), logits_processor=[sampler])
    return tokens.cpu().numpy()


def _whole_model(stream: LayerStream, batch: int, length: int, seconds: float) -> Any:
    """Load the model whole. Refuse one that would not fit, or would take unreasonably long."""
    dtype = torch.bfloat16 if gains_from_bfloat16(stream.device) else torch.float32
    with meta_model.quietly():
        model = weightless_model(copy.deepcopy(stream.config), stream.device, dtype)
    tensors = model.state_dict()
    keys = [key for key in tensors if stream.architecture.role(key) is not Role.VISION]
    values = sum(tensors[key].numel() for key in keys)

    needed = dtype.itemsize * (1.1 * values + batch * length * _cached_by_token(stream))
    free = available_memory(stream.device)
    if needed > free:
        _refuse(f"hold the whole model, in {size_in_words(needed)} of memory, and {size_in_words(free)} is free")
    hours = seconds / 3600
    if hours > _MOST_HOURS:
        _refuse(f"take about {hours:.0f} hours here")

    with meta_model.quietly():
        Weights(model, stream.checkpoint, stream.architecture, stream.device, dtype).load(keys)
    return model


def _cached_by_token(stream: LayerStream) -> float:
    """Count the keys and values that all the layers keep for one token."""
    config = stream.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return float(2 * len(stream) * config.hidden_size * key_heads / heads)


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"writing the model's own text would {cause}. Give --text a file, and not --effort max.")

"""Text that the model writes itself, which covers what it knows better than one document does.

The idea is that of "LLM-QAT" (Liu and others, 2023): sample at temperature 1, each sequence from one random token.
Every token needs every layer, so this alone holds the whole model.
"""

import copy
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from fewbits._architectures import Role, meta_model
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.transformers.drawing import drawn_tokens
from fewbits._engines.transformers.duration import seconds_a_multiplication
from fewbits._engines.transformers.memory import available_memory, release_freed_memory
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
) -> torch.Tensor:
    """Tokens of this shape, [samples, length]. Each batch is kept in `folder`, where a later run finds it."""
    begin(Stage.OWN_TEXT)
    opening = special_tokens_around(tokenizer)[0]
    length = max(min(WRITING_LENGTH, shape[1]), len(opening) + 2)
    vocabulary = min(len(tokenizer), stream.config.get_text_config().vocab_size)
    sequences = shape[0] * math.ceil(shape[1] / length)
    sizes = [len(batch) for batch in np.array_split(range(sequences), -(-sequences // WRITING_BATCH))]
    kept = KeptFiles(folder / "samples") if folder else None
    model, batches = None, []
    for number, size in enumerate(sizes):
        name = f"{number}.npy"
        if kept and name in kept.names:
            batches.append(np.load(kept.folder / name))
            continue
        model = model or _whole_model(stream, max(sizes), length, (len(sizes) - number) * length)
        random = np.random.default_rng([seed, number])
        starts = np.column_stack([*(np.full(size, token) for token in opening), random.integers(vocabulary, size=size)])
        sampler = _Sampler(random, lambda step, number=number: progress(number * length + step, len(sizes) * length))  # type: ignore[misc]
        batches.append(_write(model, torch.tensor(starts, device=stream.device), length, sampler))
        if kept:
            np.save(content := io.BytesIO(), batches[-1])
            kept.write(name, [content.getvalue()])
            kept.commit()
    del model
    release_freed_memory()
    # Each sample starts with a sequence, and so with any BOS.
    samples = np.concatenate(batches).reshape(shape[0], -1)
    return torch.from_numpy(samples[:, : shape[1]].copy())


class _Sampler(transformers.LogitsProcessor):
    """Draws each token itself, from our own generator, and leaves `generate` only that one to take."""

    def __init__(self, random: np.random.Generator, on_step: Callable[[int], object]) -> None:
        self._random, self._on_step = random, on_step

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._on_step(input_ids.shape[1])
        probabilities = scores.softmax(-1)
        if not probabilities.sum().isfinite():
            raise ValueError("the model gives NaN or infinity, so it cannot write its own text")
        tokens = drawn_tokens(probabilities, torch.tensor(self._random.random((len(scores), 1), np.float32)))
        return scores.zero_().scatter_(1, tokens, 1)


def _write(model: Any, starts: torch.Tensor, length: int, sampler: _Sampler) -> Any:
    # Not the model's own settings, which may cut off the distribution or stop at an end token.
    model.generation_config = transformers.GenerationConfig(max_length=length, do_sample=False, use_cache=True)  # type: ignore[no-untyped-call]
    with meta_model.quietly(), running(starts.device), bf16_autocast(starts.device):
        options = {"attention_mask": torch.ones_like(starts), "logits_processor": [sampler]}
        return model.generate(input_ids=starts, **options).cpu().numpy()


def _whole_model(stream: LayerStream, batch: int, length: int, steps: int) -> Any:
    """Refuses a model that would not fit, or would take unreasonably long."""
    dtype = torch.bfloat16 if gains_from_bfloat16(stream.device) else torch.float32
    with meta_model.quietly():
        model = weightless_model(copy.deepcopy(stream.config), stream.device, dtype)
    sizes = {k: t.numel() for k, t in model.state_dict().items() if stream.architecture.role(k) is not Role.VISION}
    config = stream.config.get_text_config()
    shared = (getattr(config, "num_key_value_heads", None) or 1) / (getattr(config, "num_attention_heads", None) or 1)
    cache = (
        2
        * batch
        * length
        * len(stream)
        * config.hidden_size
        * (shared if hasattr(config, "num_key_value_heads") else 1)
    )
    needed, free = dtype.itemsize * (1.1 * sum(sizes.values()) + cache), available_memory(stream.device)
    hours = steps * sum(sizes.values()) * batch * seconds_a_multiplication(batch, dtype, stream.device) / 3600
    if needed > free or hours > _MOST_HOURS:
        cause = f"take about {hours:.0f} hours here"
        if needed > free:
            cause = f"hold the whole model, in {size_in_words(needed)} of memory, and {size_in_words(free)} is free"
        raise ValueError(f"writing the model's own text would {cause}. Give --text a file, and not --effort max.")
    with meta_model.quietly():
        Weights(model, stream.checkpoint, stream.architecture, stream.device, dtype).load(sizes)
    return model

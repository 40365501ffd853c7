"""Writing a model's own text in transformers. Every token needs every layer, so this alone holds the whole model."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from fewbits._architectures import Role, meta_model
from fewbits._engines.memory import available_memory, release_freed_memory
from fewbits._engines.own_text import NOT_FINITE, Batch, check_time_to_write, refuse_to_write
from fewbits._engines.precision import gains_from_bfloat16, running
from fewbits._engines.samples import Tokens
from fewbits._engines.transformers.attention import quick_layers
from fewbits._engines.transformers.drawing import drawn_tokens
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Weights, weightless_model
from fewbits._words import size_in_words


@contextmanager
def writer(stream: LayerStream, expected_seconds: float) -> Iterator[Callable[[Batch], Tokens]]:
    """The model is loaded only if a batch is asked for. `expected_seconds` is the time to write all the text."""
    model = None

    def write(batch: Batch) -> Tokens:
        nonlocal model
        if model is None:
            model = _whole_model(stream, len(batch.starts), batch.length, expected_seconds * batch.share_left)
        starts = torch.tensor(batch.starts, device=stream.device)
        return _write(model, starts, batch.length, _Sampler(batch.random, batch.on_step))

    yield write
    model = None
    release_freed_memory()


class _Sampler(transformers.LogitsProcessor):
    """Draws each token itself, from our own generator, and leaves `generate` only that one to take."""

    def __init__(self, random: np.random.Generator, on_step: Callable[[int], object]) -> None:
        self._random = random
        self._on_step = on_step

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._on_step(input_ids.shape[1])
        probabilities = scores.softmax(-1)
        if not probabilities.sum().isfinite():
            raise ValueError(NOT_FINITE)
        uniform = torch.tensor(self._random.random((len(scores), 1), np.float32))
        tokens = drawn_tokens(probabilities, uniform)
        return scores.zero_().scatter_(1, tokens, 1)


def _write(model: Any, starts: torch.Tensor, length: int, sampler: _Sampler) -> Tokens:
    # Not the model's own settings, which may cut off the distribution or stop at an end token.
    model.generation_config = transformers.GenerationConfig(max_length=length, do_sample=False, use_cache=True)  # type: ignore[no-untyped-call]
    # A step has too few tokens to pay for rounding the weights to int16.
    in_bfloat16 = quick_layers(starts.device, allowed=gains_from_bfloat16(starts.device))
    with meta_model.quietly(), running(starts.device), in_bfloat16:
        tokens = model.generate(input_ids=starts, attention_mask=torch.ones_like(starts), logits_processor=[sampler])
    return np.asarray(tokens.cpu())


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
        refuse_to_write(
            f"hold the whole model, in {size_in_words(needed)} of memory, and {size_in_words(free)} is free"
        )
    check_time_to_write(seconds)

    with meta_model.quietly():
        Weights(model, stream.checkpoint, stream.architecture, stream.device, dtype).load(keys)
    return model


def _cached_by_token(stream: LayerStream) -> float:
    """Count the keys and values that all the layers keep for one token."""
    config = stream.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    return float(2 * len(stream) * config.hidden_size * key_heads / heads)

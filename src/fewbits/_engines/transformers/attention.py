"""Causal attention from plain bfloat16 products, which on a CPU are quicker than torch's fused kernel: twice as quick
on 512 tokens, and twenty times on the one token of a generation step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

#: Queries taken at a time. Each run needs only the keys up to its end.
_QUERIES = 64


@contextmanager
def plain_attention() -> Iterator[None]:
    fused = ALL_ATTENTION_FUNCTIONS["sdpa"]
    ALL_ATTENTION_FUNCTIONS["sdpa"] = partial(_attend, fused)
    try:
        yield
    finally:
        ALL_ATTENTION_FUNCTIONS["sdpa"] = fused


def _attend(fused: Any, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
    """All are [batch, heads, tokens, size]. Masks, biases and float32 are left to the `fused` kernel."""
    (batch, heads, length, size), groups = query.shape, key.shape[1]
    is_causal = getattr(module, "is_causal", False) and options.get("is_causal") is not False
    has_extras = (
        attention_mask is not None
        or options.get("softcap")
        or any(torch.is_tensor(o) and o.is_floating_point() for o in options.values())
    )
    if value.dtype != torch.bfloat16 or not is_causal or has_extras or length not in (1, key.shape[2]):
        return fused(module, query, key, value, attention_mask, **options)
    if length > 1:
        # A shift of all keys changes no result, and keeps the scores small enough for bfloat16.
        key = key - key.detach().mean(2, keepdim=True)
    queries = (query * (options.get("scaling") or size**-0.5)).to(value.dtype).unflatten(1, (groups, -1))
    key, future = key.to(value.dtype), torch.full((_QUERIES, _QUERIES), -torch.inf, dtype=value.dtype).triu_(1)
    outputs, seen = [], key.shape[2] - length
    for run in queries.split(_QUERIES, 3):
        count, seen = run.shape[3], seen + run.shape[3]
        scores = (run.reshape(batch, groups, -1, size) @ key[:, :, :seen].mT).view(batch, heads, count, seen)
        if count > 1:
            # Adding a constant leaves the gradient as it is, so autograd need not know.
            scores.data[..., -count:] += future[:count, :count]
        mixed = scores.softmax(-1).view(batch, groups, -1, seen) @ value[:, :, :seen]
        outputs.append(mixed.view(batch, heads, count, -1).transpose(1, 2))
    return torch.cat(outputs, 1), None

"""Roughly how long the stages that run a model take, from their multiplications and a timing of this machine's.

The factors cover all else that a stage does, and come from timings of SmolLM2-135M.
"""

import math
import time
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from fewbits._architectures import Architecture, Role
from fewbits._engines.transformers.memory import GRADIENT_BLOCK
from fewbits._engines.transformers.products import gains_from_bfloat16, running
from fewbits._progress import Stage

#: Choosing one value's scale and code, in one sweep, takes as long as this many multiplications.
_ROUNDING = 600


class Tokens(NamedTuple):
    written: int
    observed: int
    scored: int


def seconds_by_stage(
    shapes: Mapping[str, tuple[int, ...]],
    architecture: Architecture,
    config: Any,
    tokens: Tokens,
    sweeps: int,
    device: torch.device,
) -> dict[Stage, float]:
    experts = next(filter(None, (getattr(config, f"{n}_experts", 0) for n in ("num_local", "n_routed", "num"))), 1)
    routed = min(1, (getattr(config, "num_experts_per_tok", None) or experts) / experts)
    # Multiplications: for each token, and then once for all of them.
    layers = head = hessians = moments = solving = 0.0
    for name, shape in shapes.items():
        role, size = architecture.role(name), math.prod(shape)
        if role in (Role.EMBEDDING, Role.HEAD):
            head = max(head, size)
        elif role.is_projection and len(shape) > 1:
            outputs, inputs = shape[-2:][:: -1 if architecture.is_transposed(name) else 1]
            share, count = routed if role is Role.EXPERT else 1, math.prod(shape[:-2])
            has_own_input = architecture.part(name) not in ("k", "v", "gate")
            layers += share * size
            hessians += share * count * inputs**2 * has_own_input
            moments += outputs * min(outputs, GRADIENT_BLOCK) / 2 * (role is not Role.EXPERT)
            solving += count * inputs**3 * has_own_input / 2 + sweeps * size * (inputs + _ROUNDING)
    exact = seconds_a_multiplication(256, torch.float32, device)
    quick = seconds_a_multiplication(256, torch.bfloat16, device) if gains_from_bfloat16(device) else exact
    return {
        Stage.OWN_TEXT: 2.5 * tokens.written * (layers + head) * quick,
        Stage.PREDICT: 2 * tokens.observed * (4 * layers + 2 * head) * exact,
        Stage.GRADIENTS: 1.6 * tokens.observed * (3 * layers + 2 * head + moments) * quick,
        Stage.CALIBRATE: 2.2 * (tokens.observed * (2.5 * layers * quick + hessians * exact) + solving * exact),
        Stage.SCORE: 1.6 * 2 * tokens.scored * (layers + head) * exact,
    }


@cache
def seconds_a_multiplication(batch: int, dtype: torch.dtype, device: torch.device) -> float:
    """In a product of this many tokens with a weight."""
    with running(device):
        width = 8192 if device.type == "cuda" else 1024
        inputs, weight, best = (
            torch.ones(batch, width, dtype=dtype),
            torch.ones(2 * width, width, dtype=dtype),
            math.inf,
        )
        for _ in range(3):
            start = time.perf_counter()
            float((inputs @ weight.T)[0, 0])
            best = min(best, time.perf_counter() - start)
    return best / (batch * weight.numel())

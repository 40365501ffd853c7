"""Keeping a sum exact while a model runs in bfloat16."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def float32(device: torch.device) -> AbstractContextManager[Any]:
    """Turn autocast off, so that products of float32 tensors stay in float32."""
    return torch.autocast(device.type, enabled=False)

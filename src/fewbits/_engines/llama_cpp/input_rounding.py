"""What it costs that llama.cpp rounds a product's inputs to 8 bits.

On a CPU, a type with super-blocks gives 256 inputs one scale. Where a few inputs are outliers, that can cost more than
five-bit weights do. Other types, and all types on CUDA, give a scale to 32.
"""

from collections.abc import Collection, Sequence

import numpy as np

from fewbits._checkpoints import Checkpoint
from fewbits._engines.llama_cpp.lanes import Lane
from fewbits._engines.llama_cpp.products import products_in
from fewbits._engines.llama_cpp.replay import Replay
from fewbits._engines.llama_cpp.weight_errors import Floats, power_after_feedback
from fewbits._formats.records import SUPER_BLOCK

_BLOCK = 32


def super_block_noise(
    replay: Replay, first_lanes: Sequence[Lane], source: Checkpoint, names: Collection[str]
) -> dict[str, float]:
    """Return the relative squared error of a calibrated weight that would cost as much as super-blocks add."""
    lanes = [dict(lane) for lane in first_lanes]
    found = {}
    reached = 0
    for product in products_in(replay.graph, source, names):
        if product.columns % SUPER_BLOCK:
            continue
        replay.advance(lanes, range(reached, product.place))
        reached = product.place
        added = 0.0
        power = 0.0
        for lane in lanes:
            matrices = product.matrices_in(lane)
            for matrix in np.unique(matrices):
                inputs = product.inputs_in(lane)[matrices == matrix].astype(np.float32)
                # The first token may be an attention sink, which is rounded by itself.
                inputs = inputs[1:] if product.choices is None else inputs
                added += _rounding_noise(inputs, SUPER_BLOCK) - _rounding_noise(inputs, _BLOCK)
                power += power_after_feedback(inputs)
        found[product.name] = added / power if power else 0.0
    return found


def _rounding_noise(inputs: Floats, block: int) -> float:
    """Each value's error is uniform within one step."""
    steps = np.abs(inputs.reshape(-1, block)).max(1).astype(np.float64) / 127
    return block * float(np.square(steps).sum()) / 12

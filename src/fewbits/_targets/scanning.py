"""The pass that reads each tensor before any is quantized."""

from collections.abc import Collection

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.workers import Workers
from fewbits._progress import Stage, begin
from fewbits._targets import contents


def largest_magnitudes(
    tensors: Checkpoint, architecture: Architecture, workers: Workers, *, known: Collection[str] = ()
) -> dict[str, float]:
    """Read each tensor that is not `known`. Refuse NaN and infinity, except in buffers: a mask may hold -inf."""
    names = [name for name in tensors if name not in known and architecture.role(name) is not Role.BUFFER]
    if not names:
        return {}
    begin(Stage.SCAN)
    found = workers.run(contents.largest_magnitude, [tensors], [((name,),) for name in names])
    return dict(zip(names, found, strict=True))

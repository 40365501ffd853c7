"""The targets, by the names that users give."""

from fewbits._checkpoints.compressed_tensors.target import CompressedTensorsTarget
from fewbits._checkpoints.gguf.target import GgufTarget
from fewbits._checkpoints.target import Target
from fewbits._formats import one_of

TARGETS: dict[str, type[Target]] = {target.name: target for target in (CompressedTensorsTarget, GgufTarget)}


def target_named(name: str) -> type[Target]:
    return TARGETS[one_of(name, TARGETS, "target")]

"""The targets, by the names that users give."""

from fewbits._formats import one_of
from fewbits._targets.compressed_tensors.target import CompressedTensorsTarget
from fewbits._targets.gguf.target import GgufTarget
from fewbits._targets.mlx.target import MlxTarget
from fewbits._targets.target import Target

TARGETS: dict[str, type[Target]] = {target.name: target for target in (CompressedTensorsTarget, GgufTarget, MlxTarget)}


def target_named(name: str) -> type[Target]:
    return TARGETS[one_of(name, TARGETS, "target")]

"""What llama.cpp can hold."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from fewbits._architectures import Architecture
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.target import Holds, Writer, objection_to_rows, objection_to_scheme
from fewbits._formats import Scheme


class GgufTarget:
    name: ClassVar[str] = "gguf"
    is_folder: ClassVar[bool] = False
    formats: ClassVar[Mapping[str, Holds]] = {
        "mxfp4": Holds((32,)),
        "nvfp4": Holds((16,), 64),
        "iq4_nl": Holds((32,)),
        "int4": Holds((32,)),
        "int8": Holds((32,)),
    }
    menu: ClassVar[tuple[str, ...]] = ("mxfp4:scale=search", "nvfp4:scale=search", "iq4_nl:scale=search", "int8")
    widens_scales: ClassVar[bool] = False

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    def objection(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        if objection := objection_to_scheme(self, scheme):
            return objection
        if len(shape) != 2 or not name.endswith(".weight") or self.architecture.is_transposed(name):
            return "it is not the weight of a linear layer"
        if scheme.format.has_tensor_scale and not self.architecture.role(name).is_projection:
            return f"gguf has no tensor scale for embeddings or the head, which {scheme.format.name} needs"
        return objection_to_rows(self, shape[1], scheme)

    def misreads(self, name: str, scheme: Scheme) -> bool:
        return False

    def fused_group(self, name: str) -> str:
        return name

    def format_group(self, name: str) -> str:
        return self.architecture.fused_group(name)

    def writer(self, source: Checkpoint, shard_bytes: int) -> Writer:
        # The gguf package is slow to import, and a plan does not need it.
        from fewbits._checkpoints.gguf.write import GgufWriter

        return GgufWriter(source)

"""What the runtimes can load."""

from collections.abc import Sequence
from typing import NamedTuple

from fewbits._architectures.architecture import reason_to_keep
from fewbits._formats import Scheme, one_of

#: An integer block of any length.
_ANY = 0


class Target(NamedTuple):
    name: str
    #: For each format, its blocks and what a row's length must be a multiple of.
    formats: dict[str, tuple[tuple[int | str, ...], int]]
    #: What `fewbits quantize --bits` chooses from.
    menu: tuple[str, ...]
    fuses: bool

    def takes(self, name: str, shape: Sequence[int]) -> bool:
        """Whether a tensor of this kind can be quantized at all."""
        is_embedding = reason_to_keep(name) == "an embedding"
        return len(shape) == 2 and name.endswith(".weight") and not (is_embedding and self.name != "gguf")

    def misreads_experts(self, scheme: Scheme) -> bool:
        """transformers 5.27 merges experts as it loads them, and then drops or misreads these formats' scales."""
        return self.fuses and scheme.format.name in ("nvfp4", "mxfp8_e4m3")

    def check_scheme(self, scheme: Scheme) -> None:
        if objection := self._objection_to(scheme):
            raise ValueError(objection)

    def objection(self, scheme: Scheme, name: str, shape: Sequence[int], axis: int | None) -> str | None:
        if objection := self._objection_to(scheme):
            return objection
        if not self.takes(name, shape):
            return f"{self.name} cannot hold {name} quantized: it is not the weight of a linear layer"
        if axis != 1:
            return f"{self.name} holds blocks along a linear layer's rows, and those of {name} run along axis {axis}"
        format = scheme.format
        if format.has_tensor_scale and reason_to_keep(name) and self.name == "gguf":
            return f"gguf has no tensor scale for {name}, so it cannot be {format.name}"
        for multiple in (self.formats[format.name][1], format.block):
            if isinstance(multiple, int) and shape[1] % multiple:
                return (
                    f"{self.name} needs rows of a multiple of {multiple} values for {scheme}, but {name} has {shape[1]}"
                )
        return None

    def _objection_to(self, scheme: Scheme) -> str | None:
        format = scheme.format
        if format.name not in self.formats:
            return f"{self.name} cannot hold {format.name}; it takes {', '.join(self.formats)}"
        blocks = self.formats[format.name][0]
        if format.block not in blocks and not (_ANY in blocks and isinstance(format.block, int)):
            valid = " or ".join("a number" if block == _ANY else str(block) for block in blocks)
            return f"{self.name} cannot hold {format.name} with block={format.block}; the block must be {valid}"
        return None


TARGETS = {
    target.name: target
    for target in (
        Target(
            "compressed-tensors",
            {
                "mxfp4": ((32,), 1),
                "nvfp4": ((16,), 1),
                "mxfp8_e4m3": ((32,), 1),
                "int4": ((_ANY, "row"), 8),
                "int8": ((_ANY, "row"), 4),
                "fp8_e4m3": (("row",), 1),
            },
            (
                "mxfp4:scale=search",
                "nvfp4:scale=search",
                *(f"int4:scale=search,block={n}" for n in (128, 64, 32)),
                "int8:block=row",
            ),
            fuses=True,
        ),
        Target(
            "gguf",
            {"mxfp4": ((32,), 1), "nvfp4": ((16,), 64), "iq4_nl": ((32,), 1), "int4": ((32,), 1), "int8": ((32,), 1)},
            ("mxfp4:scale=search", "nvfp4:scale=search", "iq4_nl:scale=search", "int8"),
            fuses=False,
        ),
    )
}


def target_named(name: str) -> Target:
    return TARGETS[one_of(name, TARGETS, "target")]

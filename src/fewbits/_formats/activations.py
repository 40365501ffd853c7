"""The ways in which a runtime rounds a layer's inputs while it runs, and the weights that it multiplies them by."""

from typing import NamedTuple

from fewbits._formats.numbers import Integer
from fewbits._formats.scheme import Scheme, as_scheme

_ALIASES = {"fp8": "fp8_e4m3"}


class ActivationScheme(NamedTuple):
    name: str
    #: What does the same to a matrix with a row for each token.
    rounding: Scheme
    #: A GPU's matrix units take these with such inputs. Only their formats count.
    weights: tuple[str, ...]

    @property
    def is_static(self) -> bool:
        """Whether it has a scale that is found on text, and stored."""
        return self.rounding.format.block == "tensor" or self.rounding.format.has_tensor_scale

    @property
    def is_integer(self) -> bool:
        return isinstance(self.rounding.format.element, Integer)

    @property
    def reach(self) -> float:
        """The largest value that it holds when that scale is 1."""
        format = self.rounding.format
        return format.element.max * (format.scale_type.max if format.has_tensor_scale else 1)

    def goes_with(self, scheme: Scheme) -> bool:
        formats = (as_scheme(each).format for each in self.weights)
        return any((each.name, each.block) == (scheme.format.name, scheme.format.block) for each in formats)

    def weight_scheme(self, scheme: str | Scheme) -> Scheme:
        """Beside int8 inputs, int8 weights are scaled by row unless they name a block."""
        found = as_scheme(scheme)
        is_open = found.format.name == self.rounding.format.name == "int8" and "block" not in str(scheme).lower()
        return Scheme(found, block="row") if is_open else found


_FP8_WEIGHTS = ("fp8_e4m3", "fp8_e4m3:block=tensor")
ACTIVATIONS = {
    name: ActivationScheme(name, Scheme(rounding), weights)
    for name, rounding, weights in (
        ("fp8_e4m3", "fp8_e4m3", _FP8_WEIGHTS),
        ("fp8_e4m3:block=tensor", "fp8_e4m3:block=tensor", _FP8_WEIGHTS),
        ("fp8_e4m3:block=128", "fp8_e4m3:block=128", ("fp8_e4m3:block=128x128",)),
        ("int8", "int8:block=row", ("int8:block=row",)),
        ("int8:block=tensor", "int8:block=tensor", ("int8:block=row",)),
        ("nvfp4", "nvfp4", ("nvfp4",)),
        ("mxfp4", "mxfp4:scale=even", ("mxfp4",)),
        ("mxfp8_e4m3", "mxfp8:scale=rceil", ("mxfp8_e4m3",)),
    )
}
#: How a runtime rounds the keys and values in an FP8 cache.
FP8_CACHE = ACTIVATIONS["fp8_e4m3:block=tensor"]


def activations_named(spelling: str | Scheme) -> ActivationScheme:
    if not isinstance(spelling, str | Scheme):
        raise TypeError(f"activations must be a string such as 'fp8_e4m3', not {type(spelling).__name__}")
    name, colon, options = str(spelling).strip().lower().partition(":")
    try:
        scheme = as_scheme(_ALIASES.get(name, name) + colon + options)
    except ValueError:
        scheme = None
    for each in ACTIVATIONS.values():
        if scheme == each.rounding or (scheme == as_scheme(each.name) and "block=32" not in options):
            return each
    raise ValueError(f"fewbits writes no activations in {str(spelling)!r}; {pairs_in_words()}")


def check_pair(scheme: Scheme, activations: ActivationScheme, subject: str = "weights") -> None:
    if not activations.goes_with(scheme):
        # Leave out the scale rule: it does not affect the pairing, and the user may have typed no "scale=search".
        weights = Scheme(scheme.format)
        raise ValueError(f"{subject} in {weights} cannot take activations in {activations.name}; {pairs_in_words()}")


def pairs_in_words() -> str:
    by_weights: dict[tuple[str, ...], list[str]] = {}
    for each in ACTIVATIONS.values():
        by_weights.setdefault(each.weights, []).append(each.name)
    pairs = (f"-f {' or '.join(weights)} with {' or '.join(names)}" for weights, names in by_weights.items())
    return f"the pairs are: {'; '.join(pairs)}"

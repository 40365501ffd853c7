"""What a scheme's spelling means in an export. There, unlike for an array, these formats search for their scales."""

from fewbits._formats import Scheme, as_scheme

_SEARCHED = ("mxfp4", "nvfp4", "int4", "iq4_nl")


def searching_by_default(spelling: str | Scheme) -> Scheme:
    """Return the scheme, with the scale search unless the spelling names a rule."""
    scheme = as_scheme(spelling)
    if _searches_by_default(scheme) and not scheme._has_named_rule:
        return Scheme(scheme.format, scale="search", rounding=scheme.rounding)
    return scheme


def spelling_in_export(scheme: Scheme) -> str:
    """Return the shortest spelling that `searching_by_default` reads as this scheme."""
    if not _searches_by_default(scheme):
        return str(scheme)
    plain = str(Scheme(scheme.format, rounding=scheme.rounding))
    if scheme.scale == "search":
        return plain
    separator = "," if ":" in plain else ":"
    return f"{plain}{separator}scale={scheme.scale}"


def with_its_rule(spelling: str | Scheme) -> str:
    """Return the usual spelling, but keep a rule that was named: leaving it out would ask for the search."""
    scheme = Scheme(spelling)
    if scheme._has_named_rule and not Scheme(str(scheme))._has_named_rule:
        return spelling_in_export(scheme)
    return str(scheme)


def _searches_by_default(scheme: Scheme) -> bool:
    # The search may clip, which would bias stochastic rounding.
    is_searched = scheme.format.name in _SEARCHED or scheme.format.has_biases
    return is_searched and scheme.rounding != "stochastic"

"""An export's arguments, once they have been checked. Whatever they alone show to be wrong is refused here."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits._calibration.effort import Effort
from fewbits._checkpoints.workers import Workers
from fewbits._engines.run_options import OwnText
from fewbits._export.converter.checkout import Converter
from fewbits._formats import FloatType, Scheme
from fewbits._planning import Plan
from fewbits._planning.importance import REMEDY, useless_without_importance
from fewbits._planning.request import Request, Selection, SizeBudget
from fewbits._targets.registry import TARGETS, target_named
from fewbits._targets.spelling import searching_by_default
from fewbits._targets.target import Output, Target
from fewbits._text.names import Name
from fewbits._text.sources import Text

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix

_DEFAULT_TARGET = "compressed-tensors"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    #: One for each output. Only a ladder has several, and its `destination` is their folder.
    requests: tuple[Request, ...]
    is_ladder: bool
    #: The tokens for which a size counts memory. Each size gets that memory once the model is open.
    context: int | None
    selection: Selection
    kind: type[Target]
    destination: Path
    shard_size: int | None
    #: What to calibrate on, or in its place an importance file, and what to score on.
    text: Text | OwnText | None
    imatrix: "Imatrix | None"
    evaluation: Text | None
    #: The names of those files, none of which may end up in the export.
    private: list[Name]
    #: llama.cpp's converter, if one was named, and whether a model with a vision or audio tower gets a projector.
    converter: Converter | None
    writes_projector: bool
    effort: Effort
    seed: int
    device: str | None
    workers: Workers

    @property
    def runs_model(self) -> bool:
        return self.text is not None or self.evaluation is not None

    @property
    def projector_path(self) -> Path:
        """llama.cpp tells a projector by this word in its name, in a folder and on the hub."""
        return self.destination.with_name(f"mmproj-{self.destination.name}")

    def output_for(self, request: Request) -> Output:
        imatrix = None if isinstance(request, FloatType) else self.imatrix
        return Output(self.destination.name, self.shard_size, _label_of(request), imatrix)


def size_limit_of(request: Request) -> int | None:
    """Return the most bytes of the output, if they were given as a number. A preset is no promise of bytes."""
    return request.output_limit if isinstance(request, SizeBudget) else None


def target_for(name: str | None, path: str | os.PathLike[str], scheme_or_plan: object) -> type[Target]:
    if name is not None:
        return target_named(name)
    for kind in TARGETS.values():
        if kind.suffix and os.fspath(path).lower().endswith(kind.suffix):
            return kind
    if isinstance(scheme_or_plan, Plan) and scheme_or_plan.target is not None:
        return target_named(scheme_or_plan.target)
    usual = target_named(_DEFAULT_TARGET)
    others = _formats_in(scheme_or_plan) - usual.formats.keys()
    return next((kind for kind in TARGETS.values() if kind.is_folder and others & kind.formats.keys()), usual)


def _formats_in(scheme_or_plan: object) -> set[str]:
    spellings = scheme_or_plan.schemes.values() if isinstance(scheme_or_plan, Plan) else [scheme_or_plan]
    return {str(spelling).partition(":")[0].strip().lower() for spelling in spellings}


def converter_for(llama_cpp: str | os.PathLike[str] | None, kind: type[Target]) -> Converter | None:
    """The environment's is meant for every run, so it is checked only by one that needs it."""
    if llama_cpp is None:
        folder = os.environ.get("FEWBITS_LLAMA_CPP")
        return Converter(folder, "FEWBITS_LLAMA_CPP") if folder and kind.takes_gguf else None
    if not kind.takes_gguf:
        raise ValueError(f"--llama-cpp makes a GGUF, and the target is {kind.name}: give an output that ends in .gguf")
    converter = Converter(llama_cpp, "--llama-cpp")
    converter.check_is_there()
    return converter


def check_rules_apply(
    request: Request, selection: Selection, kind: type[Target], *, has_text: bool, has_imatrix: bool
) -> None:
    """Refuse a format that needs text or an imatrix and has neither, and a rule that those would set aside."""
    schemes = {each for each in selection.tensor_types.values() if isinstance(each, Scheme)}
    if isinstance(request, Plan):
        schemes |= {searching_by_default(scheme) for scheme in request.schemes.values() if scheme}
    elif isinstance(request, Scheme):
        schemes.add(request)
    needy = {scheme.format.name for scheme in schemes} & kind.needs_importance
    if needy and not (has_text or has_imatrix):
        raise ValueError(f"{useless_without_importance(needy)}. {REMEDY}")
    for scheme in sorted(schemes, key=str):
        if has_text and scheme.rounding != scheme.format.default_rounding:
            raise ValueError(f"--text decides how values are rounded: leave out rounding={scheme.rounding}, or --text")
        usual_rule = searching_by_default(Scheme(scheme.format, rounding=scheme.rounding)).scale
        if (has_text or has_imatrix) and scheme.scale not in (usual_rule, "search"):
            option = "--text" if has_text else "--imatrix"
            raise ValueError(f"{option} searches for each scale: leave out scale={scheme.scale}, or {option}")


def _label_of(request: Request) -> str | None:
    """Return the name that the user gave to the whole file, if llama-quantize has the same."""
    if isinstance(request, SizeBudget) and isinstance(request.limit, str):
        return request.limit
    if isinstance(request, Scheme) and request.format._is_ggml:
        return request.format.name
    return None

"""Some formats are useless unless the search knows which columns matter. Text or an imatrix tells it."""

from collections.abc import Iterable, Mapping

from fewbits._architectures import Role
from fewbits._architectures.gguf_draft_layers import gguf_draft_layers
from fewbits._formats import Scheme
from fewbits._planning.request import Selection
from fewbits._targets.model import Outline
from fewbits._words import first_few

REMEDY = "Give --text a file or auto, or give --imatrix"


def weights_with_importance(model: Outline, selection: Selection, *, is_for_later: bool) -> set[str]:
    """Return the weights for which a budget may choose such a format.

    A plan `is_for_later`: its export may still get text or an imatrix, and is refused if it does not.
    No text reaches a draft layer. And an embedding's rows are looked up whole, so there no column can be spared.
    """
    role = model.target.architecture.role
    covered = model.source if selection.calibrates or is_for_later else selection.in_imatrix
    return {name for name in covered if role(name) is not Role.EMBEDDING} - _in_drafts(model)


def check_imatrix_covers(model: Outline, schemes: Mapping[str, Scheme], selection: Selection) -> None:
    """Refuse such a format for a projection that the imatrix lacks. A draft layer cannot change the model's output."""
    if selection.calibrates:
        return
    target = model.target
    drafts = _in_drafts(model)
    lacking = [
        name
        for name, scheme in schemes.items()
        if scheme.format.name in target.needs_importance
        and target.architecture.role(name).is_projection
        and name not in selection.in_imatrix
        and name not in drafts
    ]
    if lacking:
        raise ValueError(
            f"{useless_without_importance([schemes[lacking[0]].format.name])}, and the imatrix has nothing on "
            f"{first_few(lacking, 1)}. Pin another type there with --tensor-type, or use --text"
        )


def useless_without_importance(formats: Iterable[str]) -> str:
    names = sorted(name.upper() for name in formats)
    return f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} useless without importance"


def _in_drafts(model: Outline) -> set[str]:
    drafts = gguf_draft_layers(model.source)
    return {name for name in model.source if name.startswith(drafts) or model.target.architecture.is_in_draft(name)}

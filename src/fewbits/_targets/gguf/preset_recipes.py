"""The rules by which llama-quantize chooses a tensor's type under each of its names, as data."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from fewbits._architectures.gguf_categories import Category


class Model(NamedTuple):
    """What llama-quantize asks of a model's settings."""

    architecture: str
    layers: int
    experts: int
    heads: int
    kv_heads: int

    @property
    def is_70b(self) -> bool:
        """llama.cpp tells a model's size by its layers. LLaMA 65B has as many as the 70B, but no grouped heads."""
        if self.architecture == "llama":
            return self.layers == 80 and self.kv_heads != self.heads
        return self.layers == {"qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}.get(self.architecture)


class Place(NamedTuple):
    """A tensor is the one with this number, from 0, among `total` of its category."""

    number: int
    total: int
    model: Model


def _always(place: Place) -> bool:
    return True


def _first_two(place: Place) -> bool:
    return place.number < 2


def _first_four(place: Place) -> bool:
    return place.number < 4


def _first_sixteenth(place: Place) -> bool:
    return place.number < place.total // 16


def _first_eighth(place: Place) -> bool:
    return place.number < place.total // 8


def _middle(place: Place) -> bool:
    """All but the first and the last eighth."""
    return place.total // 8 <= place.number < 7 * place.total // 8


def _ends_and_every_third(place: Place) -> bool:
    return not _middle(place) or (place.number - place.total // 8) % 3 == 2


def _grouped_heads(place: Place) -> bool:
    """Four or more heads share their values, whose matrix is then so small that more bits cost little."""
    return 0 < 4 * place.model.kv_heads <= place.model.heads


def _four_experts(place: Place) -> bool:
    return place.model.experts >= 4


#: Conditions and their types. The first that holds decides.
_Choices = Mapping[Callable[[Place], bool], str]
_Rules = Mapping[Category, _Choices]
_NO_RULES: _Rules = {}
_Q = Category.Q
_K = Category.K
_V = Category.V
_OUTPUT = Category.OUTPUT
_DOWN = Category.DOWN


class Recipe(NamedTuple):
    """One name's types."""

    #: The type of every tensor that no rule names.
    base: str
    rules: _Rules = _NO_RULES
    #: An embedding that is not also the head has the base type, unless this gives another.
    embedding: str | None = None
    head: str = "q6_k"
    #: Under these circumstances, each category here has these rules instead. A later field outranks an earlier one.
    with_imatrix: _Rules = _NO_RULES
    with_8_experts: _Rules = _NO_RULES
    in_falcon: _Rules = _NO_RULES
    #: Whether this is one of the IQ1 and IQ2 mixes, which do without what all others share.
    is_tiny: bool = False


def _tiny(base: str, *, better: str, output: str | None = None) -> Recipe:
    """Make an IQ1 or IQ2 mix. The embedding, the values and the first downs have the `better` type."""
    rules: _Rules = {
        _V: {_grouped_heads: "q4_k", _four_experts: "q4_k", _always: better},
        _OUTPUT: {_always: output or base},
        _DOWN: {_first_eighth: better},
    }
    with_8_experts: _Rules = {_K: {_always: "q4_k"}, _OUTPUT: {_always: "q5_k"}}
    return Recipe(base, rules, embedding=better, head="q5_k", with_8_experts=with_8_experts, is_tiny=True)


_OUTPUT_IN_Q5_K: _Rules = {_OUTPUT: {_always: "q5_k"}}
_IQ4 = Recipe(
    "iq4_xs",
    {_V: {_grouped_heads: "q5_k"}, _DOWN: {_first_eighth: "q5_k"}},
    with_imatrix={_DOWN: {}},
    with_8_experts=_OUTPUT_IN_Q5_K,
)
RECIPES = {
    "iq1_s": _tiny("iq1_s", better="q2_k", output="iq2_xxs"),
    "iq1_m": _tiny("iq1_m", better="q2_k", output="iq2_xxs"),
    "iq2_xxs": _tiny("iq2_xxs", better="q2_k"),
    "iq2_xs": _tiny("iq2_xs", better="q2_k"),
    "iq2_s": _tiny("iq2_xs", better="iq3_s", output="iq3_s"),
    "iq2_m": _tiny("iq2_s", better="iq3_s", output="iq3_s"),
    "q2_k_s": Recipe("q2_k", {_V: {_grouped_heads: "q4_k"}, _DOWN: {_first_eighth: "q4_k"}}),
    "q2_k": Recipe(
        "q2_k",
        {_V: {_grouped_heads: "q4_k", _always: "q3_k"}, _OUTPUT: {_always: "q3_k"}, _DOWN: {_always: "q3_k"}},
        with_8_experts=_OUTPUT_IN_Q5_K,
    ),
    "iq3_xxs": Recipe(
        "iq3_xxs",
        {
            _Q: {_always: "iq2_s"},
            _K: {_always: "iq2_s"},
            _V: {_grouped_heads: "q4_k", _always: "iq3_s"},
            _OUTPUT: {_always: "iq3_s"},
            _DOWN: {_first_eighth: "q4_k", _always: "q3_k"},
        },
        embedding="iq3_s",
        head="q5_k",
        with_imatrix={_V: {_grouped_heads: "q4_k"}, _DOWN: {}},
        with_8_experts=_OUTPUT_IN_Q5_K,
    ),
    "iq3_xs": Recipe(
        "iq3_s",
        {
            _Q: {_always: "iq3_xxs"},
            _K: {_always: "iq3_xxs"},
            _V: {_grouped_heads: "q4_k"},
            Category.GATE: {_middle: "iq3_xxs"},
            Category.UP: {_middle: "iq3_xxs"},
        },
        with_8_experts=_OUTPUT_IN_Q5_K,
    ),
    "q3_k_s": Recipe("q3_k", with_8_experts=_OUTPUT_IN_Q5_K),
    "iq3_s": Recipe("iq3_s", {_V: {_grouped_heads: "q4_k"}}, with_8_experts=_OUTPUT_IN_Q5_K),
    "iq3_m": Recipe(
        "iq3_s",
        {_V: {_always: "q4_k"}, _OUTPUT: {_always: "q4_k"}, _DOWN: {_first_eighth: "q4_k"}},
        with_8_experts={_OUTPUT: {_always: "q5_k"}, _DOWN: {_ends_and_every_third: "q4_k"}},
    ),
    "q3_k_m": Recipe(
        "q3_k",
        {
            _V: {_first_two: "q5_k", _always: "q4_k"},
            _OUTPUT: {_always: "q4_k"},
            _DOWN: {_first_sixteenth: "q5_k", _always: "q4_k"},
        },
        with_8_experts=_OUTPUT_IN_Q5_K,
        in_falcon={_DOWN: {_first_sixteenth: "q5_k", _ends_and_every_third: "q4_k"}},
    ),
    "q3_k_l": Recipe(
        "q3_k",
        {_V: {_always: "q5_k"}, _OUTPUT: {_always: "q5_k"}, _DOWN: {_always: "q5_k"}},
        with_8_experts={_OUTPUT: {}},
        in_falcon={_OUTPUT: {_always: "q4_k"}, _DOWN: {_always: "q4_k"}},
    ),
    "iq4_xs": _IQ4,
    "q4_k_s": Recipe(
        "q4_k",
        {_V: {_first_four: "q5_k"}, _DOWN: {_first_eighth: "q5_k"}},
        with_8_experts=_OUTPUT_IN_Q5_K,
        in_falcon={_DOWN: {}},
    ),
    "q4_k_m": Recipe(
        "q4_k",
        {_V: {_ends_and_every_third: "q6_k"}, _DOWN: {_ends_and_every_third: "q6_k"}},
        with_8_experts=_OUTPUT_IN_Q5_K,
        in_falcon={_DOWN: {_first_sixteenth: "q6_k", _ends_and_every_third: "q5_k"}},
    ),
    "q5_k_s": Recipe("q5_k"),
    "q5_k_m": Recipe("q5_k", {_V: {_ends_and_every_third: "q6_k"}, _DOWN: {_ends_and_every_third: "q6_k"}}),
    # llama-quantize has neither name. The embedding and the head are those of its MXFP4_MOE.
    "mxfp4": Recipe("mxfp4", embedding="q8_0", head="q8_0"),
    "nvfp4": Recipe("nvfp4", embedding="q8_0", head="q8_0"),
    "q4_0": Recipe("q4_0", with_imatrix={_DOWN: {_first_eighth: "q4_1"}}),
    "iq4_nl": _IQ4._replace(base="iq4_nl"),
    "q4_1": Recipe("q4_1"),
    "q5_0": Recipe("q5_0", with_imatrix={_DOWN: {_first_eighth: "q5_1"}}),
    "q5_1": Recipe("q5_1"),
    "q6_k": Recipe("q6_k"),
    "q8_0": Recipe("q8_0", head="q8_0"),
}
#: All but the tiny mixes have these too, below their own rules for the same circumstance.
_WITH_8_EXPERTS: _Rules = {_K: {_always: "q8_0"}, _V: {_always: "q8_0"}}
_IN_FALCON: _Rules = {_OUTPUT: {}}


def rules_for(recipe: Recipe, model: Model, has_imatrix: bool) -> _Rules:
    """Return the rules that hold for this model."""
    rules: dict[Category, _Choices] = {**recipe.rules, Category.DELICATE: {_always: "q8_0"}}
    if has_imatrix:
        rules |= recipe.with_imatrix
    if model.experts == 8:
        if not recipe.is_tiny:
            rules |= _WITH_8_EXPERTS
        rules |= recipe.with_8_experts
    if model.architecture == "falcon":
        if not recipe.is_tiny:
            rules |= _IN_FALCON
        rules |= recipe.in_falcon
    return rules

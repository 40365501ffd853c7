"""What each of llama-quantize's names means: the type that it gives every tensor, and so the size of its file.

Names and types are in lower case. A type's name in upper case is the one that GGUF has for it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fewbits._architectures import layer_of
from fewbits._architectures.gguf_categories import Category, categories_of, is_quantized
from fewbits._formats.records import SUPER_BLOCK
from fewbits._targets.gguf.preset_recipes import RECIPES, Model, Place, Recipe, rules_for

#: The names that stand for a size, about from the smallest to the largest.
MIXES = (
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "q2_k_s", "q2_k"),
    *("iq3_xxs", "iq3_xs", "q3_k_s", "iq3_s", "iq3_m", "q3_k_m", "q3_k_l"),
    *("iq4_xs", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"),
)
#: The names that stand for a type, and not for a size.
SINGLE_TYPES = ("mxfp4", "nvfp4", "q4_0", "iq4_nl", "q4_1", "q5_0", "q5_1", "q6_k", "q8_0")
SHORT_NAMES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
#: Our formats whose blocks are those of one of these types.
INTEGER_TYPES = {"int4": "q4_0", "int8": "q8_0"}
ALIASES = SHORT_NAMES | INTEGER_TYPES

_IQ_TYPES = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s", "iq4_xs")
#: For each type with super-blocks, the type for rows that these do not divide.
FALLBACKS = {
    **{"q2_k": "q4_0", "q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"},
    **dict.fromkeys(_IQ_TYPES, "iq4_nl"),
}
_BLOCK = 32


def pure_type(name: str) -> str:
    """Return the type of `--pure`: a type's name means that type, and any other name its base type."""
    return name if name in FALLBACKS else _recipe(name).base


def fallback_for(wanted: str, row_length: int) -> str:
    """Return the type that llama-quantize gives rows of this length, where it wants that one."""
    if row_length % _BLOCK:
        return "f16"
    return FALLBACKS.get(wanted, wanted) if row_length % SUPER_BLOCK else wanted


def embedding_type(name: str, row_length: int) -> str:
    """Return the type of an embedding in a model that has a head of its own."""
    recipe = _recipe(name)
    return fallback_for(recipe.embedding or recipe.base, row_length)


def head_type(name: str, row_length: int, architecture: str | None = None) -> str:
    """Return the type of the head. In a model without one, the embedding has it, and so do per-layer embeddings."""
    is_narrow = row_length % SUPER_BLOCK != 0
    return fallback_for("q8_0" if is_narrow else _wanted_for_head(_recipe(name), architecture), row_length)


def tensor_types(
    name: str, shapes: Mapping[str, Sequence[int]], metadata: Mapping[str, Any], *, has_imatrix: bool = False
) -> dict[str, str]:
    """Return the type that llama-quantize gives each tensor that it quantizes, after its fall-backs.

    `shapes` has all of a GGUF's tensors, with the length of their rows last.
    """
    model = _model_of(metadata)
    quantized = [tensor for tensor, shape in shapes.items() if is_quantized(tensor, shape, model.architecture)]
    categories = categories_of(quantized, model.architecture)
    types = {}
    for tensor, wanted in _wanted_types(_recipe(name), categories, model, has_imatrix).items():
        row_length = shapes[tensor][-1]
        if categories[tensor] is Category.HEAD:
            types[tensor] = head_type(name, row_length, model.architecture)
        else:
            types[tensor] = fallback_for(wanted, row_length)
    return types


def _recipe(name: str) -> Recipe:
    return RECIPES[ALIASES.get(name, name)]


def _model_of(metadata: Mapping[str, Any]) -> Model:
    architecture = str(metadata["general.architecture"])

    def setting(key: str, default: int = 0) -> int:
        value = metadata.get(f"{architecture}.{key}")
        if isinstance(value, list) and value:  # Where layers differ, llama-quantize goes by the first.
            value = value[0]
        return value if type(value) is int else default

    heads = setting("attention.head_count")
    kv_heads = setting("attention.head_count_kv", default=heads)
    return Model(architecture, setting("block_count"), setting("expert_count"), heads, kv_heads)


def _wanted_types(
    recipe: Recipe, categories: Mapping[str, Category], model: Model, has_imatrix: bool
) -> dict[str, str]:
    rules = rules_for(recipe, model, has_imatrix)
    types = {}
    for tensor, place in _places(recipe, categories, model).items():
        category = categories[tensor]
        if category is Category.HEAD:
            wanted = _wanted_for_head(recipe, model.architecture)
        elif category is Category.EMBEDDING:
            wanted = recipe.embedding or recipe.base
        else:
            choices = rules.get(category, {})
            wanted = next((choices[holds] for holds in choices if holds(place)), recipe.base)
        # A 70B model's values are an eighth of its queries, so more bits for them cost little.
        if category is Category.V and model.is_70b and not recipe.is_tiny and wanted in ("q3_k", "q4_k"):
            wanted = "q5_k"
        types[tensor] = wanted
    return types


def _wanted_for_head(recipe: Recipe, architecture: str | None) -> str:
    return "q8_0" if architecture == "falcon" else recipe.head


def _places(recipe: Recipe, categories: Mapping[str, Category], model: Model) -> dict[str, Place]:
    """Number the tensors as llama-quantize does. In a hybrid, or with shared experts, that is not by their layers."""
    value_count = Counter(categories.values())[Category.V]
    goes_by_layer = model.experts > 1 and not recipe.is_tiny
    seen = Counter[Category]()
    places = {}
    for tensor, category in categories.items():
        if category is Category.V:
            places[tensor] = Place(seen[category], value_count, model)
        elif goes_by_layer:
            places[tensor] = Place(layer_of(tensor) or 0, model.layers, model)
        else:
            places[tensor] = Place(seen[category], model.layers, model)
        seen[category] += 1
    return places

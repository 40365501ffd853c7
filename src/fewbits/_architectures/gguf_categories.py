"""The categories into which llama-quantize sorts a GGUF's tensors, by their names."""

import math
import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto

from fewbits._architectures.architecture import Role
from fewbits._architectures.families import GGUF_FILE
from fewbits._architectures.names import is_per_layer_embedding, layer_of


class Category(Enum):
    """Unlike `Projection`, this says only which tensors llama-quantize treats alike."""

    HEAD = auto()
    EMBEDDING = auto()
    Q = auto()
    K = auto()
    V = auto()
    OUTPUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    #: It has Q8_0 under every name.
    DELICATE = auto()
    OTHER = auto()


#: The first pattern that is found in a name decides. Those of the MLP also find routed and shared experts.
_PATTERNS = {
    Category.V: r"attn_(v|qkv|kv_b)\.weight",
    Category.K: r"attn_k\.weight",
    Category.Q: r"attn_q\.weight",
    Category.OUTPUT: r"attn_output\.weight",
    Category.UP: r"ffn_up",
    Category.GATE: r"ffn_gate",
    Category.DOWN: r"ffn_down",
}
#: By architecture, patterns for its delicate tensors, and for those that only it keeps unquantized.
_DELICATE = {"glm5-next": r"attn_q_[ab]|nextn\.eh_proj"}
_KEPT = {"glm5-next": r"indexer|ssm_([fg]_[ab]|beta)\.|attn_(kv_a_mqa|[kv]_b)\."}


def categories_of(names: Iterable[str], architecture: str) -> dict[str, Category]:
    """Sort tensors into categories, in llama-quantize's order. Without a head, all embeddings count as one."""
    ordered = sorted(names, key=_order)
    is_tied = "output.weight" not in ordered
    return {name: _category(name, architecture, is_tied) for name in ordered}


def is_quantized(name: str, shape: Sequence[int], architecture: str) -> bool:
    """Whether llama-quantize changes this tensor's type."""
    if not name.endswith("weight") or math.prod(shape[:-1]) < 2:
        return False
    if architecture in _KEPT and re.search(_KEPT[architecture], name):
        return False
    return GGUF_FILE.role(name) not in (Role.NORM, Role.ROUTER, Role.OTHER)


def _order(name: str) -> tuple[int, str]:
    layer = layer_of(name) if name.startswith("blk.") else None
    return -1 if layer is None else layer, name


def _category(name: str, architecture: str, is_tied: bool) -> Category:
    if name == "output.weight":
        return Category.HEAD
    if name == "token_embd.weight" or is_per_layer_embedding(name):
        return Category.HEAD if is_tied else Category.EMBEDDING
    if architecture in _DELICATE and re.search(_DELICATE[architecture], name):
        return Category.DELICATE
    return next((category for category, pattern in _PATTERNS.items() if re.search(pattern, name)), Category.OTHER)

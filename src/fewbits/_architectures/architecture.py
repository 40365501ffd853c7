"""The record that describes a model family. Its defaults are the plain case, so a family states only what differs."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Literal, NamedTuple

from fewbits._architectures.folds import USUAL_FOLDS, Fold, folds_by_layer
from fewbits._architectures.in_gguf import InGguf
from fewbits._architectures.projections import Projection, projection_of


class Role(Enum):
    """What a tensor does in its model. The value is what summaries call such tensors."""

    EMBEDDING = "embeddings"
    HEAD = "the head"
    NORM = "norms"
    ROUTER = "routers"
    ATTENTION = "attention"
    MLP = "MLPs"
    EXPERT = "experts"
    VISION = "the vision or audio tower"
    #: What a layer for speculative decoding (multi-token prediction) has beside the projections of a decoder layer.
    #: One that is not numbered with the decoder's layers has this role as a whole.
    DRAFT = "draft layers"
    #: A linear layer that is none of the above.
    LINEAR = "linear layers"
    #: Stored by some checkpoints, but computed anew by every loader: masks and position tables.
    BUFFER = "buffers"
    OTHER = "weights of other than linear layers"

    @property
    def is_projection(self) -> bool:
        """Projections are what an export quantizes unless told otherwise."""
        return self in (Role.ATTENTION, Role.MLP, Role.EXPERT, Role.LINEAR)


#: A draft layer that is numbered after the decoder's is known by what only it has.
_DRAFT_PART = re.compile(r"((?:.*\.)?layers\.\d+\.)(?:\w+\.)?(?:eh_proj|shared_head|embed_tokens)\.")
_DRAFT_APART = re.compile(r"(?:^|\.)(mtp(?:_\w+)?)\.")
#: The first pattern that is found in a name decides.
_USUAL_ROLES = {
    Role.BUFFER: r"(^|\.)(\w*inv_freq|(cos|sin)_cached|rope\.freqs|freqs_cis|rope_(freqs|factors_\w+)\.weight"
    r"|position_ids|token_type_ids|masked_bias|causal_mask|num_batches_tracked|(attn|attention)\.bias)$",
    Role.VISION: r"(^|\.)((vision|audio)_(tower|model|encoder)|visual|(multi_modal|mm)_projector"
    r"|embed_(vision|audio)|vision_embedder)\.",
    Role.NORM: r"([nN]orm|(^|\.)ln_?[\df])\.(weight|bias)$",
    Role.DRAFT: f"{_DRAFT_PART.pattern}|{_DRAFT_APART.pattern}",
    Role.EMBEDDING: r"embed(?!_out)|token_embd|(^|\.)(wte|wpe|shared|relative_attention_bias)\.weight$",
    Role.HEAD: r"lm_head|embed_out|^(output|head|score|classifier)\.weight$|^cls\.",
    Role.ROUTER: r"(^|\.)(gate|router(\.\w+)?|shared_expert_gate|ffn_gate_inp|altup\.\w+)\.weight$",
    Role.EXPERT: r"(^|\.)experts\.|_exps\.",
    Role.ATTENTION: r"attn|[aA]ttention",
    Role.MLP: r"mlp|feed_forward|ffn",
}
#: Projections that runtimes multiply by as one matrix, under the names that families and GGUF give them.
_USUAL_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("attn_q", "attn_k", "attn_v"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("ffn_gate", "ffn_up"),
)
_ONE_EXPERT = re.compile(r"((?:.*\.)?experts)\.(\d+)\.(\w+)\.weight")


def is_buffer(name: str) -> bool:
    """Every family names these alike."""
    return re.search(_USUAL_ROLES[Role.BUFFER], name) is not None


def draft_layers_in(names: Iterable[str]) -> tuple[str, ...]:
    """Find the starts of the names of those draft layers that are numbered with the decoder's."""
    matches = (_DRAFT_PART.match(name) for name in names if ".eh_proj." in name)
    return tuple(sorted({match[1] for match in matches if match}))


class Experts(NamedTuple):
    """The two ways to store a layer's experts: in stacks, `experts.STACK`, or one by one, `experts.N.PART.weight`."""

    #: Each stack, with the parts whose rows it holds one after another.
    stacks: Mapping[str, tuple[str, ...]] = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    #: Whether a stack is [experts, in, out], and not [experts, out, in].
    is_transposed: bool = False
    #: How transformers loads them in a quantized model. "merged": it decodes the parts into stacks. "modules": each
    #: part is a linear layer. "stacks": it reads only unquantized stacks. None: not known.
    loading: Literal["merged", "modules", "stacks"] | None = None
    #: Whether the rows of a stack's parts alternate, and do not follow one another.
    is_interleaved: bool = False
    #: The ends of other names under which stacks are stored, and what transformers makes of them.
    older_names: Mapping[str, str] = {}
    #: Whether transformers turns a transposed stack into [experts, out, in] as it loads it.
    is_turned_on_load: bool = False

    @property
    def is_held_transposed(self) -> bool:
        """Whether a stack is [experts, in, out] in transformers' model."""
        return self.is_transposed and not self.is_turned_on_load

    def parts_in(self, name: str) -> tuple[str, ...]:
        """The parts that the stack of this name holds. For any other tensor, none."""
        parent, _, stack = name.rpartition(".")
        return self.stacks.get(stack, ()) if parent.rpartition(".")[2] == "experts" else ()

    def stack_of(self, name: str) -> str | None:
        """The name of the stack that one expert's weight belongs in."""
        if match := _ONE_EXPERT.fullmatch(name):
            return next((f"{match[1]}.{stack}" for stack, parts in self.stacks.items() if match[3] in parts), None)
        return None

    def part_names(self, stack: str, expert: int) -> list[str]:
        return [f"{stack.rpartition('.')[0]}.{expert}.{part}.weight" for part in self.parts_in(stack)]


class InVllm(NamedTuple):
    """How vLLM builds a family."""

    #: Whether its exports are tested in vLLM's loader.
    is_tested: bool = True
    #: Parts of names on disk, and what its modules have in their place. It matches patterns against its own names.
    renames: Mapping[str, str] = {}
    #: A pattern for names that transformers can save and vLLM does not read.
    unknown: str | None = None
    #: Whether it reads unquantized experts in stacks, and a quantized embedding that is not also the head.
    reads_stacks: bool = True
    packs_embedding: bool = False
    #: Whether it reads a quantized head. None if that is not known: many families build theirs only unquantized.
    packs_head: bool | None = True
    #: Whether it reads quantized experts one by one, in a family where transformers reads only unquantized stacks.
    reads_split_stacks: bool = False
    #: A pattern for the weights whose rows it reorders as it loads them. Zero points and tiles' scales do not follow.
    reordered: str | None = None
    #: A pattern for the weights that it never builds quantized.
    plain: str = r"indexer\.(wk|weights_proj)\.|altup\.modality_router\.|\.(eh_proj|shared_head)\."

    def module_name(self, name: str) -> str:
        for part, own in self.renames.items():
            name = name.replace(part, own)
        return name.removesuffix(".weight")


class Module(NamedTuple):
    """Where transformers puts one stored tensor."""

    name: str
    role: Role
    is_transposed: bool = False
    #: Whether transformers merges, splits or permutes it as it loads it.
    is_converted: bool = False


@dataclass(frozen=True)
class Architecture:
    name: str
    #: The `model_type`s of config.json that this record serves.
    model_types: tuple[str, ...] = ()
    #: Patterns that are tried before the usual ones.
    roles: Mapping[Role, str] = field(default_factory=dict)
    fused: tuple[tuple[str, ...], ...] = _USUAL_FUSED
    #: From names on disk to the names of transformers' modules: patterns and their replacements, applied in order.
    renames: Mapping[str, str] = field(default_factory=dict)
    #: The linear layers that are stored [in, out], as transformers' Conv1D stores them.
    transposed: str | None = None
    experts: Experts = field(default_factory=Experts)
    #: Which channel scales fold where.
    folds: Mapping[str, str] = field(default_factory=lambda: USUAL_FOLDS)
    #: Whether transformers can build this model with its weights still packed, which a mix of formats needs.
    loads_packed: bool = True
    #: Whether it can build this model with a rounded cache.
    loads_rounded_cache: bool = True
    #: For each attention module that has no cache of its own, the one whose cache it reads, by their names on disk.
    cache_writers: Mapping[str, str] = field(default_factory=dict)
    #: The starts of the names of the draft layers that are numbered with the decoder's.
    draft_layers: tuple[str, ...] = ()
    in_vllm: InVllm = field(default_factory=InVllm)
    gguf: InGguf | None = None
    #: For a family without a record: what transformers' own model says of each tensor. It overrules the patterns.
    modules: Mapping[str, Module] = field(default_factory=dict)

    def role(self, name: str) -> Role:
        if name not in self._known_roles:
            self._known_roles[name] = self._find_role(name)
        return self._known_roles[name]

    @cached_property
    def _known_roles(self) -> dict[str, Role]:
        """Planning asks for each tensor's role hundreds of times, and finding one tries up to ten patterns."""
        return {}

    def _find_role(self, name: str) -> Role:
        if name in self.modules:
            return self.modules[name].role
        patterns = (*self.roles.items(), *_USUAL_ROLES.items())
        return next((role for role, pattern in patterns if re.search(pattern, name)), Role.LINEAR)

    def part(self, name: str) -> Projection:
        """Which projection of its layer this is."""
        return projection_of(name)

    def module_name(self, name: str) -> str:
        """The name, in the loaded model, of the module that holds this weight."""
        if name in self.modules:
            return self.modules[name].name
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement, name)
        return name.rpartition(".")[0]

    def tower_of(self, name: str) -> str | None:
        """The name of the vision or audio tower, or of its projector, that holds this tensor."""
        match = re.search(_USUAL_ROLES[Role.VISION], name)
        return match[2] if match else None

    def is_in_draft(self, name: str) -> bool:
        """Whether this tensor serves only speculative decoding. transformers' model does not load it."""
        return name.startswith(self.draft_layers) or self.draft_module_of(name) is not None

    def is_unused(self, name: str) -> bool:
        """Whether this is for the keys or values of a layer that reads another's. Releases have those all the same."""
        attention, _, projection = name.removesuffix(".weight").rpartition(".")
        return attention in self.cache_writers and projection in ("k_proj", "v_proj")

    def is_in_layer(self, name: str) -> bool:
        """Whether this tensor lies in a numbered layer, and not before or after the layers."""
        return re.search(r"(^|\.)\d+\.", name.removesuffix(".weight")) is not None

    def draft_module_of(self, name: str) -> str | None:
        """The name of the module that holds this tensor's draft layer, if that is not among the decoder's layers."""
        match = _DRAFT_APART.search(name)
        return match[1] if match else None

    def fused_group(self, name: str) -> str:
        """A key that fused projections share. Any other tensor's key is its own name."""
        parent, dot, projection = name.removesuffix(".weight").rpartition(".")
        return next((f"{parent}{dot}({group[0]})" for group in self.fused if projection in group), name)

    def is_followed_when_fused(self, name: str) -> bool:
        """Whether another projection's rows come after this one's in the fused matrix."""
        return any(name.removesuffix(".weight").rpartition(".")[2] in group[:-1] for group in self.fused)

    def folds_by_layer(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, list[Fold]]:
        """Those that these tensors allow, by the start of their names. No consumer is stored transposed."""
        return {
            layer: [fold for fold in folds if not any(map(self.is_transposed, fold.consumers))]
            for layer, folds in folds_by_layer(self.folds, shapes).items()
        }

    def is_transposed(self, name: str) -> bool:
        """Whether this matrix, or each in this stack of experts, is stored [in, out]."""
        if self.role(name) is Role.EXPERT and not name.endswith(".weight"):
            return self.experts.is_transposed
        if name in self.modules:
            return self.modules[name].is_transposed
        return self.transposed is not None and re.search(self.transposed, name) is not None

"""The record of one family in mlx-lm. Its defaults are Llama's, so a family states only what differs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

SILU = ("silu", "swish")
#: mlx-lm has the exact GELU in some families where transformers has the tanh, and the reverse. They differ by 0.0005.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class Prefix(NamedTuple):
    """How some tensors' names start in the family's releases, and in mlx-lm's model."""

    released: str
    in_mlx: str


class Names(NamedTuple):
    """What mlx-lm's `sanitize` makes of a family's tensors."""

    decoder: Prefix = Prefix("model.", "model.")
    head: Prefix = Prefix("lm_head.", "lm_head.")
    #: Parts of names that transformers can save, and what the releases have in their place.
    as_released: Mapping[str, str] = {}
    #: Parts of the releases' names, and what mlx-lm has in their place.
    renames: Mapping[str, str] = {}
    #: The ends of the names of tensors that hold a gate and an up projection, and the ends of those two's.
    cuts: Mapping[str, tuple[str, str]] = {}
    #: Whether the outputs of those two alternate, in the cut tensors and in stacks of experts.
    is_interleaved: bool = False
    #: The module that has a stack for each projection of a layer's experts, and its names for those that differ.
    experts: str = "switch_mlp"
    expert_parts: Mapping[str, str] = {}
    is_released_in_stacks: bool = False
    #: A pattern for the norms that multiply by one plus their weight. mlx-lm stores that sum.
    shifted_norms: str | None = None
    #: Whether it leaves out the keys and values of layers that read another's cache.
    drops_unused_keys: bool = False


class Rope(NamedTuple):
    """A family's rotary embedding: transformers' defaults, and what mlx-lm can follow."""

    theta: float = 1e4
    #: The `rope_type`s that mlx-lm applies.
    kinds: tuple[str, ...] = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
    #: The share of a head that is rotated. None if mlx-lm always rotates all of it.
    share: float | None = None
    #: The scaling of a config that states none.
    scaling: Mapping[str, Any] = {}
    #: The keys from which mlx-lm takes theta and the share. None if it reads only `rope_parameters`.
    keys: tuple[str, str] | None = ("rope_theta", "partial_rotary_factor")
    #: If layers with a window are never scaled: whether they have a theta of their own.
    in_windows: Literal["own theta", "same theta"] | None = None
    #: A key of the scaling that the family's releases set, and that mlx-lm ignores.
    usually_ignored: Literal["truncate", "short_factor"] | None = None


@dataclass(frozen=True)
class MlxFamily:
    #: Whether its exports are judged by their logits in mlx-lm. If not, its tensors keep their names.
    is_tested: bool = True
    #: Why no export of it is made.
    refusal: str | None = None
    #: Whether `sanitize` changes its weights' values in a way that fewbits does not follow.
    has_altered_values: bool = False
    #: The `model_type` under which mlx-lm has it, if that is not transformers'.
    model_type: str | None = None
    names: Names = field(default_factory=Names)
    #: True if mlx-lm always takes the embedding for the head, and False if it never does.
    ties_head: bool | None = None
    #: A pattern for the weights, routers aside, that mlx-lm's converter gives 8 bits whatever it is asked for.
    at_8_bits: str | None = None

    rope: Rope | None = field(default_factory=Rope)
    activations: tuple[str, ...] = SILU
    #: transformers' defaults, where mlx-lm has another or none.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    #: mlx-lm's keys, and the key under which transformers saves the same value.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: mlx-lm's keys that follow from others, by the rules in `settings.py`.
    derived: tuple[str, ...] = ()
    #: mlx-lm's own defaults for any of the keys above, and for the rope's, where taking them would be a mistake.
    assumes: Mapping[str, Any] = field(default_factory=dict)
    #: Settings that mlx-lm does not read, with the one value for which it is right.
    fixed: Mapping[str, Any] = field(default_factory=dict)
    #: Settings that mlx-lm cannot do without.
    not_null: tuple[str, ...] = ()
    #: Where transformers may give layers a sliding window that mlx-lm does not: "ignored", or "by layer" if it does
    #: for `layer_types` that name a full layer too.
    window: Literal["ignored", "by layer"] | None = None
    #: Whether mlx-lm takes the vocabulary's size from the top of the config, and not from its `text_config`.
    has_outer_vocabulary: bool = False

"""The files that the advice offers for each runtime, and the rule by which it recommends one."""

from collections.abc import Sequence
from typing import NamedTuple

from fewbits._formats import FORMATS
from fewbits._report import Row
from fewbits._targets.registry import TARGETS


class Ladder(NamedTuple):
    target: str
    runtime: str
    #: What `quantize -f` takes, from the smallest sensible file to 8 bits.
    names: tuple[str, ...]
    #: Only a predicted KL can show that a model bears these, so without text they are not recommended.
    need_text: tuple[str, ...] = ()


LADDERS = (
    Ladder("gguf", "llama.cpp", ("Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0"), need_text=("Q3_K_M",)),
    Ladder("compressed-tensors", "vLLM", ("W4A16", "NVFP4A16", "FP8_DYNAMIC", "W8A16")),
    Ladder("mlx", "MLX", ("mlx3", "mlx4", "mlx5", "mlx6", "mlx8")),
)

#: In nats per token, before calibration lowers it.
MOST_KL = 0.05
#: A little less than Q4_K alone gives, and clearly less than any plain format of four bits.
MOST_ERROR = 0.07


def is_preset(name: object) -> bool:
    """Tell whether this names a whole file, and no scheme that could be measured on every tensor."""
    if not isinstance(name, str):
        return False
    word = name.strip().lower()
    return word not in FORMATS and any(word in target.presets for target in TARGETS.values())


def ladders_of(presets: Sequence[str]) -> list[Ladder]:
    """Return ladders of just these presets, for the runtimes that have any of them."""
    names = dict.fromkeys(name.strip().upper() for name in presets)
    ladders = []
    for ladder in LADDERS:
        own = tuple(name for name in names if name.lower() in TARGETS[ladder.target].presets)
        if own:
            ladders.append(Ladder(ladder.target, ladder.runtime, own))
    return ladders


def first_good_rung(ladder: Ladder, rungs: Sequence[Row]) -> Row | None:
    """Return the smallest that is good enough. `rungs` come in the order of their sizes."""
    for rung in rungs:
        if rung["kl"] is not None:
            is_good = rung["kl"] <= MOST_KL
        else:
            is_good = rung["error"] <= MOST_ERROR and rung["name"] not in ladder.need_text
        if is_good:
            return rung
    return None


def least_lossy_rung(rungs: Sequence[Row]) -> Row:
    return min(rungs, key=lambda rung: rung["error"] if rung["kl"] is None else rung["kl"])


def rule_in_words(ladders: Sequence[Ladder], *, has_kl: bool, could_take_text: bool) -> str:
    if has_kl:
        return (
            f"Recommended: the smallest with a KL of at most {MOST_KL:g}, or else the best. The KL is predicted in "
            "nats per token, before the command's calibration lowers it."
        )
    left_out = [name for ladder in ladders for name in ladder.need_text]
    but_not = f" (not {' or '.join(left_out)})" if left_out else ""
    rule = (
        f"Recommended: the smallest with an error of at most {MOST_ERROR:.0%}{but_not}, or else the best. "
        "Error is the weights' relative RMS error, each tensor counting by what it usually costs."
    )
    return f"{rule} To judge by predicted KL, add --text auto." if could_take_text else rule

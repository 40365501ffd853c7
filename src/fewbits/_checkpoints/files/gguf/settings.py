"""A config.json as transformers reads it: with its family's defaults, and under the usual names."""

import math
from collections.abc import Mapping
from typing import Any

from fewbits._architectures import USUAL_DEFAULTS, InGguf


class Settings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    @classmethod
    def of_model(cls, config: Mapping[str, Any], family: InGguf) -> "Settings":
        """Return the settings of the model's language part."""
        if family.model_type_with_tower and config.get("model_type") == family.model_type_with_tower:
            config = _language_part(config, family)
        renamed = {usual: config[own] for usual, own in family.aliases.items() if own in config}
        outranking = {usual: config[other] for usual, other in family.overrides.items() if other in config}
        return cls({**USUAL_DEFAULTS, **family.defaults, **renamed, **config, **outranking})

    def get(self, key: str, default: Any = None) -> Any:
        """Return a setting, or the default if it is missing or null."""
        value = self.values.get(key)
        return default if value is None else value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 2**31:
            raise ValueError(f"config.json needs a positive {key}, not {value!r}")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        return math.ceil(self.number(key, default))

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.get(key) else 0

    def require(self, fixed: Mapping[str, tuple[Any, ...]], architecture: str) -> None:
        """Refuse what llama.cpp would load, and then run differently."""
        for key, values in fixed.items():
            if self.get(key, values[0]) not in values:
                raise ValueError(
                    f"llama.cpp's {architecture} cannot hold config.json's {key}={self.get(key)!r}; "
                    f"it always runs as with {values[0]!r}. Use --target compressed-tensors."
                )


def _language_part(config: Mapping[str, Any], family: InGguf) -> dict[str, Any]:
    text = config.get("text_config") or {}
    if not isinstance(text, dict):
        raise ValueError(f"config.json's text_config is {text!r}, and not a group of settings")
    # The head belongs to the outer model, which ties it by its own setting and never caps its logits.
    is_tied = config.get("tie_word_embeddings", family.defaults.get("tie_word_embeddings"))
    return text | {"tie_word_embeddings": is_tied, "final_logit_softcapping": None}

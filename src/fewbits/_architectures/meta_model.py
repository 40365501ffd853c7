"""Building transformers' model for a checkpoint without its weights. Importing this needs torch and transformers."""

import json
import logging
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import transformers


class Destination(NamedTuple):
    """The parameter or buffer that transformers loads a stored tensor into."""

    key: str
    #: Whether it is merged, split or permuted on its way, and not only renamed.
    is_converted: bool


@contextmanager
def quietly() -> Iterator[None]:
    """Without the progress bars and advice of transformers, and of all that it imports."""
    settings: Any = transformers.utils.logging
    had_bars, was_disabled = settings.is_progress_bar_enabled(), logging.root.manager.disable
    with warnings.catch_warnings(action="ignore"):
        logging.disable(max(was_disabled, logging.ERROR))
        settings.disable_progress_bar()
        try:
            yield
        finally:
            logging.disable(was_disabled)
            if had_bars:
                settings.enable_progress_bar()


def parsed_config(config: Mapping[str, Any]) -> Any:
    """Through a file, as users load it: some families are told apart only on that route. It runs no remote code."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def model_class(config: Any) -> Any:
    """The class that saved the model, else the family's causal language model, else its base model."""
    for name in config.architectures or ():
        if getattr(found := getattr(transformers, str(name), None), "config_class", None) is type(config):
            return found
    auto: Any = transformers.models.auto.modeling_auto
    is_causal = type(config) in auto.MODEL_FOR_CAUSAL_LM_MAPPING
    return (auto.MODEL_FOR_CAUSAL_LM_MAPPING if is_causal else auto.MODEL_MAPPING)[type(config)]


def conversions_of(model: Any) -> list[Any]:
    """transformers' rules for renaming and merging stored tensors as it loads them."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return get_model_conversion_mapping(model)


def destinations(model: Any, names: Iterable[str]) -> dict[str, Destination]:
    """For each stored tensor that the model uses."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules, state, found = conversions_of(model), model.state_dict(), {}
    renamings, converters = ([r for r in rules if isinstance(r, kind)] for kind in (WeightRenaming, WeightConverter))
    for name in names:
        key, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)  # type: ignore[arg-type]
        if key in state:
            found[name] = Destination(key, converter is not None)
        elif name in state:
            found[name] = Destination(name, False)
    return found

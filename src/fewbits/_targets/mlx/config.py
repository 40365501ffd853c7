"""The export's config.json."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from fewbits._architectures.mlx.families import mlx_family
from fewbits._architectures.mlx.settings import TOWER_SETTINGS, stated_for_mlx, unfollowed_settings
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.mlx.modes import QUANTIZATION, mode_of
from fewbits._formats import Scheme

TIE = "tie_word_embeddings"


def check_settings(source: Checkpoint) -> None:
    """Refuse a model that mlx-lm would load, and then run otherwise than transformers does."""
    config = source.config
    if "model_type" not in config:
        raise ValueError(f"mlx-lm needs a config.json that names the model's family, and {source.label} has none")
    if config.get("model_file"):
        raise ValueError(f"the config.json of {source.label} has a model_file, and fewbits runs no code of a model")
    if refusal := mlx_family(config).refusal:
        raise ValueError(f"mlx-lm would not run an export of {config['model_type']} rightly: {refusal}")
    for fault in unfollowed_settings(config):
        if fault.is_usual:
            continue
        way_out = f" If that will do, {fault.way_out} in its config.json." if fault.way_out else ""
        raise ValueError(f"{source.label} would give other results in MLX: {fault.cause}.{way_out}")


def model_settings(config: Mapping[str, Any], *, is_tied: bool) -> dict[str, Any]:
    """Return all of the export's config that no scheme changes."""
    # With a tower's settings, a runtime would look for its weights.
    left_out = (*TOWER_SETTINGS, QUANTIZATION, "quantization_config")
    settings = {key: value for key, value in stated_for_mlx(config).items() if key not in left_out}
    settings["model_type"] = mlx_family(config).model_type or config["model_type"]
    settings[TIE] = is_tied
    if isinstance(settings.get("text_config"), Mapping):
        settings["text_config"] = {**settings["text_config"], TIE: is_tied}
    return settings


def quantization_settings(schemes: Mapping[str, Scheme]) -> dict[str, Any]:
    """`schemes` go by the names of mlx-lm's weights. The commonest is the default, and each other has an entry."""
    modes = {name.removesuffix(".weight"): mode_of(scheme.format) for name, scheme in schemes.items()}
    if not modes:
        return {}
    ((usual, _),) = Counter(modes.values()).most_common(1)
    others = {module: mode._asdict() for module, mode in modes.items() if mode != usual}
    # mlx-lm's converter writes the second key too, for the hub.
    return {QUANTIZATION: usual._asdict() | others, "quantization_config": usual._asdict()}

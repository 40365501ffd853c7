"""A folder for MLX is run by mlx-lm, which reads its config in a way of its own."""

from typing import Any

from fewbits._analysis.differences.config import SETTINGS
from fewbits._analysis.differences.difference import Difference
from fewbits._architectures.mlx.settings import (
    TOWER_SETTINGS,
    misread_settings,
    stated_for_mlx,
    unfollowed_settings,
)
from fewbits._checkpoints import Checkpoint
from fewbits._report.gaps import DIFFERS


def spelled_alike(reference: dict[str, Any], actual: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return both configs in mlx-lm's spelling, and without the towers that the actual has left out."""
    left_out = [key for key in TOWER_SETTINGS if key not in actual]
    language_model = {key: value for key, value in reference.items() if key not in left_out}
    return stated_for_mlx(language_model), stated_for_mlx(actual)


def mlx_differences(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    """List where mlx-lm would not run the actual as its config says, unless it runs the reference just so."""
    shared = _faults_of(reference) if reference.is_mlx else []
    return [difference for difference in _faults_of(actual) if difference not in shared]


def _faults_of(model: Checkpoint) -> list[Difference]:
    faults = [*misread_settings(model.config), *unfollowed_settings(model.config)]
    return list(dict.fromkeys(Difference(fault.key, DIFFERS, fault.cause, (SETTINGS,)) for fault in faults))

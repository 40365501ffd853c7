"""All that decides a model's output besides the values of its tensors: settings, tokenizer and rounded activations."""

from fewbits._analysis.differences.activations import activation_differences
from fewbits._analysis.differences.config import SETTINGS, config_differences
from fewbits._analysis.differences.difference import Difference
from fewbits._analysis.differences.mlx_settings import mlx_differences, spelled_alike
from fewbits._analysis.differences.quantization import quantization_differences
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.local_paths import settings_without_paths
from fewbits._report.gaps import DIFFERS, HARMLESS

__all__ = ["Difference", "are_models", "differences_in_config", "is_model", "other_differences"]


def are_models(reference: Checkpoint, actual: Checkpoint) -> bool:
    """Whether the reference is a model and the actual is meant as one, and not as a bare file of tensors."""
    return is_model(reference) and (is_model(actual) or actual.folder is not None)


def differences_in_config(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    """Those between two config.json files, without the local paths that an export takes out."""
    if not (is_model(reference) and reference.config and actual.config):
        return []
    expected = settings_without_paths(reference.config)
    found = settings_without_paths(actual.config)
    if actual.is_mlx:
        expected, found = spelled_alike(expected, found)
    return config_differences(expected, found)


def other_differences(reference: Checkpoint, actual: Checkpoint, exclude: list[str]) -> list[Difference]:
    differences = activation_differences(reference, actual)
    if actual.is_mlx:
        # Its `quantization` was held to its tensors as they were read.
        differences += mlx_differences(reference, actual)
    elif is_model(actual) and actual.gguf is None and actual.folder is not None:
        differences += quantization_differences(reference, actual)
    if not is_model(reference):
        return differences
    if not are_models(reference, actual):
        return [*differences, Difference("settings and tokenizer", HARMLESS, "the actual is only tensors")]

    # These import gguf and tokenizers, which a diff of bare tensors has no use for.
    from fewbits._analysis.differences.generation import generation_differences
    from fewbits._analysis.differences.gguf_settings import gguf_differences
    from fewbits._analysis.differences.side_files import adapter_differences, file_differences
    from fewbits._analysis.differences.tokenizer_pairs import tokenizer_differences

    if actual.gguf is None and not actual.config:
        differences.append(Difference(SETTINGS, DIFFERS, "the actual has no config.json that can be read"))
    elif reference.gguf is not None or actual.gguf is not None:
        differences += gguf_differences(reference, actual)
    elif reference.folder and actual.folder:
        differences += generation_differences(reference.folder, actual.folder)
        differences += file_differences(reference, (reference.folder, actual.folder))
    differences += adapter_differences(reference, actual)
    return [*differences, *tokenizer_differences(reference, actual, exclude)]


def is_model(checkpoint: Checkpoint) -> bool:
    return checkpoint.gguf is not None or "model_type" in checkpoint.config

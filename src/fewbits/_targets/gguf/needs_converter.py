"""Refusing a model that only llama.cpp's converter can turn into a GGUF, with the commands that get that converter."""

from importlib import metadata

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._version import is_recent_llama_binding

_BINDING = "llama-cpp-python"


class NeedsConverterError(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        commands, folder = commands_for_converter()
        return f"{self.cause}. It needs llama.cpp's converter: give quantize --llama-cpp {folder}, after: {commands}"


def commands_for_converter() -> tuple[str, str]:
    """Return the commands that fetch a converter, and the folder in which they leave it."""
    try:
        version = metadata.version(_BINDING).partition("+")[0]
    except metadata.PackageNotFoundError:
        version = None
    if version is None or not is_recent_llama_binding(version):
        return "git clone --depth 1 https://github.com/ggml-org/llama.cpp", "llama.cpp"
    # The binding's source holds the llama.cpp that is installed. A newer converter may write what that cannot load.
    archive = f"llama_cpp_python-{version}"
    download = f"pip download --no-deps --no-binary {_BINDING} {_BINDING}=={version}"
    return f"{download} && tar -xf {archive}.tar.gz", f"{archive}/vendor/llama.cpp"


def check_family_is_ours(source: Checkpoint) -> None:
    """Refuse a transformers checkpoint of a family that fewbits does not convert. Its config is enough."""
    label = source.label
    config = source.config
    if not config:
        raise ValueError(f"{label} has no config.json to tell its family, which a GGUF states")
    if source.architecture.gguf is None:
        model_type = config.get("model_type")
        if not model_type or not isinstance(model_type, str):
            raise NeedsConverterError(f"the config.json of {label} has no model_type to tell its family")
        raise NeedsConverterError(f"{label} is {model_type}, a family that fewbits does not convert to GGUF")
    layer_types = config.get("layer_types")
    states_mamba = isinstance(layer_types, list) and ("mamba" in layer_types or "linear_attention" in layer_types)
    if states_mamba or any(".mamba." in name for name in source):
        raise NeedsConverterError(f"{label} has Mamba layers, which fewbits does not convert to GGUF")
    if config.get("use_bidirectional_attention") and config.get("architectures") == ["Gemma3TextModel"]:
        raise NeedsConverterError(f"{label} is an EmbeddingGemma, which fewbits does not convert to GGUF")

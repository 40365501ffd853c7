"""What a file in a model's folder is, judged by its name. A name is relative to that folder, with forward slashes."""

import re

CONFIG, ADAPTER_CONFIG, SENTENCE_MODULES = "config.json", "adapter_config.json", "modules.json"
MODEL_CARD = "README.md"
#: Where some quantizers keep their settings, if not in config.json, and the `quant_method` that each file stands for.
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|ggml|llamafile|onnx|onnx[._]data\w*|npy|npz|h5|keras|msgpack|ot|pb|tflite"
    r"|mlmodel|nemo|engine|pte|distcp)(\.index(\.\w+)?\.json)?|.*\.ckpt\..*",
    re.IGNORECASE,
)
_LOADER_FILE = re.compile(
    r"((generation_|tokenizer_|(video_)?(pre)?processor_)?config|tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(vocab|merges)\.txt|[\w.-]+\.(model(\.v\d+)?|tiktoken|spm)|chat_template\.(jinja|json)"
    r"|additional_chat_templates/[\w.-]+\.jinja"
)
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)[\w.-]*\.(bin|pt|pth|pkl|json)"
    r"|trainer_(state|log)\..*|(all|train|eval|test|predict)_results\.json|events\.out\.tfevents.*|latest|zero_to_fp32\.py"
)


def is_weights(name: str) -> bool:
    """Whether it holds tensors in any framework's format, or is an index of such files."""
    return _WEIGHTS.fullmatch(name) is not None


def is_adapter_weights(name: str) -> bool:
    return name in ("adapter_model.safetensors", "adapter_model.bin")


def is_loader_file(name: str) -> bool:
    """Whether transformers reads it beside the weights: a configuration, the tokenizer or a chat template."""
    return _LOADER_FILE.fullmatch(name) is not None


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.fullmatch(name) is not None

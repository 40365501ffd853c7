"""What a file in a model's folder is, judged by its name. A name is relative to that folder, with forward slashes."""

import re

CONFIG, ADAPTER_CONFIG, SENTENCE_MODULES = "config.json", "adapter_config.json", "modules.json"
MODEL_CARD = "README.md"
BARK_VOICES = "speaker_embeddings_path.json"
#: Where some quantizers keep their settings, if not in config.json, and the `quant_method` that each file stands for.
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|gguf|ggml|llamafile|onnx|onnx[._]data\w*|npy|npz|h5|keras|msgpack|ot|pb|tflite"
    r"|mlmodel|nemo|engine|pte|distcp)(\.index(\.\w+)?\.json)?|.*\.ckpt\..*",
    re.IGNORECASE,
)
_VOCABULARY = re.compile(
    r"(tokenizer(\.[\d.]+)?|vocab(-src|-tgt)?|tekken|byte_maps)\.json|vocab\.txt|prophetnet\.tokenizer"
    r"|[\w.-]*(tokenizer|spiece|sentencepiece|spm|tiktoken|vocab|bpe)[\w.-]*\.model(\.v\w+)?|[\w.-]+\.(tiktoken|spm)"
)
_BESIDE_A_VOCABULARY = re.compile(
    r"(tokenizer_config|special_tokens_map|added_tokens|normalizer|emoji|(entity|target)_vocab)\.json"
    r"|word_(shape|pronunciation)\.json|(merges|dict)\.txt|bpe\.codes"
    r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
)
_LOADER_SETTINGS = re.compile(r"(generation_|(audio_)?tokenizer_|(video_)?(pre)?processor_)?config\.json")
_SENTENCE_TRANSFORMERS_FILE = re.compile(
    r"(modules|config_sentence_transformers)\.json"
    r"|(sentence_[\w-]+|router|cnn|lstm|wordembedding|(whitespace|phrase)tokenizer)_config\.json"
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


def is_vocabulary(name: str) -> bool:
    return _VOCABULARY.fullmatch(name) is not None


def is_loader_file(name: str) -> bool:
    """Whether transformers reads it beside the weights: a configuration, the tokenizer or a chat template."""
    return any(pattern.fullmatch(name) for pattern in (_VOCABULARY, _BESIDE_A_VOCABULARY, _LOADER_SETTINGS))


def is_sentence_transformers_file(name: str) -> bool:
    return _SENTENCE_TRANSFORMERS_FILE.fullmatch(name) is not None


def is_settings_file(name: str) -> bool:
    """Whether a loader reads named settings from it, and not a vocabulary or other data."""
    return _LOADER_SETTINGS.fullmatch(name) is not None or is_sentence_transformers_file(name)


def is_training_state(name: str) -> bool:
    return _TRAINING_STATE.fullmatch(name) is not None

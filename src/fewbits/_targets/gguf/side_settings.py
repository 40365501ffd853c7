"""Settings that lie beside config.json and that a GGUF has keys for: sampling, and sentence-transformers' pooling."""

from pathlib import Path

import gguf

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._file_names import CONFIG, SENTENCE_MODULES
from fewbits._files import read_json
from fewbits._targets.gguf.tokenizer_files import optional_json

#: From generation_config.json's names to those under `general.sampling`. Of two for one key, the later counts.
_SAMPLING_FLOATS = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    **{key: key for key in ("top_p", "min_p", "penalty_repeat", "xtc_probability", "xtc_threshold")},
    **{key: key for key in ("mirostat_tau", "mirostat_eta")},
}
_SAMPLING_COUNTS = ("top_k", "penalty_last_n", "mirostat")
#: By sentence-transformers' newer names for them, and its older ones.
_POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), gguf.PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), gguf.PoolingType.CLS),
    "lasttoken": gguf.PoolingType.LAST,
}
#: llama.cpp normalizes an embedding when it is asked to.
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize")


def describe_sampling(writer: gguf.GGUFWriter, source: Checkpoint) -> None:
    """llama.cpp's programs take these as their defaults."""
    settings = optional_json(Path(source.folder or "", "generation_config.json"))
    numbers = {key: value for key, value in settings.items() if type(value) in (int, float) and abs(value) < 2**31}
    floats = {key: numbers[name] for name, key in _SAMPLING_FLOATS.items() if name in numbers}
    for key, value in floats.items():
        writer.add_float32(f"general.sampling.{key}", value)
    for key in _SAMPLING_COUNTS:
        if key in numbers:
            writer.add_int32(f"general.sampling.{key}", int(numbers[key]))
    if isinstance(sequence := settings.get("sequence"), str):
        writer.add_sampling_sequence(sequence)


def pooling_of(source: Checkpoint) -> gguf.PoolingType | None:
    """Find how a sentence-transformers model makes one embedding of a text. Refuse what llama.cpp cannot do."""
    if source.folder is None or not (source.folder / SENTENCE_MODULES).is_file():
        return None
    modules = read_json(source.folder / SENTENCE_MODULES)
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise ValueError(f"the {SENTENCE_MODULES} of {source.label} is damaged: it is no list of modules")
    folders = {str(module.get("type")).rpartition(".")[2]: str(module.get("path")) for module in modules}
    if "Pooling" not in folders:
        return None
    if unknown := [kind for kind in folders if kind not in _KNOWN_MODULES]:
        raise ValueError(
            f"llama.cpp would give other embeddings without the module {unknown[0]} of {SENTENCE_MODULES}, which it "
            "lacks. Use --target compressed-tensors."
        )
    settings = optional_json(source.folder / folders["Pooling"] / CONFIG)
    stated = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    mode = " + ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in _POOLINGS:
        raise ValueError(
            f"llama.cpp pools by mean, cls or lasttoken, and the pooling_mode in {folders['Pooling']}/{CONFIG} is "
            f"{mode or 'missing'}. Use --target compressed-tensors."
        )
    return _POOLINGS[mode]

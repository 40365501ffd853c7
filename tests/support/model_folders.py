"""The files that real models have around their weights."""

import json

import numpy as np
from safetensors.numpy import save

_MODULES = [{"path": "", "type": "custom_st.Transformer"}, {"path": "1_Pooling"}, {"path": "2_Dense"}]
_PROCESSOR = {"auto_map": {"AutoProcessor": "modeling_custom.Processor"}}
_CODE = b"""import secrets
from .layers.rope import rotate
from . import (
    helpers as train,  # notes
)
VOCAB_FILES_NAMES = {"vocab_file": "pieces.dat"}
raise SystemExit('this must never run', open("train.json"))
"""
CARD = b'![a banner](./assets/our%20banner.png?raw=true) <img src="logo.svg"> [our data](train.json)'
SIDE_FILES = {
    "modeling_custom.py": _CODE,
    "helpers.py": b"",
    "pieces.dat": b"a b",
    "layers/__init__.py": b"",
    "layers/rope.py": b"from ..constants import BASE\r\n",
    "constants.py": b"BASE = 1",
    "custom_st.py": b"",
    "modules.json": json.dumps(_MODULES).encode(),
    "1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}',
    "2_Dense/config.json": b'{"in_features": 2}',
    "2_Dense/model.safetensors": save({"linear.weight": np.ones((2, 2), np.float32)}),
    "sentence_bert_config.json": b'{"max_seq_length": 256}',
    "normalizer.json": b'{"colour": "color", "/a/b": "/c/d"}',
    "preprocessor_config.json": json.dumps(_PROCESSOR).encode(),
    "qformer_tokenizer/vocab.txt": b"a",
    "chat_template.jinja": b"<s>{{ messages[0].content }}",
    "additional_chat_templates/tools.jinja": b"<|tools|>",
    "LICENSE": b"MIT",
    "MODEL_LICENSE.md": b"Terms",
    "NOTICE.txt": b"",
    "assets/our banner.png": b"a picture",
    "logo.svg": b"<svg/>",
}
NOT_SIDE_FILES = {"README.md": CARD} | dict.fromkeys(
    [
        *("banner.png", "assets/photo.png", ".gitattributes", ".cache/huggingface/download/x.metadata", "train.jsonl"),
        *("hf_token.txt", "secrets.yaml", "id_rsa", "train.json", "nohup.out", "license_key.txt", "LICENSE_KEY"),
        *("secrets.py", "train.py", "notes.py", "layers/unused.py", "word2vec.model", "1_Pooling/notes.txt"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors", "tf_model.h5", "q4.gguf"),
        *("training_args.bin", "optimizer.pt", "trainer_state.json", "runs/today/events.out.tfevents.1"),
        *("quantize_config.json", "hf_quant_config.json", "recipe.yaml", "__pycache__/x.pyc"),
        *("checkpoint-500/tokenizer.json", "onnx/tokenizer.json", "original/tokenizer.model"),
        *("earlier/model.safetensors", "earlier/tokenizer.json", "2_Dense/pytorch_model.bin"),
    ],
    b"not wanted",
)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

"""The files that real models have around their weights."""

import json

import numpy as np
from safetensors.numpy import save

_MODULES = [{"path": path} for path in ("", "1_Pooling", "2_Dense")]
SIDE_FILES = {
    "modeling_custom.py": b"from .layers.rope import rotate\nraise SystemExit('this must never run')\n",
    "layers/__init__.py": b"",
    "layers/rope.py": b"def rotate(): ...\r\n",
    "modules.json": json.dumps(_MODULES).encode(),
    "1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}',
    "2_Dense/config.json": b'{"in_features": 2}',
    "2_Dense/model.safetensors": save({"linear.weight": np.ones((2, 2), np.float32)}),
    "sentence_bert_config.json": b'{"max_seq_length": 256}',
    "normalizer.json": b'{"colour": "color"}',
    "preprocessor_config.json": b"{}",
    "chat_template.jinja": b"<s>{{ messages[0].content }}",
    "additional_chat_templates/tools.jinja": b"<|tools|>",
    "LICENSE": b"MIT",
    "NOTICE.txt": b"",
}
NOT_SIDE_FILES = dict.fromkeys(
    [
        *("README.md", "banner.png", ".gitattributes", ".cache/huggingface/download/x.metadata", "train.jsonl"),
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

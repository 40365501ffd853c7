"""A peer of gguf_files.py: auto-round's GGUF of Granite, at the settings that it recommends from four bits up.

Usage: python auto_round_gguf.py MODEL TEXT PRESET BF16.gguf OUT. It needs llama.cpp's gguf-py on PYTHONPATH.
"""

import sys
import tempfile
from pathlib import Path

import gguf

SAMPLES, LENGTH = 16, 512


def quantize(model, text, preset, out):
    import torch
    from auto_round import AutoRound
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download(model)
    tokens = AutoTokenizer.from_pretrained(folder)(Path(text).read_text(), add_special_tokens=False).input_ids
    samples = list(torch.tensor(tokens[: SAMPLES * LENGTH]).view(SAMPLES, 1, LENGTH))
    options = {"dataset": samples, "nsamples": SAMPLES, "seqlen": LENGTH, "device_map": "cpu"}
    AutoRound(folder, scheme=f"GGUF:{preset}", iters=0, **options).quantize_and_save(out, format=f"gguf:{preset}")
    (written,) = Path(out).rglob("*.gguf")
    return written


def write_with_keys(tensors_from, keys_from, out):
    """It converts granite-4.0-350m as a state space model, which llama.cpp refuses.

    So its tensors get the BF16 file's keys, and the rows of q and k are put in llama.cpp's order.
    """
    fields = gguf.GGUFReader(keys_from).fields
    architecture = fields["general.architecture"].contents()
    heads = {
        "attn_q": fields[f"{architecture}.attention.head_count"].contents(),
        "attn_k": fields[f"{architecture}.attention.head_count_kv"].contents(),
    }
    writer = gguf.GGUFWriter(out, architecture)
    for key, field in fields.items():
        if key != "general.architecture" and not key.startswith("GGUF."):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in gguf.GGUFReader(tensors_from).tensors:
        rows = tensor.data
        if count := heads.get(tensor.name.split(".")[-2]):
            rows = rows.reshape(count, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
        writer.add_tensor(tensor.name, rows, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    model, text, preset, bf16, out = sys.argv[1:]
    with tempfile.TemporaryDirectory() as temporary:
        write_with_keys(quantize(model, text, preset.lower(), temporary), bf16, out)

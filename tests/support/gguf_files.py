"""Making and editing small GGUF files with gguf-py."""

import gguf
import numpy as np

from tests.support import gaussian

Type = gguf.GGMLQuantizationType


def save_gguf(path, tensors, keys=None, architecture="llama"):
    """A tensor is an array, or its bytes and their type. A key is a value, or a value and its types."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys or {}).items():
        typed = value if isinstance(value, tuple) else (value, gguf.GGUFValueType.get_type(value))
        writer.add_key_value(key, *typed)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited_gguf(source, path, tensors=None, keys=None):
    """A copy with more or other tensors and keys."""
    reader = gguf.GGUFReader(source)
    own_keys = {name: (field.contents(), *field.types) for name, field in reader.fields.items() if "GGUF." not in name}
    architecture = own_keys.pop("general.architecture")[0]
    own_tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return save_gguf(path, own_tensors | (tensors or {}), own_keys | (keys or {}), architecture)


def layers_of(count, stems=("attn_q", "ffn_up", "ffn_down"), shape=(16, 256)):
    names = [f"blk.{layer}.{stem}.weight" for layer in range(count) for stem in stems]
    return {name: gaussian(*shape, seed=seed) / 50 for seed, name in enumerate(names)}


def stored_in(path):
    """Each tensor's type and bytes."""
    return {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors}


def weights_in(path):
    """Decoded, and multiplied by their tensor scales."""
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}
    weights = {name: each for name, each in values.items() if name.endswith(".weight")}
    for name, weight in weights.items():
        if (scale := values.get(name.removesuffix("weight") + "scale")) is not None:
            weights[name] = weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    return weights


def decibels(exact, actual):
    exact = exact.astype(np.float64)
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(exact**2) / np.sum((actual - exact) ** 2))


def with_noise(source, path, name, share=0.3):
    weight = weights_in(source)[name]
    return edited_gguf(source, path, {name: weight + share * weight.std() * gaussian(*weight.shape)})


def with_nan(source, path, name):
    return edited_gguf(source, path, {name: weights_in(source)[name] * np.float32("nan")})


def save_t5(path, architecture, tokenizer_from):
    stems = {"enc": ["attn"], "dec": ["attn", "cross_attn"]} if architecture == "t5" else {"enc": ["attn"]}
    shapes = {"token_embd": (512, 64)}
    for side, attentions in stems.items():
        matrices = ["ffn_up", "ffn_down", *(f"{stem}_{part}" for stem in attentions for part in "qkvo")]
        shapes |= {f"{side}.blk.0.{name}": (64, 64) for name in matrices}
        shapes |= {f"{side}.blk.0.{stem}_norm": (64,) for stem in ("ffn", *attentions)}
        shapes |= {f"{side}.output_norm": (64,), f"{side}.blk.0.attn_rel_b": (32, 2)}
    tensors = {
        f"{name}.weight": gaussian(*shape, seed=seed) / 8 + (len(shape) == 1)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    sizes = {"context_length": 512, "embedding_length": 64, "feed_forward_length": 64, "block_count": 1}
    sizes |= {"attention.head_count": 2, "attention.relative_buckets_count": 32}
    keys = {f"{architecture}.{name}": (size, gguf.GGUFValueType.UINT32) for name, size in sizes.items()}
    keys[f"{architecture}.attention.layer_norm_rms_epsilon"] = 1e-6
    fields = gguf.GGUFReader(tokenizer_from).fields
    keys |= {name: (field.contents(), *field.types) for name, field in fields.items() if name.startswith("tokenizer.")}
    return save_gguf(path, tensors, keys, architecture)

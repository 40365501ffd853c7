"""Tiny language models, and what transformers makes of them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

import fewbits
from fewbits._architectures import meta_model
from fewbits._checkpoints import open_source
from fewbits._checkpoints.decoders.stated_rounding import stated_rounding
from fewbits._checkpoints.unquantized import as_unquantized
from fewbits._engines.precision import running
from fewbits._engines.transformers.activations import rounding_in
from fewbits._engines.transformers.scratch import Scratch
from fewbits._engines.transformers.stream import LayerStream
from tests.support import TINY_LLAMA

CT = "compressed-tensors"
#: Enough text for the tiny models, and quick.
SHORT = {"samples": 8, "seq_len": 64}
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def random_model(folder, kind="llama", dtype=torch.float32, **settings):
    """With the tiny Llama's tokenizer. Biases and norms are random too."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAMA / name, folder)
    return folder


def edited_llama(folder, change=lambda weights: None, **config):
    shutil.copytree(TINY_LLAMA, folder)
    weights = load_file(TINY_LLAMA / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", **config)
    return folder


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def original(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def loaded(folder):
    """An export as transformers decodes it."""
    if json.loads((folder / "config.json").read_text())["quantization_config"]["format"] == "mixed-precision":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        model(torch.zeros(1, 1, dtype=torch.int64))
    else:
        settings = transformers.CompressedTensorsConfig(dequantize=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, quantization_config=settings
        )
    return torch.nn.Module.float(model).requires_grad_(False)


def simulated(folder, schemes, fuses=False, searches=False):
    """The model with `fake_quantize` applied to its projections. `schemes` is one, or a mapping by name.

    With `fuses`, as in a compressed-tensors export. With `searches`, with the scale search that any export adds.
    """
    model = original(folder)
    weights = {name: weight for name, weight in model.named_parameters() if name.endswith("_proj.weight")}
    largest = {name: weight.abs().max().item() for name, weight in weights.items()}
    for name, weight in weights.items():
        if scheme := schemes if isinstance(schemes, str) else schemes.get(name):
            parent, part, _ = name.rsplit(".", 2)
            group = next((g for g in (["q", "k", "v"], ["gate", "up"]) if fuses and part[:-5] in g), [part[:-5]])
            peak = max(largest[f"{parent}.{each}_proj.weight"] for each in group)
            if searches and scheme.startswith(("mxfp4", "nvfp4", "int4")) and "scale=" not in scheme:
                scheme += ",:"[":" not in scheme] + "scale=search"
            if fuses and "int" in scheme:
                scheme += ",:"[":" not in scheme] + "scale_fits=bfloat16"
            fewbits.fake_quantize(weight, scheme, tensor_scale=peak / 2688 if "nvfp4" in scheme else None, out=weight)
    return model


def predicted_logits(folder, tokens, rounds=True):
    """Of one sample, as our own scores run an export."""
    checkpoint, cpu = open_source(folder), torch.device("cpu")
    sites = stated_rounding(checkpoint) if rounds else {}
    checkpoint.config["dtype"] = "float32"
    plain = as_unquantized(checkpoint)
    stream = LayerStream(plain, plain.architecture, meta_model.parsed_config(plain.config), cpu)
    with running(cpu):
        flow = stream.start([tokens], Scratch(1 << 30))
        for layer in stream.layers():
            with rounding_in(stream, layer, sites):
                flow.advance(layer)
        with stream.head():
            return stream.logits(flow.hidden[0])


def tokens_of(folder, text, first=0, count=4, length=SHORT["seq_len"]):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text(encoding="utf-8")).input_ids
    return torch.tensor(ids[first * length : (first + count) * length]).view(count, length)


@torch.no_grad()
def divergence(reference, actual, tokens):
    ours, theirs = (model(tokens).logits.double().log_softmax(-1) for model in (reference, actual))
    return (ours.exp() * (ours - theirs)).sum(-1).mean().item()

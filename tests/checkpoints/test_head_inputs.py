"""An imatrix lacks the head, whose importance is estimated from the last layer's."""

import numpy as np
import pytest
import torch
from gguf import GGUFReader, dequantize
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fewbits import export
from tests.support import gaussian
from tests.support.gguf_files import layers_of, save_gguf, stored_in
from tests.support.llama_cpp import imatrix_of, wide_model

LOUD_IN_STREAM = [3, 77, 200]
LOUD_IN_NORM = [20, 130]


def with_loud_columns(folder, norm_before_mlp, norm_offset):
    """Some columns are loud in the stream, though the layers' norms hide it. Others only the head's norm makes so."""
    path = folder / "model.safetensors"
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[LOUD_IN_STREAM] *= 20
        elif name.endswith(norm_before_mlp):
            tensor[LOUD_IN_STREAM] = 1 / 16 - norm_offset
    tensors["model.norm.weight"][LOUD_IN_NORM] = 20
    save_file(tensors, path, {"format": "pt"})
    return folder


def values_in(path, name):
    (tensor,) = [each for each in GGUFReader(path).tensors if each.name == name]
    return dequantize(tensor.data, tensor.tensor_type)


@pytest.mark.quick_cases("llama-True")
@pytest.mark.parametrize(("family", "is_tied"), [("llama", True), ("llama", False), ("gemma3_text", True)])
def test_the_logits_have_less_error_with_an_imatrix_that_lacks_the_head(tmp_path, text, family, is_tied):
    folder = wide_model(tmp_path / "model", family, tie_word_embeddings=is_tied)
    if family == "llama":
        with_loud_columns(folder, "post_attention_layernorm.weight", norm_offset=0)
    else:
        with_loud_columns(folder, "pre_feedforward_layernorm.weight", norm_offset=1)
    source = export(folder, "bf16", tmp_path / "bf16.gguf").path
    imatrix = imatrix_of(source, text)
    head = "token_embd.weight" if is_tied else "output.weight"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        inputs = model.model(torch.arange(10, 138)[None]).last_hidden_state[0].numpy()

    def written(model, name, imatrix):
        return export(model, "q4_0", tmp_path / name, imatrix=imatrix, tensor_types={head: "q3_k"}).path

    def logit_error(path):
        return np.square(inputs @ (values_in(path, head) - values_in(source, head)).T).mean()

    weighted = written(source, "weighted.gguf", imatrix)
    # With the untied head's measured importance, the ratio is 0.52. Without any, it is 1.
    assert logit_error(weighted) < 0.7 * logit_error(written(source, "plain.gguf", None))
    assert stored_in(written(folder, "folder.gguf", imatrix))[head] == stored_in(weighted)[head]


@pytest.mark.parametrize("layer_norm", [0, 1e-30, 1e30])
@pytest.mark.parametrize("head_norm", [0, 1e30])
def test_extreme_norms_leave_the_head_usable(tmp_path, layer_norm, head_norm):
    embedding = gaussian(8, 256)
    norms = {"blk.0.ffn_norm.weight": layer_norm, "output_norm.weight": head_norm}
    tensors = layers_of(1) | {name: np.full(256, value, np.float32) for name, value in norms.items()}
    source = save_gguf(tmp_path / "m.gguf", tensors | {"token_embd.weight": embedding})
    entry = {"in_sum2": np.ones((1, 256), np.float32), "counts": np.ones((1, 1), np.float32)}
    imatrix = save_gguf(tmp_path / "i", {f"blk.0.ffn_up.weight.{end}": values for end, values in entry.items()})
    written = export(source, "q4_0", tmp_path / "out.gguf", imatrix=imatrix).path
    assert np.abs(values_in(written, "token_embd.weight") - embedding).max() < 0.1

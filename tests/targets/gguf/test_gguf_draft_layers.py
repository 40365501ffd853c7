"""A draft (MTP) layer is numbered last in a GGUF, but the model's output does not pass through it."""

import gguf
import pytest

from fewbits import analyze, export, plan
from fewbits._architectures import architecture_of
from fewbits._planning.priors import sensitivities
from tests.support import gaussian
from tests.support.gguf_files import layers_of, save_gguf

OWN_PARTS = ("eh_proj", "embed_tokens", "shared_head_head")


@pytest.mark.parametrize("wanted", ["preset", "size", "plan"])
def test_the_models_last_layer_gets_more_bits_and_the_draft_does_not(tmp_path, wanted):
    tensors = layers_of(9) | {f"blk.8.nextn.{part}.weight": gaussian(16, 256) / 50 for part in OWN_PARTS}
    keys = {"glm4moe.block_count": 9, "glm4moe.nextn_predict_layers": 1}
    source = save_gguf(tmp_path / "m.gguf", tensors, keys, "glm4moe")
    if wanted == "preset":
        written = export(source, "q4_k_m", tmp_path / "out.gguf")
    elif wanted == "size":
        written = export(source, path=tmp_path / "out.gguf", size="76kB")
    else:
        written = export(source, plan(analyze(source, ["q4_k", "q6_k"]), size="76kB"), tmp_path / "out.gguf")
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(written.path).tensors}
    of_draft = [size for name, size in sizes.items() if name.startswith("blk.8.")]
    assert min(sizes["blk.7.ffn_up.weight"], sizes["blk.7.ffn_down.weight"]) > max(of_draft)


def test_nor_does_a_folders_draft_change_what_the_other_layers_cost():
    def costs(names):
        shapes = dict.fromkeys(names, (64, 64))
        return sensitivities(shapes, architecture_of("glm4_moe", shapes))

    model = ["model.embed_tokens.weight", *(f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(3))]
    draft = [f"model.layers.3.{module}.weight" for module in ("mlp.up_proj", "eh_proj", "shared_head.head")]
    assert costs(model + draft) == costs(model) | dict.fromkeys(draft, 0.75)

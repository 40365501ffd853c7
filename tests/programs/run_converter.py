"""Run llama.cpp's converter, with its own gguf-py, on many folders in one process.

Arguments: the folder of llama.cpp, then for each model its folder, a float type, and a name for its way to split text.
The converter knows such a way only by the ids of a released vocabulary, so the name stands in where it does not.
"""

import sys

llama_cpp, *arguments = sys.argv[1:]
sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]

import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from conversion.granite import GraniteHybridModel  # noqa: E402

float_types = dict(zip(arguments[::3], arguments[1::3], strict=True))
names = dict(zip(arguments[::3], arguments[2::3], strict=True))
name_by_hash = TextModel.get_vocab_base_pre
TextModel.get_vocab_base_pre = lambda self, tokenizer: names[str(self.dir_model)] or name_by_hash(self, tokenizer)
# The converter was written for transformers 4, and would take layers of the newer name for Mamba's.
GraniteHybridModel.get_attn_layers = lambda self: [
    number for number, kind in enumerate(self.hparams["layer_types"]) if kind in ("attention", "full_attention")
]

for folder, float_type in float_types.items():
    sys.argv = ["convert_hf_to_gguf.py", folder, "--outtype", float_type, "--outfile", f"{folder}.gguf"]
    convert_hf_to_gguf.main()

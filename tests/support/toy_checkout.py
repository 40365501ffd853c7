"""llama.cpp's converter as `--llama-cpp` takes it, but for tokenizers that were never released."""

from tests.support import LLAMA_CPP
from tests.support.converted_families import SPLITTING


def checkout_for_toys(folder):
    """The converter knows a way to split text only by a released vocabulary, so this one is told the toys' way."""
    for name in ("conversion", "gguf-py", "models"):
        (folder / name).symlink_to(LLAMA_CPP / name)
    script = (LLAMA_CPP / "convert_hf_to_gguf.py").read_text()
    telling = f"import conversion\nconversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: {SPLITTING!r}\n"
    (folder / "convert_hf_to_gguf.py").write_text(f"{script}\n{telling}")
    return folder

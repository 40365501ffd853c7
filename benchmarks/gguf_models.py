"""The real models of the GGUF benchmarks, with llama.cpp's files and scores of them."""

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from figures import ROOT
from models import EXPERTS, GRANITE, SMOLLM
from timing import FEWBITS, run

sys.path.append(str(ROOT))  # For tests.support.

#: For each size in MB, what an expert tries with llama-quantize: a preset, and after a plus a type for the embedding.
#: A small model's embedding takes a third to a half of a plain preset's bytes.
RECIPES = {
    GRANITE: {
        125: ("IQ2_M+Q2_K", "IQ2_S+Q3_K"),
        144: ("IQ3_XXS+Q3_K", "Q2_K+Q3_K"),
        181: ("IQ4_XS+Q3_K", "Q3_K_M+Q4_K", "Q2_K"),
        237: ("Q5_K_M+Q4_K", "Q4_K_M+Q5_K", "Q4_K_M"),
    },
    SMOLLM: {105: ("Q5_K_M+Q5_1", "Q4_K_M")},
    EXPERTS: {462: ("IQ2_M+Q5_K",), 530: ("IQ3_XXS+Q5_K",), 822: ("Q4_K_M",)},
}
LENGTH = 512
SCORED_CHUNKS = 6
IMATRIX_CHUNKS = 16


class PeerFile(NamedTuple):
    recipe: str
    nbytes: int
    kl: float


def write_gguf(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    """Each file is made when it is first asked for, and kept in `work` while the benchmark runs."""

    def __init__(self, name: str, options: Namespace, work: Path) -> None:
        self.name = name
        self.label = Path(name).name
        self.options = options
        self.folder = work / self.label
        self.folder.mkdir(exist_ok=True)

    @property
    def bf16(self) -> Path:
        return self.made("bf16.gguf", lambda out: (*FEWBITS, "quantize", self.name, "-f", "bf16", "-o", out))

    @property
    def imatrix(self):
        flags = "-f", self.options.calibration, "-c", LENGTH, "--chunks", IMATRIX_CHUNKS, "--process-output", "--no-ppl"
        return self.made("imatrix.gguf", lambda out: ("llama-imatrix", "-m", self.bf16, *flags, "-o", out))

    @property
    def imatrix_with_embedding(self):
        """With ones for the embedding. Without an entry, `llama-quantize --pure` aborts on the smallest types."""
        if (path := self.folder / "imatrix-with-embedding.gguf").exists():
            return path
        given = gguf.GGUFReader(self.imatrix)
        writer = gguf.GGUFWriter(path, "imatrix")
        for key, field in given.fields.items():
            if key == "general.type" or key.startswith("imatrix."):
                writer.add_key_value(key, field.contents(), *field.types)
        for tensor in given.tensors:
            writer.add_tensor(tensor.name, tensor.data)
        embedding = next(each for each in gguf.GGUFReader(self.bf16).tensors if each.name == "token_embd.weight")
        writer.add_tensor("token_embd.weight.in_sum2", np.ones((1, embedding.shape[0]), np.float32))
        writer.add_tensor("token_embd.weight.counts", np.ones((1, 1), np.float32))
        write_gguf(writer)
        return path

    def made(self, file: str, command: Callable[[Path], Sequence[object]]) -> Path:
        if not (path := self.folder / file).exists():
            run(*command(path))
        return path

    def their_file(self, recipe):
        preset, _, embedding = recipe.partition("+")
        flags = ["--imatrix", self.imatrix]
        if embedding:
            flags += ["--token-embedding-type", embedding, "--output-tensor-type", embedding]
        return self.made(f"{recipe}.gguf", lambda out: ("llama-quantize", *flags, self.bf16, out, preset))

    def plain_file(self, preset: str) -> Path:
        """Return llama-quantize's file without an imatrix."""
        return self.made(f"plain-{preset}.gguf", lambda out: ("llama-quantize", self.bf16, out, preset))

    def their_figures(self, recipe: str) -> PeerFile:
        path = self.their_file(recipe)
        return PeerFile(recipe, path.stat().st_size, self.kl(path))

    def kl(self, path: Path) -> float:
        from tests.support.llama_logits import mean_kl

        actual = self._logits(path)
        score = float(mean_kl(self._logits(self.bf16), actual))
        actual.unlink()
        return score

    def _logits(self, path):
        flags = "-f", self.options.evaluation, "-c", LENGTH, "--chunks", SCORED_CHUNKS, "--kl-divergence-base"
        return self.made(f"{path.stem}.logits", lambda out: ("llama-perplexity", "-m", path, *flags, out))

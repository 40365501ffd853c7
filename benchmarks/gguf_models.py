"""The real models of the GGUF benchmarks, with llama.cpp's files and scores of them."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

from timing import run

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT))  # For tests.support.

SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
#: For each size in MB, what an expert tries with llama-quantize: a preset, and after a plus a type for the embedding.
#: A small model's embedding takes a third to a half of a plain preset's bytes.
CELLS = {
    GRANITE: {
        125: ("IQ2_M+Q2_K", "IQ2_S+Q3_K"),
        144: ("IQ3_XXS+Q3_K", "Q2_K+Q3_K"),
        181: ("IQ4_XS+Q3_K", "Q3_K_M+Q4_K", "Q2_K"),
        237: ("Q5_K_M+Q4_K", "Q4_K_M+Q5_K", "Q4_K_M"),
    },
    SMOLLM: {105: ("Q5_K_M+Q5_1", "Q4_K_M")},
    EXPERTS: {462: ("IQ2_M+Q5_K",), 530: ("IQ3_XXS+Q5_K",), 822: ("Q4_K_M",)},
}
LENGTH, SCORED_CHUNKS, IMATRIX_CHUNKS = 512, 6, 16
FEWBITS = sys.executable, "-m", "fewbits", "quantize"


class Figures(NamedTuple):
    recipe: str
    nbytes: int
    kl: float


class Model:
    """Each file is made when it is first asked for, and kept in the working folder."""

    def __init__(self, name, options):
        self.name, self.options, self.folder = name, options, options.work / name.partition("/")[2]
        self.folder.mkdir(parents=True, exist_ok=True)
        self.bf16 = self.made("bf16.gguf", lambda out: (*FEWBITS, name, "-f", "bf16", "-o", out))

    @property
    def imatrix(self):
        flags = "-f", self.options.calibration, "-c", LENGTH, "--chunks", IMATRIX_CHUNKS, "--process-output", "--no-ppl"
        return self.made("imatrix.gguf", lambda out: ("llama-imatrix", "-m", self.bf16, *flags, "-o", out))

    @property
    def imatrix_with_embedding(self):
        """With ones for the embedding. Without an entry, `llama-quantize --pure` aborts on the smallest types."""
        import gguf
        import numpy as np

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
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def made(self, file, command):
        if not (path := self.folder / file).exists():
            run(*command(path))
        return path

    def their_file(self, recipe):
        preset, _, embedding = recipe.partition("+")
        flags = ["--imatrix", self.imatrix]
        if embedding:
            flags += ["--token-embedding-type", embedding, "--output-tensor-type", embedding]
        return self.made(f"{recipe}.gguf", lambda out: ("llama-quantize", *flags, self.bf16, out, preset))

    def their_best(self, megabytes):
        return min(map(self.their_figures, CELLS[self.name][megabytes]), key=lambda figures: figures.kl)

    def their_figures(self, recipe):
        """They take minutes, and are kept apart from the file, which can then be deleted."""
        if not (record := self.folder / f"{recipe}.json").exists():
            path = self.their_file(recipe)
            record.write_text(json.dumps([path.stat().st_size, self.kl(path)]))
        return Figures(recipe, *json.loads(record.read_text()))

    def ours(self, cells, route):
        """Return a file for each cell, within the bytes of the peer's best. They are made as one ladder."""
        limits = [self.their_best(megabytes).nbytes for megabytes in cells]
        if route == "imatrix":
            flags = [self.bf16, "--imatrix", self.imatrix]
        else:
            flags = [self.name, "--text", self.options.calibration]
            flags += ["--effort", self.options.effort, "--samples", self.options.samples]
        for limit in limits:
            flags += ["--size", limit]
        name = "-".join(map(str, [route, *cells]))
        if len(cells) == 1:
            return [self.made(f"{name}.gguf", lambda out: (*FEWBITS, *flags, "-o", out))]
        ladder = self.made(name, lambda out: (*FEWBITS, *flags, "-o", out))
        rungs = [path for path in ladder.glob("*.gguf") if "imatrix" not in path.name]
        return sorted(rungs, key=lambda path: path.stat().st_size)

    def bits_a_value(self, nbytes):
        import gguf

        values = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(self.bf16).tensors)
        return 8 * nbytes / values

    def kl(self, path):
        from tests.support.llama_logits import mean_kl

        if not (score := path.with_suffix(".kl")).exists():
            reference, actual = self._logits(self.bf16), self._logits(path)
            score.write_text(str(mean_kl(reference, actual)))
            actual.unlink()
        return float(score.read_text())

    def _logits(self, path):
        flags = "-f", self.options.evaluation, "-c", LENGTH, "--chunks", SCORED_CHUNKS, "--kl-divergence-base"
        return self.made(f"{path.stem}.logits", lambda out: ("llama-perplexity", "-m", path, *flags, out))

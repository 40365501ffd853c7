"""The real models of the GGUF benchmarks, with llama.cpp's files and scores of them."""

import sys

from timing import run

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

    def theirs(self, recipe):
        preset, _, embedding = recipe.partition("+")
        flags = ["--imatrix", self.imatrix]
        if embedding:
            flags += ["--token-embedding-type", embedding, "--output-tensor-type", embedding]
        return self.made(f"{recipe}.gguf", lambda out: ("llama-quantize", *flags, self.bf16, out, preset))

    def their_best(self, megabytes):
        return min(map(self.theirs, CELLS[self.name][megabytes]), key=self.kl)

    def ours(self, megabytes, route):
        size = "--size", self.their_best(megabytes).stat().st_size
        inputs = {
            "imatrix": (self.bf16, "--imatrix", self.imatrix),
            "text": (self.name, "--text", self.options.calibration, "--effort", self.options.effort),
        }
        return self.made(f"{megabytes}-{route}.gguf", lambda out: (*FEWBITS, *inputs[route], *size, "-o", out))

    def bits_a_value(self, path):
        import gguf

        values = sum(int(tensor.n_elements) for tensor in gguf.GGUFReader(self.bf16).tensors)
        return 8 * path.stat().st_size / values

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

"""The real models of the GGUF benchmarks, with llama.cpp's files and scores of them."""

import sys

from timing import run

SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
#: For each size in MB, what an expert tries with llama-quantize: a preset, and after a plus a type for the embedding.
#: A small model's embedding takes a third to a half of a plain preset's bytes.
CELLS = {
    GRANITE: {
        144: ("IQ3_XXS+Q3_K", "Q2_K+Q3_K"),
        181: ("IQ4_XS+Q3_K", "Q3_K_M+Q4_K", "Q2_K"),
        237: ("Q5_K_M+Q4_K", "Q4_K_M+Q5_K", "Q4_K_M"),
    },
    SMOLLM: {105: ("Q5_K_M+Q5_1", "Q4_K_M")},
    "ibm-granite/granite-3.1-1b-a400m-instruct": {822: ("Q4_K_M",)},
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

"""Which layer of distilgpt2 suffers from 4 bits? Needs `pip install ".[torch]"`. Writes report.html and report.dot.

Give another causal language model's hub id or folder as the argument to look at that instead.
"""

import copy
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewbits

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
texts = [
    "A function definition is an executable statement, which binds a name to a function object.",
    "The harbour was quiet that morning, and the first boats had not yet come back.",
]
batches = [{"input_ids": tokenizer(text, return_tensors="pt").input_ids} for text in texts]

# Before quantizing: what each scheme would do to each layer.
tables = (model.get_input_embeddings(), model.get_output_embeddings())
kept = [name for name, module in model.named_modules() if module in tables]
report = fewbits.analyze(model, ["mxfp4", "nvfp4", "mxfp8"], inputs=batches, exclude=kept)
print(report, end="\n\n")
report.save("report.html")
report.save("report.dot")

# Afterwards: a model in 8 bits, but for one layer that a mistake left at a tenth of its range.
damaged = copy.deepcopy(model)
matrices = [(name, weight) for name, weight in damaged.named_parameters() if weight.ndim == 2]
culprit, weight = matrices[len(matrices) // 2]
with torch.no_grad():
    weight.clamp_(-weight.abs().max() / 10, weight.abs().max() / 10)
    for _, weight in matrices:
        fewbits.fake_quantize(weight, "int8", out=weight)
print(f"The mistake is in {culprit}.")
print(fewbits.diff(model, damaged, inputs=batches))

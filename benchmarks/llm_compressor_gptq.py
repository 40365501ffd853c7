"""A peer: llm-compressor's GPTQ. It pins older packages, so give it an environment of its own.

Usage: python llm_compressor_gptq.py MODEL ROWS SCHEME OUT [OBSERVER], where ROWS is a JSON list of samples' tokens.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, rows, scheme, out, observer = (*sys.argv[1:], None)[:5]
tokenizer, model = (
    AutoTokenizer.from_pretrained(source),
    AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
)
samples = torch.tensor(json.loads(Path(rows).read_text()))
data = Dataset.from_dict({"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()})
recipe = GPTQModifier(targets="Linear", scheme=f"{scheme.upper()}A16", ignore=["lm_head"], weight_observer=observer)
oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, max_seq_length=512, num_calibration_samples=16)
model.save_pretrained(out, save_compressed=True)

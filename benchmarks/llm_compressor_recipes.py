"""The peer of serving.py: llm-compressor's GPTQ, alone or after SmoothQuant or AWQ. Give it an environment of its own.

Usage: python llm_compressor_recipes.py MODEL ROWS PRESET RECIPE OUT, where ROWS is a JSON list of samples' tokens.
"""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from llmcompressor.modifiers.transform import AWQMapping, AWQModifier, SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

#: Those with which its GPTQ has the least KL on weights alone.
OBSERVERS = {"MXFP4": "imatrix_mse", "NVFP4": "nvfp4_expanded_imatrix", "W4A16": "imatrix_mse"}
#: It has none of its own for Granite 4.
GRANITE_FOLDS = {
    "re:.*input_layernorm$": ["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"],
    "re:.*post_attention_layernorm$": ["re:.*input_linear$"],
}

source, rows, preset, recipe, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
samples = torch.tensor(json.loads(Path(rows).read_text()))
data = Dataset.from_dict({"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()})
scheme = preset_name_to_scheme(preset, ["Linear"])
if preset == "W4A16":
    scheme.weights.group_size = 64
folds = GRANITE_FOLDS.items() if model.config.model_type == "granitemoehybrid" else ()
steps = [GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"], weight_observer=OBSERVERS.get(preset))]
if recipe == "SmoothQuant":
    steps.insert(0, SmoothQuantModifier(smoothing_strength=0.8, mappings=[[to, norm] for norm, to in folds] or None))
if recipe == "AWQ":
    torch.Tensor.pin_memory = lambda tensor: tensor  # It pins its cache, which fails without a GPU.
    steps.insert(0, AWQModifier(mappings=[AWQMapping(*fold) for fold in folds] or None))
tokenizer = AutoTokenizer.from_pretrained(source)
oneshot(model=model, processor=tokenizer, dataset=data, recipe=steps, max_seq_length=512, num_calibration_samples=16)
model.save_pretrained(out, save_compressed=True)

"""KL from the original model, in nats per token, in plain transformers and float32."""

import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

import fewbits

SAMPLES, LENGTH = 4, 512


class Scorer:
    def __init__(self, source, text):
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(source)(Path(text).read_text(encoding="utf-8"), verbose=False).input_ids
        self.tokens = torch.tensor(ids[: SAMPLES * LENGTH]).view(SAMPLES, LENGTH)
        self.reference = self._predictions(self.model)
        self.probabilities = self.reference.exp()

    def of_model(self, model):
        gaps = self._predictions(model).sub_(self.reference).mul_(self.probabilities)
        return -gaps.sum(-1).double().mean().item()

    def of_export(self, folder):
        settings = CompressedTensorsConfig(dequantize=True)
        return self.of_model(
            AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=settings).float()
        )

    def as_transformers_runs(self, folder):
        """Left packed as it loads, a model rounds its activations. It unpacks FP4 to bfloat16, which we widen again."""
        settings = CompressedTensorsConfig(dequantize=False)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, quantization_config=settings)
        model.hf_quantizer.compressor.decompress_model(model)
        return self.of_model(torch.nn.Module.float(model))

    def of_plan(self, plan):
        """Simulated, since a plan may have formats that no target holds."""
        model = copy.deepcopy(self.model)
        for name, scheme in plan.schemes.items():
            if scheme:
                model.get_parameter(name).data = fewbits.fake_quantize(model.get_parameter(name).data, scheme)
        return self.of_model(model)

    def each_alone(self, change):
        """For each projection, the KL when `change` is applied to its weight alone."""
        scores = {}
        for number, layer in enumerate(self.model.model.layers):
            for name, module in layer.named_modules(prefix=f"model.layers.{number}"):
                if isinstance(module, torch.nn.Linear):
                    original, module.weight.data = module.weight.data, change(module.weight.data)
                    scores[f"{name}.weight"] = self.of_model(self.model)
                    module.weight.data = original
            # This layer is not changed again, so its output can stand in for it.
            with layer.register_forward_hook(lambda done, _, output: setattr(done, "forward", lambda *_, **__: output)):
                self._predictions(self.model)
        for layer in self.model.model.layers:
            del layer.forward
        return scores

    @torch.no_grad()
    def _predictions(self, model):
        return model(self.tokens, use_cache=False).logits.log_softmax(-1)

"""KL from the original model, in nats per token, in plain transformers and float32."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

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

    def of_export(self, folder, is_mixed=False):
        options = {} if is_mixed else {"quantization_config": CompressedTensorsConfig(dequantize=True)}
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
        if is_mixed:  # It is decoded by its first forward pass, to bfloat16.
            model.bfloat16()(self.tokens[:1, :1])
            model = self._with_weights_of(model)
        return self.of_model(model.float())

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

    def _with_weights_of(self, decoded):
        model = AutoModelForCausalLM.from_pretrained(self.model.name_or_path, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            parameter.data = decoded.get_parameter(name).data.float()
        return model

    @torch.no_grad()
    def _predictions(self, model):
        return model(self.tokens, use_cache=False).logits.log_softmax(-1)

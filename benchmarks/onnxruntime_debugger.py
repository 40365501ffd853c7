"""onnxruntime's `qdq_loss_debug` on two models and an .npz, as its own example runs it. It prints the SQNRs as JSON.

"optimized" lets the runtime fold the weights' dequantization and choose its fastest kernels.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.quantization import qdq_loss_debug as debugger


def collected(model, samples, is_optimized):
    options = None
    if is_optimized:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    with tempfile.TemporaryDirectory() as folder:
        augmented = str(Path(folder, "augmented.onnx"))
        debugger.modify_model_output_intermediate_tensors(model, augmented)
        return debugger.collect_activations(augmented, samples, options)


if __name__ == "__main__":
    original, quantized, inputs, mode = sys.argv[1:]
    arrays = dict(np.load(inputs))
    count = len(next(iter(arrays.values())))
    samples = [{name: array[[number]] for name, array in arrays.items()} for number in range(count)]
    sides = [collected(model, samples, mode == "optimized") for model in (quantized, original)]
    matched = {name: match for name, match in debugger.create_activation_matching(*sides).items() if "float" in match}
    weights = debugger.compute_weight_error(debugger.create_weight_matching(original, quantized))
    print(json.dumps({"activations": debugger.compute_activation_error(matched), "weights": weights}))
    print(Path("/proc/self/status").read_text())

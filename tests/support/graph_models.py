"""One network written as ONNX, TFLite and Circle, in floats and in int8, with a fault planted where a test wants it.

ONNX is quantized by onnxruntime. The other two are quantized here, as TensorFlow's and ONE's tools do it.
"""

from dataclasses import dataclass, field, replace
from importlib import import_module

import flatbuffers
import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization

FORMATS = ("onnx", "tflite", "circle")
#: Each fault, and the cause that a report should give for it.
FAULTS = {"spoiled": "weights", "clipped": "clipping", "outlier": "range"}
INPUT = "image"


@dataclass(frozen=True)
class Step:
    """A `conv`, a `linear`, an `add`, a 3 x 3 max `pool` or a global `mean`. Weights are laid out as torch's."""

    name: str
    operator: str
    inputs: tuple[str, ...]
    weight: np.ndarray | None = None
    bias: np.ndarray | None = None
    relu: bool = False
    stride: int = 1


@dataclass(frozen=True)
class Network:
    steps: tuple[Step, ...]
    #: Images with the channels first.
    images: np.ndarray
    #: Factors for the calibrated ranges of some steps.
    range_factors: dict[str, float] = field(default_factory=dict)

    @property
    def layers(self):
        return [step.name for step in self.steps if step.weight is not None]

    def step(self, name):
        return next(step for step in self.steps if step.name == name)

    def changed(self, name, **fields):
        return replace(self, steps=tuple(replace(step, **fields) if step.name == name else step for step in self.steps))

    def inputs_for(self, suffix):
        return self.images if suffix == "onnx" else np.ascontiguousarray(self.images.transpose(0, 2, 3, 1))


def small_network(seed=0, samples=8):
    rng = np.random.default_rng(seed)

    def layer(name, source, *shape, **options):
        weight = rng.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / np.prod(shape[1:])))
        bias = rng.standard_normal(shape[0], np.float32) / 10
        return Step(name, "conv" if len(shape) == 4 else "linear", (source,), weight, bias, **options)

    steps = (
        layer("stem", INPUT, 8, 3, 3, 3, relu=True),
        Step("pool", "pool", ("stem",), stride=2),
        layer("left", "pool", 8, 8, 3, 3, relu=True),
        layer("inner", "left", 8, 8, 3, 3),
        layer("right", "pool", 8, 8, 3, 3),
        Step("join", "add", ("inner", "right"), relu=True),
        layer("down", "join", 16, 8, 3, 3, relu=True, stride=2),
        Step("mean", "mean", ("down",)),
        layer("hidden", "mean", 32, 16, relu=True),
        layer("head", "hidden", 12, 32),
    )
    return Network(steps, rng.standard_normal((samples, 3, 12, 12), np.float32))


def with_fault(network, layer, fault):
    """Return the original to compare with, and the network to quantize."""
    step = network.step(layer)
    if fault == "spoiled":
        noise = np.random.default_rng(1).standard_normal(step.weight.shape, np.float32)
        return network, network.changed(layer, weight=step.weight + noise * step.weight.std())
    if fault == "clipped":
        return network, replace(network, range_factors={layer: 0.1})
    readers = _weighted_readers(network, layer)
    if not readers:
        # The channel would widen later ranges too. So it is one that only the calibration data excited.
        return network, replace(network, range_factors={layer: 100})
    bias = step.bias.copy()
    bias[0] = 100 * np.abs(activations(network)[layer]).max()
    network = network.changed(layer, bias=bias)
    for reader in readers:
        weight = reader.weight.copy()
        weight[:, 0] = 0
        network = network.changed(reader.name, weight=weight)
    return network, network


def _weighted_readers(network, name):
    """The layers that read a step, directly or after max pooling. There are none if anything else reads it."""
    found = []
    for reader in (step for step in network.steps if name in step.inputs):
        if reader.operator in ("add", "mean"):
            return []
        further = [reader] if reader.weight is not None else _weighted_readers(network, reader.name)
        if not further:
            return []
        found += further
    return found


def write_pair(folder, suffix, original, quantized=None, **options):
    """Return the paths of the float model and the int8 one, and their inputs."""
    quantized = quantized or original
    paths = folder / f"float.{suffix}", folder / f"int8.{suffix}"
    if suffix == "onnx":
        onnx.save(as_onnx(original), paths[0])
        quantize_onnx(quantized, paths[1], **options)
    else:
        paths[0].write_bytes(packed(as_flatbuffer(original, suffix), suffix))
        paths[1].write_bytes(packed(as_flatbuffer(quantized, suffix, ranges_of(quantized), **options), suffix))
    return *paths, original.inputs_for(suffix)


def onnx_tensor(step):
    return f"/{step.name}/Relu_output_0" if step.relu else f"/{step.name}/output_0"


def as_onnx(network):
    """The names are like those of torch's exporter."""
    tensors = {INPUT: INPUT}
    nodes = []
    weights = []
    for step in network.steps:
        inputs = [tensors[name] for name in step.inputs]
        if step.weight is not None:
            parameters = {f"onnx::Weight_{len(weights)}": step.weight, f"{step.name}.bias": step.bias}
            weights += [numpy_helper.from_array(array, name) for name, array in parameters.items()]
            inputs += parameters
        window = {"strides": [step.stride] * 2, "auto_pad": "SAME_UPPER"}
        operator, attributes = {
            "conv": ("Conv", window),
            "linear": ("Gemm", {"transB": 1}),
            "add": ("Add", {}),
            "pool": ("MaxPool", window | {"kernel_shape": [3, 3]}),
            "mean": ("ReduceMean", {"axes": [2, 3], "keepdims": 0}),
        }[step.operator]
        output = f"/{step.name}/output_0"
        nodes.append(helper.make_node(operator, inputs, [output], f"/{step.name}/{operator}", **attributes))
        if step.relu:
            nodes.append(helper.make_node("Relu", [output], [onnx_tensor(step)], f"/{step.name}/Relu"))
        tensors[step.name] = onnx_tensor(step)
    last = network.steps[-1]
    given = helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, ["batch", *network.images.shape[1:]])
    result = helper.make_tensor_value_info(onnx_tensor(last), onnx.TensorProto.FLOAT, ["batch", len(last.weight)])
    return onnx_model(nodes, [given], [result], weights)


def onnx_model(nodes, inputs, outputs, weights=(), opset=17):
    graph = helper.make_graph(nodes, "model", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_onnx(model, names, feed):
    """Return any tensors of a model, as onnxruntime computes them without optimizing."""
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exposed.SerializeToString(), options).run(names, feed)


def activations(network):
    """Each step's values on all the images, with the channels first."""
    values = run_onnx(as_onnx(network), [onnx_tensor(step) for step in network.steps], {INPUT: network.images})
    return {INPUT: network.images} | {step.name: array for step, array in zip(network.steps, values, strict=True)}


def ranges_of(network):
    ranges = {}
    for name, values in activations(network).items():
        factor = network.range_factors.get(name, 1)
        ranges[name] = np.float32(min(values.min(), 0) * factor), np.float32(max(values.max(), 0) * factor)
    return ranges


class Reader(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self.samples = iter(samples)

    def get_next(self):
        return next(self.samples, None)


def quantize_onnx(network, path, form="qdq", **options):
    """`form` is "qdq", "operators" or "dynamic"."""
    source = path.with_suffix(".source.onnx")
    onnx.save(as_onnx(network), source)
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8, **options)
        return
    ranges = ranges_of(network)
    overrides = {
        tensor: [{"rmin": ranges[name][0], "rmax": ranges[name][1]}]
        for name in network.range_factors
        for tensor in (f"/{name}/output_0", onnx_tensor(network.step(name)))
    }
    if form == "operators":
        # Without VNNI, products of eight-bit codes can saturate.
        options |= {"quant_format": quantization.QuantFormat.QOperator, "reduce_range": True}
        options |= {"activation_type": quantization.QuantType.QUInt8}
    options = {"per_channel": True, "extra_options": {"TensorQuantOverrides": overrides}} | options
    quantization.quantize_static(source, path, Reader([{INPUT: network.images}]), **options)


class Schema:
    """The classes and enums of TFLite's schema or Circle's, by their names."""

    def __init__(self, suffix):
        self.suffix = suffix

    def __getattr__(self, name):
        if self.suffix == "tflite":
            return getattr(import_module("ai_edge_litert.schema_py_generated"), name)
        return getattr(getattr(import_module("circle_schema").circle, name.removesuffix("T")), name)

    def new(self, name, /, **fields):
        made = getattr(self, f"{name}T")()
        vars(made).update(fields)
        return made


def packed(model, suffix):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), {"tflite": b"TFL3", "circle": b"CIR0"}[suffix])
    return bytes(builder.Output())


def as_flatbuffer(network, suffix, ranges=None, *, form="static", takes_codes=False):
    """With `ranges` it is quantized: its weights alone if the `form` is "dynamic"."""
    writer = _FlatbufferWriter(Schema(suffix), ranges if form == "static" else None, rounds_weights=ranges is not None)
    shapes = {name: (1, *values.shape[2:], values.shape[1]) for name, values in activations(network).items()}
    converts = writer.ranges is not None and not takes_codes
    given = writer.activation(INPUT, shapes[INPUT], None if converts else INPUT)
    tensors = {INPUT: given}
    if converts:
        tensors[INPUT] = writer.activation("tfl.quantize", shapes[INPUT], INPUT)
        writer.operator("QUANTIZE", [given], tensors[INPUT])
    grid_of = {INPUT: INPUT}
    for step in network.steps:
        grid_of[step.name] = grid_of[step.inputs[0]] if step.operator == "pool" else step.name
        tensors[step.name] = writer.activation(flatbuffer_tensor(step), shapes[step.name], grid_of[step.name])
        writer.step(step, [tensors[name] for name in step.inputs], tensors[step.name])
    last = network.steps[-1]
    result = tensors[last.name]
    if converts:
        writer.tensors[result].name += "1"
        result = writer.activation(flatbuffer_tensor(last), shapes[last.name], None)
        writer.operator("DEQUANTIZE", [tensors[last.name]], result)
    return writer.model(given, result)


def flatbuffer_tensor(step):
    return f"{step.name}/{'Relu' if step.relu else 'output'}"


class _FlatbufferWriter:
    def __init__(self, schema, ranges, rounds_weights):
        self.schema = schema
        self.ranges = ranges
        self.rounds_weights = rounds_weights
        self.tensors = []
        self.buffers = [schema.new("Buffer")]
        self.operators = []
        self.codes = []

    def model(self, given, result):
        new = self.schema.new
        graph = new("SubGraph", tensors=self.tensors, inputs=[given], outputs=[result], operators=self.operators)
        codes = [new("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code, version=1) for code in self.codes]
        return new("Model", version=3, operatorCodes=codes, subgraphs=[graph], buffers=self.buffers)

    def activation(self, name, shape, grid):
        if self.ranges is None or grid is None:
            return self._tensor(name, shape, "float32")
        low, high = self.ranges[grid]
        scale = (high - low) / 255
        return self._tensor(name, shape, "int8", [scale], [round(-128 - low / scale)])

    def step(self, step, inputs, output):
        clamp = {"fusedActivationFunction": int(step.relu)}
        strides = {"strideW": step.stride, "strideH": step.stride}
        if step.weight is not None:
            inputs = [*inputs, *self._parameters(step, self.tensors[inputs[0]])]
        if step.operator == "mean":
            inputs = [*inputs, self._constant(f"{step.name}/axes", np.int32([1, 2]))]
        operator, options, fields = {
            "conv": ("CONV_2D", "Conv2DOptions", clamp | strides),
            "linear": ("FULLY_CONNECTED", "FullyConnectedOptions", clamp),
            "add": ("ADD", "AddOptions", clamp),
            "pool": ("MAX_POOL_2D", "Pool2DOptions", strides | {"filterWidth": 3, "filterHeight": 3}),
            "mean": ("MEAN", "ReducerOptions", {}),
        }[step.operator]
        node = self.operator(operator, inputs, output)
        node.builtinOptionsType = getattr(self.schema.BuiltinOptions, options)
        node.builtinOptions = self.schema.new(options, **fields)

    def operator(self, name, inputs, output):
        self.codes.append(getattr(self.schema.BuiltinOperator, name))
        self.operators.append(
            self.schema.new("Operator", opcodeIndex=len(self.codes) - 1, inputs=inputs, outputs=[output])
        )
        return self.operators[-1]

    def _parameters(self, step, source):
        weight = np.moveaxis(step.weight, 1, -1)
        names = f"{step.name}/weight", f"{step.name}/bias"
        if not self.rounds_weights:
            return self._constant(names[0], weight), self._constant(names[1], step.bias)
        peaks = np.abs(weight).reshape(len(weight), -1).max(axis=1)
        # A channel that is all but dead would give its bias a code beyond int32.
        scales = np.maximum(peaks, peaks.max() / 1000) / 127
        codes = np.rint((weight.T / scales).T).astype(np.int8)
        if self.ranges is None:
            return self._constant(names[0], codes, scales), self._constant(names[1], step.bias)
        bias_scales = scales * source.quantization.scale[0]
        bias_codes = np.rint(step.bias / bias_scales).astype(np.int32)
        return self._constant(names[0], codes, scales), self._constant(names[1], bias_codes, bias_scales)

    def _constant(self, name, values, scales=None):
        index = self._tensor(name, values.shape, values.dtype.name, scales, [0] * len(values))
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(self.schema.new("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))
        return index

    def _tensor(self, name, shape, dtype, scales=None, zero_points=None):
        tensor = self.schema.new("Tensor", name=name, shape=list(shape))
        tensor.type = getattr(self.schema.TensorType, dtype.upper())
        if scales is not None:
            tensor.quantization = self.schema.new("QuantizationParameters", scale=list(scales), zeroPoint=zero_points)
        self.tensors.append(tensor)
        return len(self.tensors) - 1

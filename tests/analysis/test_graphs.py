"""`diff` of two graph models: its figures against each runtime's own, and the layer that it blames."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType
from onnxruntime.quantization import qdq_loss_debug as debugger

import fewbits
from fewbits import diff
from fewbits._cli.gates import Gates
from tests.reference.statistics import statistics
from tests.support.graph_models import (
    FAULTS,
    FORMATS,
    INPUT,
    Schema,
    activations,
    as_flatbuffer,
    flatbuffer_tensor,
    onnx_tensor,
    packed,
    quantize_onnx,
    ranges_of,
    run_onnx,
    small_network,
    with_fault,
    write_pair,
)

NETWORK = small_network()
#: A format, and how the model is quantized.
STATIC = {
    "qdq": ("onnx", {}),
    "operators": ("onnx", {"form": "operators"}),
    "tflite": ("tflite", {}),
    "circle": ("circle", {}),
}
DYNAMIC = {"dynamic-onnx": ("onnx", {"form": "dynamic"}), "dynamic-tflite": ("tflite", {"form": "dynamic"})}


def report_on(folder, kind, original=NETWORK, quantized=None, **options):
    suffix, form = (STATIC | DYNAMIC)[kind]
    reference, actual, inputs = write_pair(folder, suffix, original, quantized, **form)
    return diff(reference, actual, inputs=inputs, **options)


def by_name(report):
    return {row["name"]: row for row in report.rows}


def worst(report):
    return max(report.rows, key=lambda row: row["effect"])


def sqnr(reference, actual):
    return 10 * np.log10(np.square(reference, dtype=float).sum() / np.square(reference - actual, dtype=float).sum())


def test_every_sqnr_is_that_of_onnxruntimes_debugger(tmp_path):
    *models, images = write_pair(tmp_path, "onnx", NETWORK)
    collected = []
    for model in models:
        debugger.modify_model_output_intermediate_tensors(model, tmp_path / "exposed.onnx")
        samples = [{INPUT: image[None]} for image in images]
        collected.append(debugger.collect_activations(str(tmp_path / "exposed.onnx"), samples))
    theirs = debugger.compute_activation_error(debugger.create_activation_matching(*reversed(collected)))
    their_weights = debugger.compute_weight_error(debugger.create_weight_matching(*models))

    rows = by_name(diff(*models, inputs=images))
    assert rows.keys() == theirs.keys()
    for name, row in rows.items():
        assert row["sqnr"] == pytest.approx(theirs[name]["xmodel_err"], abs=1e-3)
        if "Relu" in row["operator"]:
            # The debugger takes what the Relu cuts off for rounding.
            assert "rounding_sqnr" not in row and theirs[name]["qdq_err"] < 10
        elif row["operator"] != "MaxPool":
            assert row["rounding_sqnr"] == pytest.approx(theirs[name]["qdq_err"], abs=1e-3)
    weights = {row["weight"]: row["weight_sqnr"] for row in rows.values() if "weight" in row}
    assert len(weights) == len(NETWORK.layers)
    assert weights == pytest.approx({name: their_weights[name] for name in weights}, abs=1e-3)


def litert_tensors(path, inputs):
    """Each tensor's numbers on all the inputs, and its scale."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        str(path),
        experimental_preserve_all_tensors=True,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    )
    interpreter.allocate_tensors()
    values = {}
    scales = {}
    for image in inputs:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], image[None])
        interpreter.invoke()
        for detail in (detail for detail in interpreter.get_tensor_details() if "/" in detail["name"]):
            scale, zero_point = detail["quantization"]
            array = interpreter.get_tensor(detail["index"]).astype(np.float32)
            values.setdefault(detail["name"], []).append((array - zero_point) * np.float32(scale or 1))
            scales[detail["name"]] = scale
    return values, scales


def test_all_metrics_of_a_tflite_model_are_those_of_its_tensors_in_litert(tmp_path):
    reference, actual, inputs = write_pair(tmp_path, "tflite", NETWORK)
    originals, _ = litert_tensors(reference, inputs)
    rounded, scales = litert_tensors(actual, inputs)
    rows = by_name(diff(reference, actual, inputs=inputs))
    assert list(rows) == [INPUT, *map(flatbuffer_tensor, NETWORK.steps)]
    for name, row in list(rows.items())[1:]:
        pooled = statistics(np.array(originals[name]), np.array(rounded[name]))
        each = [statistics(*sample) for sample in zip(originals[name], rounded[name], strict=True)]
        scale = scales[name] or scales[f"{name}1"]
        expected = {key: pooled[key] for key in ("sqnr", "mse", "max_error", "cosine", "zeroed")}
        expected |= {key: np.mean([sample[key] for sample in each]) for key in ("mpeir", "tae")}
        expected |= {"srmse": np.sqrt(pooled["mse"]) / scale, "scale": scale, "samples": len(inputs)}
        assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_fake_quantized_circle_model_has_the_error_of_the_same_model_in_integers(tmp_path):
    faked = by_name(report_on(tmp_path, "circle"))
    real = by_name(report_on(tmp_path, "tflite"))
    assert faked.keys() == real.keys()
    for name, row in faked.items():
        # A few codes differ by one, which shows in a small tensor.
        assert row["sqnr"] == pytest.approx(real[name]["sqnr"], abs=0.2 if row["count"] > 1000 else 1.5)
        assert row["scale"] == real[name]["scale"]
        assert row.get("weight_sqnr") == real[name].get("weight_sqnr")


@pytest.mark.each_value
@pytest.mark.parametrize("layer", NETWORK.layers)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", STATIC)
def test_a_planted_fault_ranks_first_with_its_cause(tmp_path, kind, fault, layer):
    found = worst(report_on(tmp_path, kind, *with_fault(NETWORK, layer, fault)))
    assert (found["layer"], found["cause"]) == (layer, FAULTS[fault])


@pytest.mark.parametrize("kind", DYNAMIC)
def test_dynamic_quantization_is_blamed_for_its_weights_or_for_its_inputs_range(tmp_path, kind):
    found = worst(report_on(tmp_path, kind, *with_fault(NETWORK, "inner", "spoiled")))
    assert (found["layer"], found["cause"]) == ("inner", "weights")
    assert found["weight_sqnr"] == pytest.approx(0, abs=1)

    report = report_on(tmp_path, kind, *with_fault(NETWORK, "hidden", "outlier"))
    assert (worst(report)["layer"], worst(report)["cause"]) == ("head", "input range")
    assert not any("srmse" in row for row in report.rows)
    assert all(row["own_exact"] and row["effect"] == 0 for row in report.rows if row["layer"] in ("pool", "join"))


def test_an_outlier_leaves_a_fine_sqnr_in_the_layer_that_ruins_the_output(tmp_path):
    report = report_on(tmp_path, "qdq", *with_fault(NETWORK, "left", "outlier"))
    assert worst(report)["sqnr"] > 35 and worst(report)["own_sqnr"] > 35
    assert report.rows[-1]["sqnr"] < 20


@pytest.mark.parametrize("suffix", FORMATS)
def test_with_one_layer_changed_its_effect_is_the_outputs_whole_error(tmp_path, suffix):
    original, spoiled = with_fault(NETWORK, "inner", "spoiled")
    (tmp_path / "spoiled").mkdir()
    reference, _, inputs = write_pair(tmp_path, suffix, original)
    actual, _, _ = write_pair(tmp_path / "spoiled", suffix, spoiled)
    report = diff(reference, actual, inputs=inputs)
    [guilty] = [row for row in report.rows if not row["own_exact"]]
    before = activations(original)
    after = activations(spoiled)
    assert guilty["layer"] == "inner"
    assert guilty["own_sqnr"] == pytest.approx(sqnr(before["inner"], after["inner"]), abs=1e-3)
    assert -20 * np.log10(guilty["effect"]) == pytest.approx(sqnr(before["head"], after["head"]), abs=1e-3)
    assert {row["layer"] for row in report.rows if row["exact"]} == {"stem", "pool", "left", "right"}


@pytest.mark.parametrize("kind", STATIC)
def test_a_model_is_exact_against_itself(tmp_path, kind):
    suffix, form = STATIC[kind]
    *models, inputs = write_pair(tmp_path, suffix, NETWORK, **form)
    for model in models:
        report = diff(model, model, inputs=inputs[:2])
        assert all(row["exact"] and row["effect"] == 0 for row in report.rows) and not report.skipped
        assert "No error: everything compared is exact." in str(report)


def test_a_model_that_takes_and_gives_codes_is_fed_floats(tmp_path):
    expected = report_on(tmp_path, "tflite")
    (tmp_path / "codes.tflite").write_bytes(
        packed(as_flatbuffer(NETWORK, "tflite", ranges_of(NETWORK), takes_codes=True), "tflite")
    )
    report = diff(tmp_path / "float.tflite", tmp_path / "codes.tflite", inputs=NETWORK.inputs_for("tflite"))
    assert [row["sqnr"] for row in report.rows] == pytest.approx([row["sqnr"] for row in expected.rows], abs=0.1)


def test_a_tflite_model_is_compared_with_its_quantized_circle(tmp_path):
    expected = report_on(tmp_path, "circle")
    reference, _, inputs = write_pair(tmp_path, "tflite", NETWORK)
    report = diff(reference, tmp_path / "int8.circle", inputs=inputs)
    assert [row["sqnr"] for row in report.rows] == pytest.approx([row["sqnr"] for row in expected.rows], abs=0.01)


def test_a_range_that_only_one_late_sample_overflows_is_found(tmp_path):
    reference, actual, images = write_pair(tmp_path, "onnx", small_network(samples=60))
    images = images.copy()
    images[-3] *= 20
    report = diff(reference, actual, inputs=images, probes=2)
    assert (worst(report)["layer"], worst(report)["cause"]) == ("input", "clipping")
    assert {row["probes"] for row in report.rows} == {2, 4}
    # The one sample must not pass for a quarter of them.
    whole = diff(reference, actual, inputs=images, probes=60)
    assert worst(report)["effect"] == pytest.approx(worst(whole)["effect"], rel=0.1)
    low, high = ranges_of(small_network(samples=60))[INPUT]
    assert worst(whole)["clipped"] == pytest.approx(((images < low) | (images > high)).mean(), rel=0.01)


def test_the_figures_do_not_depend_on_the_threads(tmp_path):
    reports = []
    for threads in (1, 5):
        fewbits.set_num_threads(threads)
        reports.append(report_on(tmp_path, "qdq"))
    assert reports[0].rows == reports[1].rows


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed], ids=["stored", "compressed"])
def test_memory_does_not_grow_with_the_samples(tmp_path, save):
    large = replace(NETWORK, images=np.random.default_rng(0).standard_normal((4, 3, 64, 64), np.float32))
    reference, actual, images = write_pair(tmp_path, "onnx", large)
    peaks = []
    for copies in (2, 2, 40):
        save(tmp_path / "inputs.npz", image=np.tile(images, (copies, 1, 1, 1)))
        tracemalloc.start()
        diff(reference, actual, inputs=tmp_path / "inputs.npz", probes=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 10 * images.nbytes


def test_the_command_shows_the_layer_and_writes_every_form(tmp_path, capsys, monkeypatch):
    from fewbits._cli import run

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    _, _, images = write_pair(tmp_path, "onnx", *with_fault(NETWORK, "left", "clipped"))
    np.savez("data.npz", image=images)
    command = ["diff", "float.onnx", "int8.onnx", "--inputs", "data.npz"]
    files = ["-o", "r.json", "-o", "r.dot", "-o", "r.csv", "--srmse-output", "srmse.json"]
    assert run([*command, *files, "--min-sqnr", "20"]) == 1
    shown, failures = capsys.readouterr()
    assert "Most to blame: Conv+Relu in left, which alone moves the output by" in " ".join(shown.split())
    assert "  Conv+Relu: /left/Relu_output_0\n" in shown and len(shown.splitlines()) <= 23
    assert "below 20 dB: " in failures and "(Conv+Relu in left)" in failures

    report = fewbits.Report.load("r.json")
    assert [line.rstrip() for line in shown.splitlines()[:-1]] == str(report).splitlines()
    assert json.loads((tmp_path / "srmse.json").read_text())["error"] == [
        pytest.approx({row["name"]: row["srmse"] for row in report.rows})
    ]
    nodes = [node["name"] for node in report.graph["nodes"]]
    into_join = [nodes[source] for source, target in report.graph["edges"] if nodes[target] == "/join/Relu_output_0"]
    assert into_join == ["/inner/output_0", "/right/output_0"]
    [darkest] = [line for line in (tmp_path / "r.dot").read_text().splitlines() if "#800026" in line]
    assert "Conv+Relu in left" in darkest and "clipping" in darkest

    # What the quantizer fused away fails no gate.
    assert report.skipped and run([*command, "--min-sqnr", "-10"]) == 0
    assert run([*command, "--min-sqnr", "30", "--include", "stem"]) == 0
    shown = capsys.readouterr().out
    assert "Skipped on request" in shown and "Of the selected layers, most to blame" in shown


def test_the_cause_comes_from_the_samples_that_give_the_effect(tmp_path):
    """On the faint image the layer only rounds."""
    reference, actual, images = write_pair(tmp_path, "onnx", *with_fault(NETWORK, "inner", "clipped"))
    quiet = np.concatenate([images[:1] / 100, images])
    found = worst(diff(reference, actual, inputs=quiet, probes=1))
    assert (found["layer"], found["cause"]) == ("inner", "clipping")


def test_a_tflite_models_signature_names_its_inputs_and_outputs_and_other_signatures_fail_the_gate(tmp_path):
    schema = Schema("tflite")
    model = as_flatbuffer(NETWORK, "tflite")
    graph = model.subgraphs[0]
    model.subgraphs.append(graph)
    ports = {
        "inputs": [schema.new("TensorMap", name="pixels", tensorIndex=graph.inputs[0])],
        "outputs": [schema.new("TensorMap", name="scores", tensorIndex=graph.outputs[0])],
    }
    keys = ("serve", "train")
    model.signatureDefs = [
        schema.new("SignatureDef", signatureKey=key, subgraphIndex=index, **ports) for index, key in enumerate(keys)
    ]
    reference, actual, inputs = write_pair(tmp_path, "tflite", NETWORK)
    reference.write_bytes(packed(model, "tflite"))
    report = diff(reference, actual, inputs={"pixels": inputs}, include="scores")
    assert [row["name"] for row in report.rows] == ["head/output"] and "The output, scores, has" in str(report)
    assert [(entry["name"], entry["status"]) for entry in report.differences] == [("train", "not compared")]


def test_only_the_weights_of_fused_operators_are_compared_without_inputs(tmp_path):
    """A QGemm's scales run along the first axis, and a square weight does not show that."""
    square = NETWORK.changed("head", weight=np.resize(NETWORK.step("head").weight, (32, 32)), bias=np.ones(32, "f"))
    reference, actual, _ = write_pair(tmp_path, "onnx", square, form="operators")
    report = diff(reference, actual)
    assert len(report.rows) == 2 * len(NETWORK.layers)
    assert min(row["sqnr"] for row in report.rows) > 35


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_fused_operators_bias_is_that_of_the_same_model_in_qdq(tmp_path, per_channel):
    reference, fused, _ = write_pair(tmp_path, "onnx", NETWORK, form="operators", per_channel=per_channel)
    options = {"activation_type": QuantType.QUInt8, "reduce_range": True, "per_channel": per_channel}
    quantize_onnx(NETWORK, tmp_path / "qdq.onnx", **options)
    rows = by_name(diff(tmp_path / "qdq.onnx", fused))
    assert all(rows[f"{layer}.bias"]["exact"] for layer in NETWORK.layers)
    assert not list(Gates(20, None, None).failures(diff(reference, fused, exclude="activations"), are_dumps=False))


def test_a_bias_that_two_fused_operators_scale_differently_is_not_vouched_for(tmp_path):
    reference, fused, _ = write_pair(tmp_path, "onnx", NETWORK, form="operators")
    model = onnx.load(fused)
    [node] = [node for node in model.graph.node if "inner.bias_quantized" in node.input]
    node.input[-1] = "left.bias_quantized"
    onnx.save(model, fused)
    skipped = diff(reference, fused).skipped
    missing = [entry["name"] for entry in skipped if entry["reason"] == "only in the reference"]
    assert missing == ["inner.bias", "left.bias"]


def test_the_rows_of_fused_operators_hold_the_codes_that_onnxruntime_computes(tmp_path):
    reference, actual, images = write_pair(tmp_path, "onnx", NETWORK, form="operators")
    model = onnx.load(actual)
    stored = {proto.name: onnx.numpy_helper.to_array(proto) for proto in model.graph.initializer}
    [codes] = run_onnx(model, ["/left/output_0_quantized"], {INPUT: images})
    decoded = (codes.astype("f") - stored["/left/output_0_zero_point"]) * stored["/left/output_0_scale"]
    # The codes bear the convolution's name, and hold the Relu's values.
    row = by_name(diff(reference, actual, inputs=images))[onnx_tensor(NETWORK.step("left"))]
    assert row["sqnr"] == pytest.approx(sqnr(activations(NETWORK)["left"], decoded), abs=1e-3)

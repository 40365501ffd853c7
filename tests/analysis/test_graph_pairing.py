"""Pairing the tensors of graphs that a quantizer has renamed, fused or reshaped, and graphs of unusual kinds."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from fewbits import analyze, diff
from fewbits._cli.gates import Gates
from tests.support import gaussian
from tests.support.graph_models import (
    as_flatbuffer,
    onnx_model,
    packed,
    ranges_of,
    small_network,
    with_fault,
    write_pair,
)

NETWORK = small_network()
WEIGHT = gaussian(16, 16) / 4
ROWS = gaussian(6, 16, seed=1)
node = helper.make_node


def floats(name, shape=("batch", 16)):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def saved(path, nodes, constants, outputs=None):
    """A model from x to y."""
    weights = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    onnx.save(onnx_model(nodes, [floats("x")], outputs or [floats("y")], weights), path)
    return path


def rounded(source, result, scale="scale"):
    codes = f"{result}_codes"
    return [
        node("QuantizeLinear", [source, scale, "zero"], [codes]),
        node("DequantizeLinear", [codes, scale, "zero"], [result]),
    ]


def grid(scale):
    return {"scale": np.float32(scale), "zero": np.int8(0)}


def renumbered(path, seed):
    """Give every tensor a number for a name, and shuffle the nodes."""
    model = onnx.load(path)
    graph = model.graph
    rng = np.random.default_rng(seed)
    names = sorted({name for each in graph.node for name in (*each.input, *each.output) if name})
    numbers = {"": ""} | dict(zip(names, map(str, rng.permutation(len(names))), strict=True))
    for each in graph.node:
        each.name = ""
        each.input[:] = [numbers[name] for name in each.input]
        each.output[:] = [numbers[name] for name in each.output]
    for entry in (*graph.initializer, *graph.input, *graph.output):
        entry.name = numbers.get(entry.name, f"unused {entry.name}")
    shuffled = [graph.node[int(place)] for place in rng.permutation(len(graph.node))]
    onnx.save(onnx_model(shuffled, graph.input, graph.output, graph.initializer), path)
    return numbers


def figures(report):
    return {row["name"]: (row["sqnr"], row["effect"], row.get("weight_sqnr")) for row in report.rows}


def failures(report):
    return list(Gates(-100, None, None).failures(report, are_dumps=False))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["qdq", "operators", "dynamic"])
def test_numbers_that_name_other_tensors_on_each_side_mislead_nothing(tmp_path, form, seed):
    reference, actual, images = write_pair(tmp_path, "onnx", NETWORK, form=form)
    expected = figures(diff(reference, actual, inputs=images))
    numbers = renumbered(reference, seed)
    renumbered(actual, seed + 10)
    assert figures(diff(reference, actual, inputs=images)) == {numbers[name]: row for name, row in expected.items()}


@pytest.mark.parametrize("suffix", ["tflite", "circle"])
def test_a_flatbuffer_whose_tensors_all_have_one_name_is_paired(tmp_path, suffix):
    original, spoiled = with_fault(NETWORK, "right", "spoiled")
    reference, actual, inputs = write_pair(tmp_path, suffix, original, spoiled)
    expected = figures(diff(reference, actual, inputs=inputs))
    model = as_flatbuffer(spoiled, suffix, ranges_of(spoiled))
    for tensor in model.subgraphs[0].tensors:
        tensor.name = "tensor"
    actual.write_bytes(packed(model, suffix))
    assert figures(diff(reference, actual, inputs=inputs)) == expected


def test_what_was_fused_away_is_listed_with_the_row_that_holds_it(tmp_path):
    reference, actual, images = write_pair(tmp_path, "onnx", NETWORK)
    skipped = diff(reference, actual, inputs=images).skipped
    assert [entry["layer"] for entry in skipped] == [step.name for step in NETWORK.steps if step.relu]
    assert skipped[0] == {
        "name": "/stem/output_0",
        "reason": "no partner in the actual",
        "operator": "Conv",
        "layer": "stem",
        "into": "/stem/Relu_output_0",
    }


def test_a_bias_pairs_by_whether_it_went_into_the_product_or_into_the_next_operator(tmp_path):
    constants = {"onnx::MatMul_825": WEIGHT, "block.dense.bias": gaussian(16, seed=2)}
    nodes = [
        node("MatMul", ["x", "onnx::MatMul_825"], ["onnx::Add_3"], "MatMul_0"),
        node("Add", ["onnx::Add_3", "block.dense.bias"], ["4"], "Add_1"),
        node("Gelu", ["4"], ["y"], "Gelu_2", domain="com.microsoft"),
    ]
    reference = saved(tmp_path / "float.onnx", nodes, constants)
    constants = {"w": WEIGHT.round(2), "b": constants["block.dense.bias"]}
    into_product = [node("Gemm", ["x", "w", "b"], ["t"]), node("Gelu", ["t"], ["y"], domain="com.microsoft")]
    into_next = [node("MatMul", ["x", "w"], ["t"]), node("BiasGelu", ["t", "b"], ["y"], domain="com.microsoft")]
    for nodes, name, operator in ((into_product, "4", "MatMul+Add"), (into_next, "onnx::Add_3", "MatMul")):
        first, last = diff(reference, saved(tmp_path / "fused.onnx", nodes, constants), inputs=ROWS).rows
        assert (first["name"], first["operator"], first["actual_name"]) == (name, operator, "t")
        assert (first["layer"], first["weight"]) == ("block.dense", "onnx::MatMul_825")
        assert first["sqnr"] > 30 and last["layer"] == "after block.dense"


def test_a_weight_is_shown_with_its_operator_and_layer_without_inputs_too(tmp_path):
    nodes = [
        node("MatMul", ["x", "onnx::MatMul_825"], ["a"], "MatMul_0"),
        node("Add", ["a", "block.dense.bias"], ["b"], "Add_1"),
        node("Shape", ["val_7"], ["sizes"]),
        node("Reshape", ["val_7", "sizes"], ["turned"]),
        node("Gemm", ["b", "turned"], ["c"], "/layers/layers.3/out/Gemm"),
        node("MatMul", ["c", "head.weight"], ["d"]),
        node("MatMul", ["d", "12"], ["y"]),
    ]
    expected = {
        "onnx::MatMul_825": ("MatMul", "block.dense"),
        "head.weight": ("MatMul", "head"),
        "val_7": ("Gemm", "layers.3.out"),
        "12": ("MatMul", "operator 6"),
        "unread": (None, None),
    }
    constants = dict.fromkeys(expected, WEIGHT) | {"block.dense.bias": gaussian(16, seed=2)}
    reference = saved(tmp_path / "a.onnx", nodes, constants)
    changed = {"onnx::MatMul_825": WEIGHT.round(), "head.weight": WEIGHT.round(2)}
    compared = diff(reference, saved(tmp_path / "b.onnx", nodes, constants | changed), exclude="*.bias")
    for report in (compared, analyze(reference, ["int4", "int8"])):
        assert {row["name"]: (row.get("operator"), row.get("layer")) for row in report.rows} == expected
    assert [row["name"] for row in compared.rows] == list(expected)
    assert "\n  MatMul in block.dense\nhead.weight " in str(compared) and "in head" not in str(compared)
    assert "onnx::MatMul_825 (MatMul in block.dense)" in compared._repr_html_()

    del constants["val_7"]
    lacking = diff(reference, saved(tmp_path / "c.onnx", nodes, constants))
    assert "missing from the actual: val_7 (Gemm in layers.3.out)." in failures(lacking)[0]
    assert "Not compared: val_7 (Gemm in layers.3.out)." in " ".join(str(lacking).split())


def test_names_pair_what_the_graphs_cannot(tmp_path):
    product = node("MatMul", ["h", "w"], ["y"])
    reference = saved(tmp_path / "a.onnx", [node("Abs", ["x"], ["h"]), product], {"w": WEIGHT})
    nodes = [node("Neg", ["x"], ["n"]), node("Max", ["x", "n"], ["k"]), node("MatMul", ["k", "w"], ["y"])]
    actual = saved(tmp_path / "b.onnx", nodes, {"w": WEIGHT})
    assert [entry["name"] for entry in diff(reference, actual, inputs=ROWS).skipped] == ["h", "n", "k"]
    report = diff(reference, actual, inputs=ROWS, names={"h": "k"})
    assert [(row["name"], row["exact"]) for row in report.rows] == [("h", True), ("y", True)]
    with pytest.raises(ValueError, match=r"names gives 'w', but .*a\.onnx computes no such tensor"):
        diff(reference, actual, inputs=ROWS, names={"w": "k"})


def test_rounding_counts_only_for_the_reader_that_gets_the_rounded_form(tmp_path):
    def residual(source):
        return [node("MatMul", [source, "w"], ["branch"]), node("Add", ["x", "branch"], ["y"])]

    constants = {"w": WEIGHT / 100}
    reference = saved(tmp_path / "a.onnx", residual("x"), constants)
    actual = saved(tmp_path / "b.onnx", [*rounded("x", "coarse"), *residual("coarse")], constants | grid(0.5))
    rows = {row["name"]: row for row in diff(reference, actual, inputs=ROWS).rows}
    assert rows["x"]["sqnr"] < 20 < 50 < rows["y"]["sqnr"]
    assert -20 * np.log10(rows["x"]["effect"]) == pytest.approx(rows["y"]["sqnr"], abs=0.01)


def test_labels_are_compared_and_layers_are_ranked_by_the_scores_behind_them(tmp_path):
    labels = [helper.make_tensor_value_info("y", TensorProto.INT64, ["batch", 1])]
    product = node("MatMul", ["x", "w"], ["scores"])
    reference = saved(tmp_path / "a.onnx", [product, node("ArgMax", ["scores"], ["y"], axis=1)], {"w": WEIGHT}, labels)
    nodes = [product, *rounded("scores", "coarse"), node("ArgMax", ["coarse"], ["y"], axis=1)]
    actual = saved(tmp_path / "b.onnx", nodes, {"w": WEIGHT} | grid(3), labels)
    report = diff(reference, actual, inputs=ROWS)
    scores, label = report.rows
    assert -20 * np.log10(scores["effect"]) == pytest.approx(scores["sqnr"], abs=0.01) and scores["cause"] == "range"
    wrong = np.mean((ROWS @ WEIGHT).argmax(1) != (ROWS @ WEIGHT / 3).round().argmax(1))
    assert wrong > 0 and label["sqnr"] == pytest.approx(-10 * np.log10(wrong)) and "effect" not in label
    assert f"The output, y, differs in {wrong:.2%} of its values" in str(report) and not report.notes


def test_the_sample_with_the_most_error_is_probed_and_not_one_whose_output_is_near_zero(tmp_path):
    score = [floats("y", ("batch", 1))]
    rows = gaussian(200, 16, seed=3)
    rows[150] *= 30
    column = WEIGHT[:, :1]
    rows[20] -= (rows[20] @ column / (column.T @ column) * column.T)[0] * 0.9999
    reference = saved(tmp_path / "a.onnx", [node("MatMul", ["x", "w"], ["y"])], {"w": column}, score)
    nodes = [*rounded("x", "coarse"), node("MatMul", ["coarse", "w"], ["y"])]
    actual = saved(tmp_path / "b.onnx", nodes, {"w": column.round(2)} | grid(0.04), score)
    given, output = diff(reference, actual, inputs=rows, probes=2).rows
    assert given["cause"] == "clipping" and given["effect"] > 10 * output["effect"]


def test_a_relu_that_was_left_to_a_signed_range_is_the_cause(tmp_path):
    product = node("MatMul", ["x", "w"], ["h"])
    reference = saved(tmp_path / "a.onnx", [product, node("Relu", ["h"], ["y"])], {"w": WEIGHT})
    actual = saved(tmp_path / "b.onnx", [product, *rounded("h", "y")], {"w": WEIGHT} | grid(0.04))
    [row] = diff(reference, actual, inputs=ROWS).rows
    assert (row["operator"], row["cause"]) == ("MatMul+Relu", "lost Relu")


def test_an_overflow_of_float16_is_clipping_and_only_in_its_own_layer(tmp_path):
    first = node("MatMul", ["x", "v"], ["h"])
    constants = {"v": WEIGHT * 1e5, "w": WEIGHT / 1e5}
    reference = saved(tmp_path / "a.onnx", [first, node("MatMul", ["h", "w"], ["y"])], constants)
    nodes = [first, node("Cast", ["h"], ["half"], to=TensorProto.FLOAT16), node("Identity", ["half"], ["same"])]
    nodes += [node("Cast", ["same"], ["k"], to=TensorProto.FLOAT), node("MatMul", ["k", "w"], ["y"])]
    large, after = diff(reference, saved(tmp_path / "b.onnx", nodes, constants), inputs=ROWS).rows
    assert (large["effect"], large["cause"], after["effect"]) == (None, "clipping", 0)


def test_a_square_weight_that_was_transposed_by_mistake_has_a_low_sqnr(tmp_path):
    nodes = [node("MatMul", ["x", "v"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    reference = saved(tmp_path / "a.onnx", nodes, {"v": WEIGHT, "w": WEIGHT})
    actual = saved(tmp_path / "b.onnx", nodes, {"v": WEIGHT, "w": WEIGHT.T})
    assert diff(reference, actual, inputs=ROWS).rows[-1]["weight_sqnr"] < 0


def test_an_output_that_is_missing_or_changes_its_shape_fails_the_gate(tmp_path):
    outputs = [floats("y"), helper.make_tensor_value_info("found", TensorProto.INT64, [2, "count"])]
    product = node("MatMul", ["x", "w"], ["y"])
    reference = saved(tmp_path / "a.onnx", [product, node("NonZero", ["y"], ["found"])], {"w": WEIGHT}, outputs)
    nodes = [node("MatMul", ["x", "w"], ["t"]), *rounded("t", "y"), node("NonZero", ["y"], ["found"])]
    coarse = saved(tmp_path / "b.onnx", nodes, {"w": WEIGHT} | grid(2), outputs)
    [failure] = failures(diff(reference, coarse, inputs=ROWS))
    assert failure.startswith("found differs: this output has another shape in 6 samples")

    short = saved(tmp_path / "c.onnx", [product], {"w": WEIGHT})
    [failure] = failures(diff(reference, short, inputs=ROWS))
    assert failure.startswith("found differs: the actual lacks this output")
    assert not failures(diff(reference, short, inputs=ROWS, exclude="found"))


def test_a_layer_that_makes_the_output_nan_ranks_first(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Abs", ["h"], ["a"]), node("Add", ["a", "c"], ["b"])]
    nodes.append(node("Sqrt", ["b"], ["y"]))
    reference = saved(tmp_path / "a.onnx", nodes, {"w": WEIGHT, "c": np.float32(0.1)})
    actual = saved(tmp_path / "b.onnx", nodes, {"w": WEIGHT.round(1), "c": np.float32(-0.5)})
    report = diff(reference, actual, inputs=ROWS)
    assert [row["name"] for row in report.rows if row["effect"] is None] == ["b"]
    assert "Add in operator 2, which alone makes the output NaN or inf" in " ".join(str(report).split())
    for suffix in ("json", "dot", "html"):
        report.save(tmp_path / f"report.{suffix}")


def test_a_mask_of_infinities_is_no_error(tmp_path):
    mask = np.where(np.arange(16) < 12, 0, -np.inf).astype("f")
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "mask"], ["m"]), node("Softmax", ["m"], ["y"])]
    reference = saved(tmp_path / "a.onnx", nodes, {"w": WEIGHT, "mask": mask})
    actual = saved(tmp_path / "b.onnx", nodes, {"w": WEIGHT.round(1), "mask": mask})
    product, masked, output = diff(reference, actual, inputs=ROWS).rows
    assert masked["own_exact"] and -20 * np.log10(product["effect"]) == pytest.approx(output["sqnr"], abs=0.01)


def test_a_branch_reads_tensors_from_outside_it(tmp_path):
    def branch(operator):
        return helper.make_graph([node(operator, ["h", "x"], [operator])], operator, [], [floats(operator)])

    nodes = [
        node("MatMul", ["x", "w"], ["h"]),
        node("If", ["always"], ["y"], then_branch=branch("Add"), else_branch=branch("Sub")),
    ]
    reference = saved(tmp_path / "a.onnx", nodes, {"w": WEIGHT, "always": True})
    actual = saved(tmp_path / "b.onnx", nodes, {"w": WEIGHT.round(1), "always": True})
    product, output = diff(reference, actual, inputs=ROWS).rows
    assert -20 * np.log10(product["effect"]) == pytest.approx(output["sqnr"], abs=0.01)


def test_scales_that_were_moved_between_layers_are_pointed_out(tmp_path):
    nodes = [node("MatMul", ["x", "v"], ["h"]), node("MatMul", ["h", "w"], ["y"])]
    reference = saved(tmp_path / "a.onnx", nodes, {"v": WEIGHT, "w": WEIGHT})
    equalized = saved(tmp_path / "b.onnx", nodes, {"v": 3 * WEIGHT, "w": WEIGHT.round(2) / 3})
    plain = saved(tmp_path / "c.onnx", nodes, {"v": WEIGHT, "w": WEIGHT.round(2)})
    assert "equalization" in diff(reference, equalized, inputs=ROWS).notes[0]
    assert not diff(reference, plain, inputs=ROWS).notes


def torch_network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 8)
    return nn.Sequential(*layers).eval(), torch.randn(8, 4, 16)


@pytest.mark.slow
def test_a_model_that_tico_quantized_is_paired_though_no_name_is_the_same(tmp_path):
    import tico
    from tico.quantization import convert, prepare
    from tico.quantization.config.ptq import PTQConfig

    model, inputs = torch_network()
    expected = model(inputs).detach()
    tico.convert(model, (inputs[:1],)).save(str(tmp_path / "float.circle"))
    model = prepare(model, PTQConfig())
    model(inputs)
    model = convert(model)
    tico.convert(model, (inputs[:1],)).save(str(tmp_path / "int8.circle"))
    report = diff(tmp_path / "float.circle", tmp_path / "int8.circle", inputs=inputs)
    assert not report.skipped and min(row["sqnr"] for row in report.rows) > 30
    assert report.rows[-1]["sqnr"] == pytest.approx(diff(expected, model(inputs).detach()).rows[0]["sqnr"], abs=1)


@pytest.mark.slow
def test_a_model_that_torch_quantized_is_paired_across_its_casts(tmp_path):
    import torch
    from torch import nn
    from torch.ao import quantization

    model, inputs = torch_network()
    model = nn.Sequential(model[0], nn.ReLU(), model[4]).eval()
    inputs = inputs.reshape(-1, 16)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, inputs[:1], tmp_path / "float.onnx", dynamo=False)
        model = quantization.QuantWrapper(model)
        model.qconfig = quantization.get_default_qconfig()
        quantization.prepare(model, inplace=True)(inputs)
        torch.onnx.export(quantization.convert(model), inputs[:1], tmp_path / "int8.onnx", dynamo=False)
    report = diff(tmp_path / "float.onnx", tmp_path / "int8.onnx", inputs=inputs)
    assert [row["operator"] for row in report.rows] == ["input", "Gemm", "Relu", "Gemm"]
    assert not report.skipped and min(row["sqnr"] for row in report.rows) > 25

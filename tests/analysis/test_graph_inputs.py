"""The ways to give a graph model its inputs, and the inputs and models that are refused."""

import sys
from dataclasses import replace

import h5py
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from fewbits import diff
from fewbits._cli import run
from tests.support import gaussian
from tests.support.graph_models import (
    FORMATS,
    Schema,
    as_flatbuffer,
    as_onnx,
    onnx_model,
    packed,
    small_network,
    write_pair,
)

NETWORK = small_network(samples=12)
IMAGES = NETWORK.images
TAKES = r"The model takes image: float32 \[\?, 3, 12, 12\]\."
WEIGHT = gaussian(64, 64)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_pair(tmp_path_factory.mktemp("models"), "onnx", NETWORK)[:2]


@pytest.fixture(scope="module")
def expected(models):
    return diff(*models, inputs=IMAGES, probes=1).rows


def npz(path, save=np.savez, **arrays):
    save(path / "data.npz", **arrays)
    return path / "data.npz"


def npy(path, array):
    np.save(path / "data.npy", array)
    return path / "data.npy"


def folder_of(path, arrays):
    for number, array in enumerate(arrays):
        if number % 2:
            np.save(path / f"sample{number}.npy", array)
        else:
            np.savez(path / f"sample{number}.npz", image=array)
    (path / "._sample0.npy").write_bytes(b"what macOS leaves")
    (path / "README.txt").write_text("notes")
    return path


def hdf5(path, samples, is_raw=False):
    with h5py.File(path / "data.h5", "w") as file:
        group = file.create_group("value")
        if is_raw:
            group.attrs["rawData"] = "1"
        for number, arrays in enumerate(samples):
            for place, array in enumerate(arrays):
                group[f"{number}/{place}"] = np.frombuffer(array.tobytes(), np.uint8) if is_raw else array
    return path / "data.h5"


def in_one_buffer():
    buffer = np.empty_like(IMAGES[:1])
    for image in IMAGES:
        buffer[:] = image
        yield buffer


SAME_SAMPLES = {
    "npz": lambda path: npz(path, image=IMAGES),
    "compressed": lambda path: str(npz(path, np.savez_compressed, image=IMAGES)),
    "unnamed": lambda path: npz(path, arr_0=IMAGES),
    "stacked-batches": lambda path: npy(path, IMAGES[:, None]),
    "fortran": lambda path: npy(path, np.asfortranarray(IMAGES)),
    "big-endian": lambda path: npy(path, IMAGES.astype(">f4")),
    "folder": lambda path: folder_of(path, IMAGES[:, None]),
    "folder-without-batch": lambda path: folder_of(path, IMAGES),
    "folder-of-several": lambda path: folder_of(path, [IMAGES[:5], IMAGES[5:]]),
    "hdf5": lambda path: hdf5(path, IMAGES[:, None, None]),
    "raw-hdf5": lambda path: hdf5(path, IMAGES[:, None, None], is_raw=True),
    "mapping": lambda path: {"image": IMAGES},
    "strided": lambda path: np.repeat(IMAGES, 2, axis=0)[::2],
    "tensor": lambda path: torch.tensor(IMAGES, requires_grad=True),
    "mappings": lambda path: ({"image": image[None]} for image in IMAGES),
    "tuples": lambda path: [(image[None],) for image in IMAGES],
    "one-buffer": lambda path: in_one_buffer(),
}


@pytest.mark.parametrize("way", SAME_SAMPLES)
def test_every_way_to_give_the_samples_gives_one_report(tmp_path, models, expected, way):
    assert diff(*models, inputs=SAME_SAMPLES[way](tmp_path), probes=1).rows == expected


def test_an_iterables_batches_run_whole_and_may_differ_in_size(models, expected):
    rows = diff(*models, inputs=[IMAGES[:5], IMAGES[5:]]).rows
    assert {row["samples"] for row in rows} == {2}
    assert [row["sqnr"] for row in rows] == pytest.approx([row["sqnr"] for row in expected], abs=0.05)


def two_inputs(folder):
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 64]) for name in ("a", "b")]
    output = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", 64])
    nodes = [helper.make_node("MatMul", ["a", "w"], ["h"]), helper.make_node("Add", ["h", "b"], ["y"])]
    paths = folder / "float.onnx", folder / "rounded.onnx"
    for path, weight in zip(paths, (WEIGHT, WEIGHT.round(1)), strict=True):
        onnx.save(onnx_model(nodes, inputs, [output], [numpy_helper.from_array(weight, "w")]), path)
    return paths


def test_several_inputs_go_by_name_or_by_their_order(tmp_path):
    models = two_inputs(tmp_path)
    a = gaussian(3, 64, seed=1)
    b = gaussian(3, 64, seed=2) * 30
    (tmp_path / "named").mkdir()
    np.save(tmp_path / "named" / "a.npy", a)
    np.save(tmp_path / "named" / "b.npy", b)
    wanted = diff(a @ WEIGHT + b, a @ WEIGHT.round(1) + b).rows[0]["sqnr"]
    for inputs in (npz(tmp_path, b=b, a=a), tmp_path / "named", hdf5(tmp_path, zip(a, b, strict=True)), [(a, b)]):
        assert diff(*models, inputs=inputs).rows[-1]["sqnr"] == pytest.approx(wanted, abs=0.01)
    with pytest.raises(ValueError, match="unequal numbers of samples: 3 of a, 2 of b"):
        diff(*models, inputs={"a": a, "b": b[:2]})
    with pytest.raises(ValueError, match=r"lacks b\. The model takes a: float32 \[\?, 64\]; b: "):
        diff(*models, inputs={"a": a})
    with pytest.raises(ValueError, match="has 1 array without a name"):
        diff(*models, inputs=npy(tmp_path, a))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-200])
    return path


def text_in(path):
    path.write_text("some text")
    return path


REFUSED = {
    "name": (
        lambda path: npz(path, pixels=IMAGES),
        rf"data\.npz has pixels, which the model has no input for\. {TAKES}",
    ),
    "type": (lambda path: npy(path, IMAGES.astype(float)), rf"has float64 for image\. {TAKES}"),
    "shape": (lambda path: IMAGES.transpose(0, 2, 3, 1), rf"has the shape \[12, 12, 12, 3\] for image\. {TAKES}"),
    "rank": (lambda path: IMAGES.reshape(12, -1), r"has the shape \[12, 432\] for image"),
    "empty": (lambda path: IMAGES[:0], "has no values for image"),
    "no-sample": (lambda path: [], "the inputs hold no sample"),
    "nan": (lambda path: [IMAGES[:1], IMAGES[:1] * np.nan], "item 1 of inputs has NaN or infinity in image"),
    "bfloat16": (lambda path: torch.tensor(IMAGES).bfloat16(), rf"has bfloat16 for image\. {TAKES}"),
    "hdf5-count": (
        lambda path: hdf5(path, [[IMAGES, IMAGES]]),
        rf"value/0 in .* has 2 arrays without a name\. {TAKES}",
    ),
    "pickle": (lambda path: npy(path, np.array([IMAGES, None], object)), "pickled objects, which are never loaded"),
    "cut-npy": (lambda path: cut_short(npy(path, IMAGES)), "is cut short"),
    "cut-npz": (lambda path: cut_short(npz(path, image=IMAGES)), "is cut short"),
    "no-files": (lambda path: path, r"holds no \.npy or \.npz files"),
    "suffix": (lambda path: text_in(path / "data.csv"), r"inputs must be an \.npz"),
    "no-hdf5": (lambda path: text_in(path / "data.h5"), "damaged or not HDF5"),
    "raw-size": (lambda path: hdf5(path, [[IMAGES]], is_raw=True), "raw bytes, which do not make image: float32"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_wrong_inputs_are_refused_with_what_the_model_takes(tmp_path, models, fault):
    make, message = REFUSED[fault]
    with pytest.raises(ValueError, match=message):
        diff(*models, inputs=make(tmp_path))


def test_a_wrong_last_file_is_refused_before_any_sample_runs(tmp_path, models):
    calls = []
    with pytest.raises(ValueError, match=r"sample12\.npz has the shape"):
        diff(*models, inputs=folder_of(tmp_path, [*IMAGES, IMAGES[0, :2]]), progress=lambda *done: calls.append(done))
    assert not calls


@pytest.mark.parametrize("suffix", FORMATS)
def test_unrelated_models_are_refused(tmp_path, suffix):
    reference, other_weights, inputs = write_pair(tmp_path, suffix, NETWORK, small_network(seed=5))
    with pytest.raises(ValueError, match="are unrelated models: no layer has like weights"):
        diff(reference, other_weights, inputs=inputs)
    _, other_inputs, _ = write_pair(tmp_path, suffix, NETWORK, replace(NETWORK, images=IMAGES[..., :8]))
    with pytest.raises(ValueError, match=r"are unrelated models: one takes image: float32 \[.*12.*other image: .*8"):
        diff(reference, other_inputs, inputs=inputs)
    _, other_outputs, _ = write_pair(tmp_path, suffix, NETWORK, replace(NETWORK, steps=NETWORK.steps[:-1]))
    with pytest.raises(ValueError, match=r"are unrelated models: one gives .*12\], and the other .*32\]"):
        diff(reference, other_outputs, inputs=inputs)


@pytest.mark.parametrize(("domain", "operator"), [("", "Wiggle"), ("com.example", "Wiggle"), ("", "RandomNormalLike")])
def test_an_onnx_operator_that_cannot_be_run_or_repeated_is_named(tmp_path, models, domain, operator):
    model = onnx.load(models[0])
    relu = next(node for node in model.graph.node if node.op_type == "Relu")
    relu.op_type = operator
    relu.domain = domain
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    onnx.save(model, tmp_path / "odd.onnx")
    with pytest.raises(ValueError, match=rf"odd\.onnx.*{operator}"):
        diff(tmp_path / "odd.onnx", models[1], inputs=IMAGES)


@pytest.mark.parametrize("operator", ["Wiggle", "FlexErf"])
@pytest.mark.parametrize("suffix", ["tflite", "circle"])
def test_a_custom_operator_is_named(tmp_path, suffix, operator):
    model = as_flatbuffer(NETWORK, suffix)
    custom = Schema(suffix).BuiltinOperator.CUSTOM
    vars(model.operatorCodes[1]).update(builtinCode=custom, deprecatedBuiltinCode=custom, customCode=operator)
    path = tmp_path / f"odd.{suffix}"
    path.write_bytes(packed(model, suffix))
    with pytest.raises(ValueError, match=rf"cannot run .*odd\.{suffix}: .*{operator}"):
        diff(path, path, inputs=NETWORK.inputs_for(suffix))


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_damaged_model_is_refused_in_one_line(tmp_path, capsys, suffix):
    reference, actual, inputs = write_pair(tmp_path, suffix, NETWORK)
    content = actual.read_bytes()
    for damaged in (b"", b"some text, long enough", content[:40], content[: len(content) // 2]):
        actual.write_bytes(damaged)
        assert run(["diff", str(reference), str(actual), "--inputs", str(npy(tmp_path, inputs))]) == 2
        [line] = capsys.readouterr().err.splitlines()
        assert actual.name in line


def test_an_index_or_a_name_that_is_damaged_is_refused(tmp_path):
    for suffix in ("tflite", "circle"):
        model = as_flatbuffer(NETWORK, suffix)
        model.subgraphs[0].tensors[1].buffer = 1000
        (tmp_path / f"bad.{suffix}").write_bytes(packed(model, suffix))
    (tmp_path / "bad.onnx").write_bytes(as_onnx(NETWORK).SerializeToString().replace(b"/stem/Conv", b"/st\xffm/Conv"))
    for suffix in FORMATS:
        with pytest.raises(ValueError, match=rf"bad\.{suffix} is damaged"):
            diff(tmp_path / f"bad.{suffix}", tmp_path / f"bad.{suffix}", inputs=NETWORK.inputs_for(suffix))


def test_a_ruined_model_with_gains_folded_into_its_weights_is_not_unrelated(tmp_path):
    rng = np.random.default_rng(0)
    folded = replace(NETWORK, range_factors={"stem": 1e4})
    for step in map(NETWORK.step, NETWORK.layers):
        gains = np.float32(rng.permutation([1, *[0.01] * (len(step.weight) - 1)]))
        folded = folded.changed(step.name, weight=(step.weight.T * gains).T)
    reference, actual, inputs = write_pair(tmp_path, "onnx", NETWORK, folded)
    assert diff(reference, actual, inputs=inputs).rows[-1]["sqnr"] < 3


def with_external_data(folder, in_attribute=False):
    reference, actual = two_inputs(folder)
    model = onnx.load(actual)
    if in_attribute:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
    (folder / "model").mkdir()
    path = folder / "model" / "external.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin", convert_attribute=True)
    return reference, actual, path


@pytest.mark.parametrize("in_attribute", [False, True])
def test_external_data_is_read_from_the_models_folder_and_nowhere_else(tmp_path, in_attribute):
    reference, actual, path = with_external_data(tmp_path, in_attribute)
    inputs = {"a": WEIGHT[:2], "b": WEIGHT[:2]}
    assert diff(reference, path, inputs=inputs).rows[-1]["sqnr"] == pytest.approx(
        diff(reference, actual, inputs=inputs).rows[-1]["sqnr"]
    )

    outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    path.with_name("weights.bin").symlink_to(outside)
    for given in (inputs, None):
        with pytest.raises(ValueError, match=r"points outside its folder: weights\.bin is a link"):
            diff(reference, path, inputs=given)

    model = onnx.load(path, load_external_data=False)
    weight = model.graph.node[0].attribute[0].t if in_attribute else model.graph.initializer[0]
    for location in ("../weights.bin", str(outside)):
        weight.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match="points outside its folder"):
            diff(reference, path, inputs=inputs)


def test_a_model_and_its_data_may_both_be_links_as_in_the_hubs_cache(tmp_path):
    reference, _, path = with_external_data(tmp_path)
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert diff(reference, path, inputs={"a": WEIGHT[:2], "b": WEIGHT[:2]}).rows[0]["sqnr"] > 25


@pytest.mark.parametrize(
    ("suffix", "package"), [("onnx", "onnxruntime"), ("tflite", "ai_edge_litert"), ("circle", "circle_schema")]
)
def test_a_missing_extra_gets_the_line_that_installs_it(tmp_path, monkeypatch, capsys, suffix, package):
    monkeypatch.delitem(sys.modules, f"fewbits._engines.graphs.{suffix}_graph", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    path = str(text_in(tmp_path / f"model.{suffix}"))
    assert run(["diff", path, path, "--inputs", str(npy(tmp_path, IMAGES))]) == 2
    assert capsys.readouterr().err.endswith(f"pip install 'fewbits[{suffix}]'\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m.tflite m.tflite", "m.tflite is a TFLite model. Only diff reads those, by running two on --inputs"),
        ("a.onnx b.safetensors --inputs data.npy", "b.safetensors is none"),
        ("a.onnx b.onnx c.onnx --inputs data.npy", "one actual at a time"),
        ("a.onnx b.onnx --probes 4", "probes are for"),
        ("a.onnx b.onnx --inputs data.npy --probes 0", "at least 1"),
        ("a.tflite b.tflite --inputs data.npy", "a.tflite: No such file"),
    ],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.tflite").write_bytes(b"\x18\0\0\0TFL3" + bytes(64))
    assert run(["diff", *arguments.split()]) == 2
    assert message in capsys.readouterr().err

"""Whatever a parser is given, it answers or raises ValueError or OSError. Past a limit it refuses at once."""

import json
import re
import shutil
import struct
import tracemalloc
from contextlib import contextmanager, suppress

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from onnx import helper
from safetensors.numpy import save_file

from fewbits import Plan, Report, Scheme, analyze, export, plan
from fewbits._files import parse_json_object
from tests.checkpoints.test_foreign_files import write_gguf, write_onnx
from tests.support import ROOT, TINY_LLAMA, gaussian
from tests.support.language_models import CT

STORED = ROOT / "tests" / "stored"
FILES = ["x.safetensors", "x.npy", "x.npz", "z.npz", "x.gguf", "x.onnx", "x.pt"]
JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 2**70)
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["mxfp4", 0, 32]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, weight = tmp_path_factory.mktemp("samples"), gaussian(2, 32)
    codes = {"q.weight_packed": np.ones((2, 16), "u1"), "q.weight_scale": np.ones((2, 1), "u1")}
    save_file({"w": weight, **codes}, folder / "x.safetensors")
    np.save(folder / "x.npy", weight)
    np.savez(folder / "x.npz", w=weight)
    np.savez_compressed(folder / "z.npz", w=weight)
    write_gguf(
        folder / "x.gguf", {"w": (gguf.quantize(gaussian(16, 32), kind := gguf.GGMLQuantizationType.Q8_0), kind)}
    )
    node = helper.make_node("DequantizeLinear", ["q", "s"], ["w"], axis=0)
    write_onnx(folder / "x.onnx", {"q": np.ones((2, 32), "i1"), "s": np.float32([1, 2])}, [node])
    torch.save({"w": torch.from_numpy(weight)}, folder / "x.pt")
    return folder


@pytest.mark.parametrize("name", FILES)
def test_a_file_cut_anywhere_is_refused_by_name(folder, tmp_path, name):
    content = (folder / name).read_bytes()
    for length in range(0, len(content) - 8, 7):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(ValueError, match=name):
            analyze(tmp_path / name, "mxfp4")


@pytest.mark.parametrize("name", FILES)
@given(changes=st.lists(st.tuples(st.integers(-120, 320), st.integers(0, 255)), min_size=1, max_size=3))
@example(changes=[(-43, 129)])
def test_a_damaged_file_is_read_or_refused_by_name(folder, name, changes):
    content, path = bytearray((folder / name).read_bytes()), (folder / name).with_stem("damaged")
    for place, byte in changes:
        content[place % len(content)] = byte
    path.write_bytes(content)
    try:
        assert analyze(path, "mxfp4").rows
    except ValueError as error:
        assert path.name in str(error)


@given(
    st.lists(
        st.sampled_from(["mxfp4", "int4", ":", ",", "=", "block", "scale", "search", "row", "16", "²", "٣"])
        | st.text(max_size=3)
    )
)
def test_schemes(pieces):
    scheme = None
    with suppress(ValueError):
        scheme = Scheme("".join(pieces))
    if scheme is not None:
        assert Scheme(str(scheme)) == scheme


@contextmanager
def done_or_refused(subject, output=None):
    """A refusal names its subject and leaves nothing behind. A failed verification is no refusal."""
    before = output and set(output.parent.iterdir())
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        assert re.search(subject, str(error)), f"{error!r} does not name {subject}"
        assert not output or set(output.parent.iterdir()) == before
    else:
        assert not output or output.exists()


def spoiled(document, data):
    """With one value, anywhere in it, replaced or dropped."""
    parent, key = document, data.draw(st.sampled_from(list(document)))
    while isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 4)):
        parent = parent[key]
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
    parent[key] = data.draw(JUNK)
    if not data.draw(st.integers(0, 5)):
        del parent[key]
    return json.dumps(document)


@pytest.mark.quick_cases("analyze")
@pytest.mark.parametrize("name", ["analyze", "diff", "live"])
@given(data=st.data())
def test_reports(folder, name, data):
    (folder / "report.json").write_text(spoiled(json.loads((STORED / f"{name}-1.json").read_text()), data))
    report = chosen = None
    with done_or_refused("report.json"):
        report = Report.load(folder / "report.json")
    if report is None:
        return
    assert str(report) and report._repr_html_()
    for suffix in ("json", "csv", "dot", "html"):
        report.save(folder / f"again.{suffix}")
    with done_or_refused("report|scheme|bits"):
        chosen = plan(report, bits=6, target="gguf")
    if chosen is not None:
        chosen.save(folder / "plan.json")


@pytest.mark.slow
@given(data=st.data())
def test_plans(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("plan")
    (folder / "plan.json").write_text(spoiled(json.loads((STORED / "plan-1.json").read_text()), data))
    with done_or_refused(r"plan|\.weight", folder / "out"):
        loaded = Plan.load(folder / "plan.json")
        assert str(loaded)
        export(TINY_LLAMA, loaded, folder / "out", target=CT)


CONFIG_KEYS = "|".join(json.loads((TINY_LLAMA / "config.json").read_text()))


@pytest.mark.quick_cases("config.json-*-gguf")
@pytest.mark.parametrize(
    ("name", "subject", "target"),
    [
        *(("model.safetensors.index.json", r"index\.json", target) for target in (CT, "gguf")),
        *(("config.json", f"config|architecture|token|{CONFIG_KEYS}", target) for target in (CT, "gguf")),
        *(("tokenizer_config.json", "tokenizer", target) for target in (CT, "gguf")),
        *(("tokenizer.json", "tokenizer", target) for target in (CT, "gguf")),
    ],
)
@given(data=st.data())
def test_the_json_beside_a_model(tmp_path_factory, name, subject, target, data):
    source = shutil.copytree(TINY_LLAMA, tmp_path_factory.mktemp("model") / "source")
    index = {"metadata": {}, "weight_map": {"model.norm.weight": "model.safetensors"}}
    (source / name).write_text(spoiled(index if "index" in name else json.loads((source / name).read_text()), data))
    with done_or_refused(subject, source / "out"):
        export(source, "mxfp4", source / "out", target=target)
    shutil.rmtree(source)


@given(JUNK, st.integers(55, 70), st.sampled_from(['"]]\\\\"', '"\\"[[["', "0"]))
def test_nesting_is_counted_outside_strings(junk, depth, leaf):
    content = f'{{"junk": {json.dumps(junk)}, "deep": {"[" * depth}{leaf}{"]" * depth}}}'.encode()
    if depth < 64:
        assert parse_json_object(content, "x").keys() == {"junk", "deep"}
    else:
        with pytest.raises(ValueError, match="nested more than 64 deep"):
            parse_json_object(content, "x")


def safetensors_head(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("name", "head", "cause"),
    [
        ("x.safetensors", lambda: (10**9).to_bytes(8, "little") + b"{", "header of 1,000,000,000 bytes; the limit"),
        ("x.safetensors", lambda: (2**60).to_bytes(8, "little") + b"{", "its header promises"),
        (
            "x.safetensors",
            lambda: safetensors_head(b"{" + b'"data_offsets"' * 1_000_001),
            "1,000,001 tensors; the limit",
        ),
        ("x.safetensors", lambda: safetensors_head(b'{"a":[' + b"[]," * 6_000_000), "10,000,000 items"),
        ("x.safetensors", lambda: safetensors_head(b'{"a":' + b"[" * 1_000_000), "nested more than 64"),
        ("model.safetensors.index.json", lambda: b"{", "larger than 100 MB"),
        ("x.gguf", lambda: struct.pack("<4sIQQ", b"GGUF", 3, 2**40, 0), "tensors; the limit"),
        ("x.gguf", lambda: struct.pack("<4sIQQ", b"GGUF", 3, 1, 2**40), "keys; the limit"),
        ("x.gguf", lambda: struct.pack("<4sIQQQ", b"GGUF", 3, 1, 1, 10**9), "header of over"),
        ("x.gguf", lambda: struct.pack("<4sIQQQIIQ", b"GGUF", 3, 1, 1, 0, 9, 8, 2**40), "strings; the limit"),
    ],
)
def test_limits(tmp_path, name, head, cause):
    with (tmp_path / name).open("wb") as file:
        file.write(head())
        file.truncate(2**31)
    tracemalloc.start()
    with pytest.raises(ValueError, match=cause):
        analyze(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6

"""Every kind of source gives the same rows, and every kind of bad file names its cause."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file
from safetensors.torch import save_file as save_torch

from fewbits import analyze
from tests.support import gaussian, output_of

TENSORS = {"a.weight": gaussian(8, 64), "b/é": gaussian(3, 40, dtype=np.float16), "c": gaussian(5)}
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


def rows(source):
    return analyze(source, "mxfp4").rows


@pytest.fixture
def sharded(tmp_path):
    folder = tmp_path / "modèle [1]"
    folder.mkdir()
    weight_map = {name: SHARDS[name != "a.weight"] for name in TENSORS}
    for shard in SHARDS:
        save_file({name: TENSORS[name] for name in TENSORS if weight_map[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def test_files_and_folders(tmp_path):
    save_file(TENSORS, tmp_path / "model.safetensors", metadata={"format": "pt"})
    np.savez(tmp_path / "stored.npz", **TENSORS)
    np.savez_compressed(tmp_path / "compressed.npz", **TENSORS)
    shutil.copy(tmp_path / "model.safetensors", tmp_path / "no-suffix")
    for source in (tmp_path, *tmp_path.iterdir(), np.load(tmp_path / "stored.npz")):
        assert rows(source) == rows(TENSORS)


@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_npy_is_named_after_its_file(tmp_path, store):
    np.save(tmp_path / "a.weight.npy", store(TENSORS["a.weight"]))
    assert rows(tmp_path / "a.weight.npy") == rows(tmp_path) == rows(TENSORS)[:1]


def test_shards_with_and_without_their_index(sharded):
    save_file({"stray": gaussian(2, 32)}, sharded / "stray.safetensors")
    assert rows(sharded) == rows(sharded / INDEX) == rows(TENSORS)
    for name in (INDEX, "stray.safetensors"):
        (sharded / name).unlink()
    assert rows(sharded) == rows(TENSORS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_a_windows_editor(sharded, encoding):
    text = json.dumps(json.loads((sharded / INDEX).read_text()), indent=2, ensure_ascii=False)
    (sharded / INDEX).write_text(text, encoding=encoding, newline="\r\n")
    assert rows(sharded) == rows(TENSORS)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_missing_shard(sharded, has_index):
    (sharded / SHARDS[1]).unlink()
    if not has_index:
        (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=SHARDS[1]):
        rows(sharded)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {"a": "../x.safetensors"}}', "outside its folder"),
        ('{"weight_map": {"a": "/x.safetensors"}}', "outside its folder"),
        (json.dumps({"weight_map": {"z": SHARDS[0]}}), "holds z, but it does not"),
        ('{"weight_map": []}', "no weight_map"),
        ("{" + '"a": [' * 65, "nested more than 64 deep"),
        ("<html>Not found</html>", "web page"),
        ("version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_index(sharded, index, message):
    (sharded / INDEX).write_text(index)
    with pytest.raises(ValueError, match=message):
        rows(sharded)


def test_two_files_with_one_tensor_name(tmp_path):
    for name in ("one", "two"):
        save_file(TENSORS, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match=r"both one\.safetensors and two"):
        rows(tmp_path)


def test_the_config_tells_gpt2_and_a_broken_one_is_only_noted(tmp_path):
    save_file({"h.0.attn.c_proj.weight": gaussian(32, 32)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert rows(tmp_path)[0]["axis"] == 0
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not valid JSON" in analyze(tmp_path, "mxfp4").notes[0]


def test_narrow_floats_load_without_torch(tmp_path):
    dtypes = (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
    save_torch({str(dtype): torch.tensor([[1.5, -2]]).to(dtype) for dtype in dtypes}, tmp_path / "model.safetensors")
    program = f"""
import sys
from fewbits._checkpoints import open_source
print([tensor.read().widened().tolist() for tensor in open_source({str(tmp_path)!r}).tensors], "torch" in sys.modules)
"""
    assert output_of(program) == f"{[[[1.5, -2.0]]] * 3} False"


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_npy_does_not_record_narrow_types_so_we_ask(tmp_path, dtype):
    np.save(tmp_path / "w.npy", np.array([[1.5, -2]], dtype))
    with pytest.raises(ValueError, match=r"w\.npy .*Which type"):
        rows(tmp_path / "w.npy")


def test_pickled_objects_are_skipped_unread(tmp_path):
    np.savez(tmp_path / "x.npz", w=gaussian(2, 32), objects=np.array([[{}, {}]]))
    assert analyze(tmp_path / "x.npz", "mxfp4").skipped == [{"name": "objects", "reason": "not floating point"}]


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(16)


ENTRY = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (save(TENSORS)[:5], "cut short"),
        (save(TENSORS)[:50], "cut short"),
        (save(TENSORS)[:-1], r"ends after 2,\d\d\d bytes, but its header promises"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"GGUF" + bytes(40), "GGUF"),
        (b"just some text, and more of it", "not a safetensors"),
        (with_header({"w": ENTRY | {"shape": [3, 2]}}), "gives 16 bytes"),
        (with_header({"w": ENTRY | {"shape": [-2, -2]}}), "not a count"),
        (with_header({"w": ENTRY | {"dtype": "F33"}}), "unknown dtype F33"),
        (with_header({"w": ENTRY, "v": ENTRY}), "overlap"),
        (with_header({"w": 1}), "lacks a valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=rf"bad\.safetensors .*{message}"):
        rows(tmp_path / "bad.safetensors")


def test_a_tensor_that_the_index_omits_is_read(sharded):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a.weight": SHARDS[0], "c": SHARDS[1]}}))
    assert rows(sharded) == rows(TENSORS)


def test_only_the_index_can_decide_between_two_shards(sharded):
    save_file({"a.weight": TENSORS["a.weight"], "b/é": gaussian(3, 40, seed=1)}, sharded / SHARDS[0])
    assert rows(sharded) == rows(TENSORS)
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"a.weight": SHARDS[0], "c": SHARDS[1]}}))
    with pytest.raises(ValueError, match=f"b/é is in both {SHARDS[0]} and {SHARDS[1]}"):
        rows(sharded)


def test_a_model_comes_before_an_adapter_and_training_state(tmp_path):
    save_file({"a.lora_A.weight": gaussian(2, 64)}, tmp_path / "adapter_model.safetensors")
    torch.save({"step": torch.ones(2, 2)}, tmp_path / "optimizer.pt")
    assert [row["name"] for row in rows(tmp_path)] == ["a.lora_A.weight"]
    torch.save({name: torch.from_numpy(x) for name, x in TENSORS.items()}, tmp_path / "pytorch_model.bin")
    assert rows(tmp_path) == rows(TENSORS)

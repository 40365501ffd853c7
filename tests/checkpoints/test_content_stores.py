"""A model's folder may be nothing but links into a store that names files by their hashes."""

import hashlib

import pytest

from fewbits import export
from tests.support import TINY_LLAMA
from tests.support.model_folders import files_in

STORES = {
    "dvc": ".dvc/cache/files/md5/{start}/{rest}",
    "dvc-elsewhere": "f" * 32 + "/cache/{start}/{rest}",
    "git-annex": ".git/annex/objects/Xk/9q/MD5-s1--{start}{rest}/MD5-s1--{start}{rest}",
    "nix": "nix/store/zq{rest}-{name}",
    "nix-folders": "nix/store/zq{rest}-model/share/{name}",
    "bazel": "bazel/content_addressable/sha256/{start}{rest}/file",
}


def link(folder, name, target, content):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(content)
    (folder / name).symlink_to(target)


def linked_model(root, store):
    folder = root / "model"
    folder.mkdir()
    for name, content in (files_in(TINY_LLAMA) | {"LICENSE": b"MIT"}).items():
        digest = hashlib.md5(content).hexdigest()
        link(folder, name, root / STORES[store].format(start=digest[:2], rest=digest[2:], name=name), content)
    return folder


@pytest.mark.parametrize("store", STORES)
def test_links_into_the_weights_store_are_followed(tmp_path, store):
    source = linked_model(tmp_path, store)
    written = files_in(export(source, "int8", tmp_path / "out").path)
    assert written["tokenizer.json"] == (TINY_LLAMA / "tokenizer.json").read_bytes()
    assert written["LICENSE"] == b"MIT"
    assert export(source, "q8_0", tmp_path / "out.gguf").path.is_file()


@pytest.mark.parametrize(
    ("store", "target"),
    [
        ("dvc", ".dvc/config.local"),
        ("dvc", ".dvc/cache/files/md5/ab/token"),
        ("dvc", f"other/cache/ab/{'c' * 30}"),
        ("nix", f"nix/store/{'z' * 32}-settings/token"),
    ],
)
def test_a_link_to_anything_else_is_still_refused(tmp_path, store, target):
    source = linked_model(tmp_path, store)
    link(source, "vocab.txt", tmp_path / target, b"secret")
    with pytest.raises(ValueError, match=r"vocab\.txt is a link to"):
        export(source, "int8", tmp_path / "out")

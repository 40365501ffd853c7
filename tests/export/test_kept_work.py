"""What a cut-off run leaves behind: who can read it, and what becomes of it when it is damaged or does not fit."""

import errno
import os
import resource
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from fewbits import export
from fewbits._engines.transformers.scratch import Activations, Scratch
from tests.support.language_models import CT, random_model

OPTIONS = {"target": CT, "samples": 2, "seq_len": 16, "text": "auto"}
RESUME = ".out.fewbits-resume"
DAMAGES = {
    "zeroed in part": lambda path, old: path.write_bytes(old[: len(old) // 2] + bytes(8) + old[len(old) // 2 + 8 :]),
    "deleted": lambda path, old: path.unlink(),
    "empty": lambda path, old: path.write_bytes(b""),
    "cut": lambda path, old: path.write_bytes(old[:-3]),
}


def cut_off(source, folder, **options):
    """Before the last of two layers is calibrated."""

    def progress(done, total):
        if done == 1 and total == 2 and list(folder.glob(f"{RESUME}/calibration-*/layers/*")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(source, path=folder / "out", progress=progress, **OPTIONS | options)


def weights_of(written):
    return (written.path / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    return weights_of(export(source, path=tmp_path_factory.mktemp("unbroken") / "out", bits=5, **OPTIONS))


@pytest.fixture(scope="module")
def left_behind(source, tmp_path_factory):
    cut_off(source, folder := tmp_path_factory.mktemp("cut"), bits=5)
    return folder / RESUME


@pytest.fixture
def kept(left_behind, tmp_path):
    return shutil.copytree(left_behind, tmp_path / RESUME)


def test_only_its_owner_can_read_it(left_behind):
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (left_behind, *left_behind.rglob("*"))}
    assert len(modes) > 20 and set(modes.values()) == {0o700, 0o600}


@pytest.mark.quick_cases("*.npz-cut", "own_text-*")
@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *(("calibration-*/layers/*.npz", damage) for damage in DAMAGES),
        ("calibration-*/layers/snapshot*", "zeroed in part"),
        ("calibration-*/layers/*.json", "cut"),
        ("analysis-*/gradients/*.npz", "deleted"),
        ("own_text-*/*/*.npy", "zeroed in part"),
        ("analysis-*/*/analysis.json", "empty"),
    ],
)
def test_what_is_damaged_is_made_again_and_the_rest_is_used(source, unbroken, kept, tmp_path, pattern, damage):
    path = min(kept.glob(pattern))
    DAMAGES[damage](path, path.read_bytes())
    written = export(source, path=tmp_path / "out", bits=5, **OPTIONS)
    notes = " ".join(written.notes)
    assert weights_of(written) == unbroken and notes.count("damaged") == 1 and notes.count("Resuming") >= 2


@pytest.mark.slow
def test_without_their_checksums_files_are_not_used(source, unbroken, kept, tmp_path):
    for path in kept.glob("*/*/*"):
        DAMAGES["deleted" if path.name == "checksums.json" else "zeroed in part"](path, path.read_bytes())
    assert weights_of(export(source, path=tmp_path / "out", bits=5, **OPTIONS)) == unbroken


@pytest.mark.slow
def test_it_outlasts_a_run_with_a_mistaken_option_and_a_move_of_the_model(source, unbroken, kept, tmp_path):
    cut_off(source, tmp_path, bits=5, seed=1)
    written = export(shutil.copytree(source, tmp_path / "moved"), path=tmp_path / "out", bits=5, **OPTIONS)
    assert weights_of(written) == unbroken and " ".join(written.notes).count("Resuming") == 3 and not kept.exists()


@contextmanager
def no_file_over(size):
    """Python ignores the signal, so a write fails as on a full disk."""
    earlier = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, earlier[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, earlier)


def test_a_full_disk_is_named_and_the_run_goes_on_afterwards(source, unbroken, kept, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left on device") as caught:
        patch.setattr(os, "fsync", full)
        export(source, path=tmp_path / "out", bits=5, **OPTIONS)
    assert Path(caught.value.filename).is_relative_to(kept) and "Finished work is kept" in caught.value.__notes__[0]
    written = export(source, path=tmp_path / "out", bits=5, **OPTIONS)
    assert weights_of(written) == unbroken and "damaged" not in " ".join(written.notes)


def test_a_full_disk_is_named_when_activations_spill(tmp_path):
    with pytest.raises(OSError, match="File too large") as caught, no_file_over(100):
        Activations(Scratch(0, tmp_path))[0] = torch.ones(100)
    assert caught.value.filename == str(tmp_path)

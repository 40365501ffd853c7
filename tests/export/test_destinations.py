"""What writing does to that which stands at the destination."""

import errno
import json
import os
import stat
import threading
from pathlib import Path

import pytest

from fewbits import Plan, analyze, export, plan
from fewbits._cli import run
from fewbits._targets import contents
from tests.support import TINY_LLAMA, gaussian
from tests.support.language_models import edited_llama


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("name", ["report.json", "report.csv"])
def test_a_replaced_file_keeps_its_permissions(tmp_path, name):
    report = analyze({"w": gaussian(2, 32)}, "mxfp4")
    report.save(path := tmp_path / name)
    path.chmod(0o640)
    report.save(path)
    assert mode_of(path) == 0o640


def test_the_current_folder_is_filled_and_stays_what_it_was(tmp_path, monkeypatch, capsys):
    (folder := tmp_path / "out").mkdir(0o750)
    monkeypatch.chdir(folder)
    assert run(["quantize", str(TINY_LLAMA), "-f", "mxfp4", "-o", "."]) == 0
    assert "config.json" in os.listdir() and mode_of(folder) == 0o750 and os.listdir(tmp_path) == ["out"]
    assert "Wrote out:" in capsys.readouterr().out


def test_a_folder_is_filled_wholly_or_not_at_all(tmp_path, monkeypatch):
    def rename(path, place, original=Path.rename):
        if path.name == "config.json":
            raise KeyboardInterrupt
        return original(path, place)

    (folder := tmp_path / "out").mkdir()
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        export(TINY_LLAMA, "mxfp4", folder)
    assert list(tmp_path.rglob("*")) == [folder]


@pytest.mark.parametrize("output", ["m", "m/", ".", "m/model.safetensors", "link"])
def test_no_error_advises_removing_the_source(tmp_path, monkeypatch, capsys, output):
    (tmp_path / "link").symlink_to(edited_llama(tmp_path / "m"))
    monkeypatch.chdir(tmp_path)
    assert run(["quantize", "m", "-f", "mxfp4", "-o", output]) == 2
    error = capsys.readouterr().err
    assert "the input m" in error and "emove" not in error


def test_a_second_run_leaves_a_running_ones_files_alone(tmp_path):
    refused = []

    def start_another(done, total):
        if list(tmp_path.glob(".*.partial")):
            with pytest.raises(FileExistsError, match="another run is writing"):
                export(TINY_LLAMA, "int4", tmp_path / "out.gguf")
            refused.append(done)

    assert export(TINY_LLAMA, "mxfp4", tmp_path / "out.gguf", progress=start_another).path.exists() and refused


def test_a_plan_whose_version_became_a_float_is_read_and_replaced(tmp_path):
    (chosen := plan(analyze(TINY_LLAMA, ["mxfp4", "int8"]), bits=6)).save(path := tmp_path / "plan.json")
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document | {"version": 1.0}))
    assert Plan.load(path).schemes == chosen.schemes
    path.write_text(json.dumps(document | {"version": 1.5}))
    with pytest.raises(ValueError, match="lacks a version"):
        Plan.load(path)


def test_csv_spells_out_control_characters(tmp_path):
    analyze({"a\x1b[2J\nb": gaussian(2, 32), "\t=1": gaussian(2, 32)}, "mxfp4").save(path := tmp_path / "report.csv")
    assert sorted(line.split(",")[0] for line in path.read_text().splitlines()[1:]) == ["\\t=1", "a\\x1b[2J\\nb"]


def test_a_write_that_fails_on_its_way_to_the_disk_fails_the_export(tmp_path, monkeypatch):
    """The system tells only the first flush, which runs beside the writing."""
    has_failed = threading.Event()

    def fsync(descriptor):
        if not has_failed.is_set():
            has_failed.set()
            raise OSError(errno.EIO, "Input/output error")

    def slow_write(*arguments):
        assert has_failed.wait(60)
        return write(*arguments)

    write = contents.write
    monkeypatch.setattr(contents, "write", slow_write)
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="Input/output error"):
        export({"a.weight": gaussian(8, 64)}, "mxfp4", tmp_path / "out", target="compressed-tensors")
    assert not list(tmp_path.iterdir())

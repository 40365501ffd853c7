"""A report or plan replaces an earlier one, and never an input or a model's file."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fewbits import Plan, Report, analyze
from fewbits._cli import run
from tests.support import TINY_LLAMA, gaussian, write_dump
from tests.support.model_folders import SIDE_FILES, files_in, write_files

CACHE = "cache/models--org--tiny"
COMMANDS = [
    "analyze m -f mxfp4 -o",
    "diff m m -o",
    "diff m m --mse-output",
    "show report.json -o",
    "plan report.json --bits 5 -o",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files(shutil.copytree(TINY_LLAMA, tmp_path / "m"), SIDE_FILES)
    shutil.copytree("m", "other")
    analyze("m", "mxfp4").save("report.json")
    write_files(tmp_path, {f"{CACHE}/blobs/abc": b"{}", "text.csv": b"some text", "elsewhere.json": b"{}"})
    Path("m/linked.json").symlink_to("../elsewhere.json")
    Path("soft.html").symlink_to("m/config.json")
    Path("cached.json").symlink_to(f"{CACHE}/blobs/abc")
    os.link("m/tokenizer.json", "hard.json")
    shutil.copy("m/model.safetensors", "weights.json")


def assert_refused(command, capsys):
    before = files_in(Path())
    assert run(command.split()) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and "Name another file" in err and files_in(Path()) == before


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_replaces_a_models_file(command, capsys):
    ours = "m/config.json", "m/normalizer.json", "m/1_Pooling/config.json", "m/model.safetensors.index.json"
    linked = "soft.html", "hard.json", "elsewhere.json", "cached.json"
    for output in (*ours, *linked, "other/tokenizer.json", "other/normalizer.json", "weights.json"):
        assert_refused(f"{command} {output}", capsys)


@pytest.mark.parametrize(
    "command",
    [
        "plan report.json --bits 5 -o m/model.safetensors",
        "plan report.json --bits 5 -o m/modeling_custom.py",
        "plan report.json --bits 5 -o ./report.json",
        "show report.json -o m/../report.json",
        "analyze m --text text.csv -o text.csv",
        "diff m m --text text.csv --tae-output text.csv",
        "diff a.npy b.npy --mpeir-output b.npy",
        "diff dump dump -o dump/tensors.json",
        "diff dump dump --srmse-output dump/scales.txt",
    ],
)
def test_no_command_replaces_its_input(command, capsys):
    np.save("a.npy", gaussian(4)), np.save("b.npy", gaussian(4))
    write_dump(Path("dump"), [{"x": gaussian(4)}], scales={"x": 1})
    assert_refused(command, capsys)


@pytest.mark.parametrize("output", ["m/config.json", "hard.json", "other/tokenizer_config.json", "weights.json"])
def test_save_refuses_too(output):
    before = Path(output).read_bytes()
    for result in (Report.load("report.json"), Plan(schemes={}, source="m")):
        with pytest.raises(ValueError, match="Name another file"):
            result.save(output)
    assert Path(output).read_bytes() == before


@pytest.mark.parametrize("output", ["out.json", "m/out.json"])
def test_an_earlier_output_is_replaced(output):
    Path(output).touch()
    for command in COMMANDS * 2:
        assert run([*command.split(), output]) == 0
    for encoding in ("utf-8", "utf-16"):
        Path(output).write_text(json.dumps({"version": 1, "tensors": []}, indent=4), encoding=encoding)
        assert run([*COMMANDS[-1].split(), output]) == 0 and Plan.load(output).schemes
    assert [run(["show", "report.json", "-o", "m/page.html", "-o", "text.csv"]) for _ in range(2)] == [0, 0]

"""A calibration that is cut off goes on from its finished work, and writes what an unbroken one does."""

import os
import signal

import pytest

from fewbits import export
from fewbits._calibration.loop import Calibration
from fewbits._cli import run
from tests.support import TINY_LLAMA, run_python
from tests.support.families import save_family
from tests.support.language_models import CT, edited_llama

OPTIONS = {"target": CT, "samples": 4, "seq_len": 32}


class Cut:
    """A progress callback that interrupts at the given call."""

    def __init__(self, at=None):
        self.at, self.calls = at, []

    def __call__(self, done, total):
        self.calls.append((done, total))
        if len(self.calls) == self.at or (done, total) == self.at:
            raise KeyboardInterrupt


def weights_of(written):
    return (written.path / "model.safetensors").read_bytes()


@pytest.mark.quick_cases("llama")
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_cut_at_any_stage_it_writes_the_same_bytes(tmp_path, name):
    source, whole = save_family(tmp_path / "source", name, num_hidden_layers=3), Cut()
    expected = weights_of(export(source, "nvfp4", tmp_path / "whole", text="auto", progress=whole, **OPTIONS))
    # In the backward pass, in calibration's last layer, and in the score.
    for number, at in enumerate([(9, 12), (2, 3), (4, 6)]):
        with pytest.raises(KeyboardInterrupt) as cut:
            export(source, "nvfp4", tmp_path / f"{number}", text="auto", progress=Cut(at), **OPTIONS)
        assert f".{number}.fewbits-resume" in cut.value.__notes__[0] and not (tmp_path / f"{number}").exists()
        written = export(source, "nvfp4", tmp_path / f"{number}", text="auto", progress=(rest := Cut()), **OPTIONS)
        assert weights_of(written) == expected and "Resuming the calibration" in " ".join(written.notes)
        assert (9, 32) in whole.calls and not {(9, 32), (3, 12)} & set(rest.calls)
        assert ((1, 3) in rest.calls) == (at == (9, 12))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.quick_cases("weights")
@pytest.mark.parametrize("change", ["scheme", "seed", "effort", "text", "weights"])
def test_changed_inputs_start_afresh(tmp_path, text, change):
    source, copy = edited_llama(tmp_path / "source"), tmp_path / "text.txt"
    copy.write_bytes(text.read_bytes())
    with pytest.raises(KeyboardInterrupt):
        export(source, "mxfp4", tmp_path / "out", text=copy, progress=Cut((2, 3)), **OPTIONS)
    if change == "text":
        copy.write_bytes(text.read_bytes()[500:])
    elif change == "weights":
        other = edited_llama(tmp_path / "other", lambda weights: weights["model.layers.0.mlp.up_proj.weight"].mul_(2))
        before = (path := source / "model.safetensors").stat()
        path.write_bytes((other / "model.safetensors").read_bytes())
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert path.stat().st_size == before.st_size
    scheme, options = "int4" if change == "scheme" else "mxfp4", {"seed": {"seed": 1}, "effort": {"effort": "fast"}}
    second, fresh = (
        export(source, scheme, tmp_path / name, text=copy, **OPTIONS, **options.get(change, {}))
        for name in ("out", "new")
    )
    assert weights_of(second) == weights_of(fresh) and "starts afresh" in " ".join(second.notes)


@pytest.mark.slow
def test_only_work_that_is_resumed_lowers_the_disk_that_is_needed(tmp_path, text, other_text, monkeypatch):
    def run_to(name, scheme="mxfp4", text=text, **options):
        export(TINY_LLAMA, scheme, tmp_path / name, text=text, effort="fast", **OPTIONS, **options)

    def disk_needed(name, **options):
        def stop(needs, *others):
            raise InterruptedError(needs.disk)

        with monkeypatch.context() as patch, pytest.raises(InterruptedError) as stopped:
            patch.setattr("fewbits._engines.transformers.opening.activation_budget", stop)
            run_to(name, **options)
        return stopped.value.args[0]

    with pytest.raises(KeyboardInterrupt):
        run_to("out", progress=Cut((2, 3)))
    kept = sum(path.stat().st_size for path in (tmp_path / ".out.fewbits-resume").rglob("*") if path.is_file())
    assert kept and disk_needed("out") == pytest.approx(disk_needed("new") - kept)
    for change in ({"scheme": "int4"}, {"text": other_text}, {"seed": 1}):
        assert disk_needed("out", **change) == disk_needed("new", **change)


def test_a_budgets_analysis_is_kept_too(tmp_path, text, monkeypatch, capsys):
    command = ["quantize", str(TINY_LLAMA), "--bits", "5", "--target", CT, "-o", str(tmp_path / "out")]
    command += ["--text", str(text), "--samples", "4", "--seq-len", "32"]
    with monkeypatch.context() as patch:
        patch.setattr(Calibration, "run", Cut(1))
        assert run(command) == 130 and "Finished work is kept in" in capsys.readouterr().err
    monkeypatch.setattr("fewbits._engines.transformers.sensitivity.predicted_kl", None)
    assert run(command) == 0 and "Resuming the analysis" in capsys.readouterr().err


SIGNALLED = """
import os
from fewbits._calibration.loop import Calibration
from fewbits._cli import main

def layer(self, layer, *flows, original=Calibration._layer):
    if layer.number == 2:
        os.kill(os.getpid(), {number})
    return original(self, layer, *flows)

Calibration._layer = layer
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_after_a_signal_the_same_command_goes_on(tmp_path, text, capsys, number):
    command = ["quantize", str(TINY_LLAMA), "-f", "mxfp4", "--target", CT, "--effort", "fast"]
    command += ["--text", str(text), "--samples", "4", "--seq-len", "32", "-o"]
    done = run_python("-c", SIGNALLED.format(number=int(number)), *command, tmp_path / "out")
    assert done.returncode in (128 + number, -number) and ".out.fewbits-resume" in done.stderr
    assert run([*command, str(tmp_path / "out")]) == run([*command, str(tmp_path / "whole")]) == 0
    assert capsys.readouterr().err.count("Resuming the calibration") == 1
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "whole")}) == 1


def test_two_runs_do_not_share_a_folder(tmp_path, text):
    def start_another(done, total):
        with pytest.raises(FileExistsError, match="another run is writing"):
            export(TINY_LLAMA, "int4", tmp_path / "out", text=text, **OPTIONS)

    assert export(TINY_LLAMA, "mxfp4", tmp_path / "out", text=text, effort="fast", progress=start_another, **OPTIONS).kl

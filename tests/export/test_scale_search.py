"""An export searches for the scales of mxfp4, nvfp4 and int4, unless it is told another rule."""

import numpy as np
import pytest

from fewbits import Plan, Scheme, diff, export, fake_quantize, measure
from tests.support import TINY_LLAMA, gaussian

WEIGHTS = {"a.weight": gaussian(64, 128)}
PLAIN_RULES = [(name, Scheme(name).scale) for name in ("mxfp4", "nvfp4", "int4")]


def weights_of(request, path, **options):
    return (export(WEIGHTS, request, path, **options).path / "model.safetensors").read_bytes()


def saved_and_loaded(spelling, path):
    Plan(schemes={"a.weight": spelling}).save(path)
    return Plan.load(path)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4"])
def test_every_way_to_ask_searches(tmp_path, name):
    searched = weights_of(f"{name}:scale=search", tmp_path / "searched")
    assert diff(WEIGHTS, tmp_path / "searched").rows[0]["sqnr"] > measure(WEIGHTS["a.weight"], name).sqnr + 0.1
    for number, request in enumerate([name, Scheme(name), saved_and_loaded(name, tmp_path / "plan.json")]):
        assert weights_of(request, tmp_path / str(number)) == searched
    assert weights_of("int8", tmp_path / "pinned", tensor_types={"a": name}) == searched


@pytest.mark.parametrize(("name", "rule"), PLAIN_RULES)
def test_a_named_rule_is_kept_in_the_plan_and_the_recipe(tmp_path, name, rule):
    spelling = f"{name}:scale={rule}"
    plain = weights_of(spelling, tmp_path / "plain")
    assert plain != weights_of(name, tmp_path / "searched")
    assert plain == weights_of(saved_and_loaded(spelling, tmp_path / "plan.json"), tmp_path / "planned")
    assert f"-f {spelling} " in (tmp_path / "plain" / "README.md").read_text()


@pytest.mark.parametrize(("name", "rule"), PLAIN_RULES)
def test_a_scheme_that_names_a_rule_means_what_its_string_does(tmp_path, name, rule):
    plain = weights_of(f"{name}:scale={rule}", tmp_path / "plain")
    scheme = Scheme(name, scale=rule)
    requests = [scheme, Scheme(scheme), Scheme(f"{name}:scale={rule}"), saved_and_loaded(scheme, tmp_path / "p.json")]
    for number, request in enumerate(requests):
        assert weights_of(request, tmp_path / str(number)) == plain


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_a_scheme_that_names_a_rule_is_not_taken_for_ggmls_type(tmp_path, name):
    def file_of(request, folder):
        (tmp_path / folder).mkdir()
        return export(TINY_LLAMA, request, tmp_path / folder / "out.gguf").path.read_bytes()

    from_scheme = file_of(Scheme(name, scale="absmax"), "scheme")
    assert from_scheme == file_of(f"{name}:scale=absmax", "string")
    assert from_scheme != file_of(name, "searched")


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4:scale_fits=bfloat16"])
def test_weights_that_are_already_rounded_stay_as_they_are(tmp_path, name):
    rounded = {"a.weight": np.asarray(fake_quantize(WEIGHTS["a.weight"], name))}
    (row,) = diff(rounded, export(rounded, name, tmp_path / "out").path).rows
    # The file has the reciprocal of nvfp4's tensor scale, which may cost a float32's last bit.
    assert row["exact"] or row["sqnr"] > 130

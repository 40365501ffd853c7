"""Every family's export to compressed-tensors, judged by a plain `from_pretrained`."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import fewbits
from fewbits import Plan, export
from fewbits._architectures import meta_model
from fewbits._checkpoints import open_source
from fewbits._cli import run
from fewbits._targets.compressed_tensors.layout import CompressedTensorsLayout
from tests.support.families import FAMILIES, WITH_RECORDS, WITHOUT_RECORDS, load_family, logits_of, save_family
from tests.support.language_models import CT, edited_llama
from tests.support.runtimes import TRANSFORMERS, runs_in

MIXTURES = [name for name in FAMILIES if re.search("moe|mixtral|llama4|deepseek", name) and name != "granitemoe"]


def gap(actual, expected):
    """The median over tokens, since a token near a router's tie may go to another expert."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def decoder_matrices(model):
    """Whole stacks of experts too, but no router. Llama 4's experts are stacked again."""
    weights = {
        name: weight.float()
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and re.search(r"\.\d+\.", name) and not re.search(r"vision|bias|router|gate\.", name)
    }
    for stem in {name.partition("experts.")[0] + "experts" for name in weights if re.search(r"experts\.\d", name)}:
        gate, up, down = (
            torch.stack([weights.pop(f"{stem}.{expert}.{part}_proj.weight").T for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{stem}.gate_up_proj": torch.cat([gate, up], 2), f"{stem}.down_proj": down}
    return weights


def assert_quantized_well(source, folder, name, least_sqnr):
    """Returns the share of the decoder's matrix values that changed, and the gap in the logits."""
    reference, actual = load_family(source, name), load_family(folder, name)
    logits = logits_of(actual)
    ours, theirs = decoder_matrices(reference), decoder_matrices(actual)
    errors = {key: fewbits.compare(weight, theirs[key]) for key, weight in ours.items()}
    assert all(error.exact or error.sqnr > least_sqnr for error in errors.values())
    changed = sum(error.count for error in errors.values() if not error.exact)
    return changed / sum(error.count for error in errors.values()), gap(logits, logits_of(reference))


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
@runs_in(TRANSFORMERS, lambda case: (case.name, "int8", "mxfp4"))
def test_the_loader_gives_the_originals_logits(tmp_path, name, dtype):
    source = save_family(tmp_path / "source", name, dtype)
    written = export(source, "int8", tmp_path / "int8", target=CT)
    share, error = assert_quantized_well(source, written.path, name, 40)
    assert error < 0.04 and "Loads: transformers" in str(written)
    if FAMILIES[name].keeps_experts:
        assert share < 0.2 and re.search(r"\d\d\.\d%  experts", str(written)) and written.overall_bits > 14
    else:
        assert share == 1

    written = export(source, "mxfp4", tmp_path / "mxfp4", target=CT)
    assert error < assert_quantized_well(source, written.path, name, 17)[1] < 0.6
    assert load_family(written.path, name).dtype == dtype


@pytest.mark.quick_cases("llama", "qwen3_moe", "gemma3", "gpt2")
@pytest.mark.parametrize("name", FAMILIES)
@runs_in(TRANSFORMERS, lambda case: (case.name, "--bits"))
def test_a_plan_within_a_budget_loads(tmp_path, name, capsys):
    source = save_family(tmp_path / "source", name, torch.float16)
    assert run(["quantize", str(source), "--bits", "6.5", "--target", CT, "-o", str(tmp_path / "out")]) == 0
    assert "Loads: transformers" in capsys.readouterr().out
    assert assert_quantized_well(source, tmp_path / "out", name, 17)[1] < 0.45
    assert run(["diff", str(source), str(tmp_path / "out"), "--min-sqnr", "17"]) == 0


@pytest.mark.parametrize("name", WITH_RECORDS)
def test_a_record_names_the_modules_as_transformers_does(tmp_path, name):
    checkpoint = open_source(save_family(tmp_path, name))
    destinations = meta_model.destinations(load_family(tmp_path, name), checkpoint)
    weights = {key: found.key for key, found in destinations.items() if found.key.endswith(".weight")}
    assert checkpoint.architecture.model_types and len(weights) > 10
    assert {key: checkpoint.architecture.module_name(key) + ".weight" for key in weights} == weights


def test_the_other_families_have_no_record(tmp_path):
    assert not any(open_source(save_family(tmp_path / n, n)).architecture.model_types for n in WITHOUT_RECORDS)


@pytest.mark.quick_cases("qwen3_moe-[*]*", "mixtral-[*]*")
@pytest.mark.parametrize(
    ("name", "exclude"),
    # In these two, experts that are kept beside quantized ones are for vLLM alone.
    [(name, "*.layers.1.*.experts.*") for name in MIXTURES if name not in ("mixtral", "phimoe")]
    + [(name, "*.experts.*") for name in MIXTURES],
)
def test_experts_that_are_kept_still_load(tmp_path, name, exclude):
    source = save_family(tmp_path / "source", name)
    written = export(source, "int8", tmp_path / "out", target=CT, exclude=exclude)
    share, error = assert_quantized_well(source, written.path, name, 40)
    assert 0 < share < 0.8 and error < 0.03 and "experts (excluded)" in str(written)


def test_one_projection_of_the_experts_can_be_kept(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_moe")
    written = export(source, "int8:block=64", tmp_path / "out", target=CT, exclude="*.experts.*.down_proj.*")
    assert assert_quantized_well(source, written.path, "qwen3_moe", 40)[1] < 0.03
    assert written.kept[0].names[0] == "model.layers.0.mlp.experts.down_proj"


def test_stacks_that_neither_runtime_would_read_quantized_are_kept(tmp_path):
    source = save_family(tmp_path / "source", "mixtral-stacked")
    written = export(source, "nvfp4", tmp_path / "kept", target=CT)
    assert assert_quantized_well(source, written.path, "mixtral", 19)[0] < 0.2
    assert "vLLM does not know their names" in written.kept[0].reason


def test_a_layers_experts_are_quantized_together(tmp_path):
    with pytest.raises(ValueError, match="all of them must be quantized, or none"):
        export(save_family(tmp_path / "source", "mixtral"), "int8", tmp_path / "out", exclude="*.experts.0.*")


def test_shared_experts_keep_their_own_format(tmp_path):
    source = save_family(tmp_path / "source", "deepseek_v3")
    names = [name for name in load_file(source / "model.safetensors") if "_proj" in name]
    plan = Plan(schemes={name: "int4" if ".experts." in name else "int8" for name in names})
    loaded, reference = (
        load_family(folder, "deepseek_v3").model.layers[1].mlp
        for folder in (export(source, plan, tmp_path / "out", target=CT).path, source)
    )
    assert 19 < fewbits.compare(reference.experts.down_proj, loaded.experts.down_proj).sqnr < 25
    assert fewbits.compare(reference.shared_experts.up_proj.weight, loaded.shared_experts.up_proj.weight).sqnr > 40


def test_the_targets_do_not_grow_with_layers_or_experts(tmp_path):
    def targets(name, **settings):
        folder = export(
            save_family(tmp_path / name, "qwen3_moe", **settings), "int8", tmp_path / f"{name}-out", target=CT
        ).path
        groups = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"]
        return [target for group in groups.values() for target in group["targets"]]

    assert targets("small") == targets("large", num_experts=12, num_hidden_layers=11) and len(targets("again")) == 2


@pytest.mark.quick_cases("llava")
@pytest.mark.parametrize("name", ["gemma3", "mistral3", "llama4", "llava"])
def test_a_tower_is_kept_and_listed(tmp_path, name):
    source = save_family(tmp_path / "source", name)
    written = export(source, "int8", tmp_path / "out", target=CT)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, written.path))
    tower = [key for key in before if "vision" in key or "projector" in key]
    assert len(tower) > 9 and all(torch.equal(before[key], after[key]) for key in tower)
    assert re.search(r"%  the vision or audio tower", str(written))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_mix_that_transformers_cannot_build_is_refused(tmp_path, name):
    source = save_family(tmp_path / "source", name)
    schemes = fewbits.plan(fewbits.analyze(source, "int8"), bits=9, target=CT).schemes
    schemes[next(key for key, scheme in schemes.items() if scheme)] = "int4"
    with pytest.raises(ValueError, match="in a mix of formats"):
        export(source, Plan(schemes=schemes), tmp_path / "out", target=CT)


def test_an_encoder_decoder_generates(tmp_path):
    source = save_family(tmp_path / "source", "t5")
    folders = source, export(source, "int8", tmp_path / "out", target=CT).path
    assert torch.equal(*(load_family(f, "t5").generate(torch.arange(3, 20)[None], max_new_tokens=4) for f in folders))


@pytest.mark.each_value
@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("peak", [1e5, 2e6, 1e-7])
@pytest.mark.parametrize("calibrates", [False, True])
def test_weights_beyond_the_reach_of_float16_scales(tmp_path, text, scheme, peak, calibrates):
    up, down = (f"model.layers.1.mlp.{part}_proj.weight" for part in ("up", "down"))

    def rescale(weights):
        factor = 2.0 ** (peak / weights[up].abs().max().float()).log2().ceil()
        weights[up], weights[down] = weights[up] * factor, weights[down] / factor

    source = edited_llama(tmp_path / "source", rescale)
    written = export(
        source, scheme, tmp_path / "out", target=CT, text=text if calibrates else None, samples=4, seq_len=64
    )
    # Calibration moves the weights on purpose.
    least = {"int8": 40, "int4": 19}[scheme] - 6 * calibrates
    assert all(row["exact"] or row["sqnr"] > least for row in fewbits.diff(source, written.path).rows)
    logits = (logits_of(load_family(folder, "llama")) for folder in (written.path, source))
    assert gap(*logits) < {"int8": 0.02, "int4": 0.2}[scheme]
    if peak != 1e5:
        with pytest.raises(ValueError, match=r"layers.1.mlp.\w+.weight reaches .* cannot follow"):
            export(source, scheme, tmp_path / "out.gguf", target="gguf")


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_embedding_can_be_added(tmp_path, name):
    source, embedding = save_family(tmp_path / "source", name), "model.embed_tokens.weight"
    written = export(source, "int8", tmp_path / "all", target=CT, include=["*", embedding])
    assert written.tensors == 15 and f"{embedding}_packed" in load_file(written.path / "model.safetensors")
    assert assert_quantized_well(source, written.path, name, 40)[1] < 0.03
    assert "Add --include '*'" in str(export(source, "int8", tmp_path / "alone", target=CT, include=embedding))


def test_a_stored_mask_of_minus_infinity_is_no_fault(tmp_path):
    source = save_family(tmp_path / "source", "gpt_neox", torch.float16)
    masks = {"gpt_neox.layers.0.attention.masked_bias": torch.tensor(-torch.inf).half()}
    save_file(load_file(source / "model.safetensors") | masks, source / "model.safetensors", {"format": "pt"})
    assert export(source, "int8", tmp_path / "out", target=CT).loading.is_checked


@pytest.mark.parametrize(("is_rehearsed", "status"), [(True, 2), (False, 1)])
def test_an_export_that_the_loader_misses_tensors_in_gets_no_name(tmp_path, monkeypatch, capsys, is_rehearsed, status):
    """Without the view that splits Llama 4's experts."""
    monkeypatch.setattr("fewbits._targets.compressed_tensors.model.split", lambda checkpoint, *_: checkpoint)
    if not is_rehearsed:
        monkeypatch.setattr(CompressedTensorsLayout, "dry_run_load", lambda *_: None)
    source = save_family(tmp_path / "source", "llama4_text")
    command = [
        "quantize",
        str(source),
        "-f",
        "int8",
        "--exclude",
        "*.experts.*",
        "--target",
        CT,
        "-o",
        str(tmp_path / "out"),
    ]
    assert run(command) == status and "it misses model.layers.0.feed_forward.experts" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_no_claim_is_made_that_was_not_checked(tmp_path):
    written = export(edited_llama(tmp_path / "source", model_type="unheard_of"), "int8", tmp_path / "out", target=CT)
    cause = "cannot load the source either"
    assert cause in written.loading.detail and "Loads:" not in str(written) and "Read back:" in str(written)

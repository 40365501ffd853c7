"""llama.cpp's graph, taken apart. The oracles are llama.cpp's own run, gguf-py's weights and transformers' hooks."""

import re
from contextlib import contextmanager

import gguf
import numpy as np
import pytest
import torch
import transformers

from fewbits import export
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._engines.llama_cpp.branches import stretches_of
from fewbits._engines.llama_cpp.capture import captured, mapped_model, own_output
from fewbits._engines.llama_cpp.gguf_file import gguf_file_of
from fewbits._engines.llama_cpp.lanes import ContentFolder, rows_of, values_of
from fewbits._engines.llama_cpp.products import head_of, lookups_in, products_in, routing_scores
from fewbits._engines.llama_cpp.replay import replaying
from tests.support import TINY_LLAMA
from tests.support.converted_families import FAMILIES, converted, folder_of
from tests.support.gguf_files import save_t5
from tests.support.llama_cpp import wide_model

TOKENS = np.random.default_rng(0).integers(10, 400, (2, 24))


@contextmanager
def opened(path, scratch):
    """The replay, the second sample's lane, the file's tensors, and llama.cpp's own output for that sample."""
    source = read_gguf(path, "toy", as_matrices=True)
    file = gguf_file_of(source)
    folder = ContentFolder(scratch)
    with mapped_model(file) as model:
        graph, lanes = captured(model, file.embeds, TOKENS, folder)
        with replaying(graph, folder) as replay:
            yield replay, lanes[1], source, own_output(model, file.embeds, TOKENS[1])


def lanes_at_every_cut(replay, lane):
    lanes = [dict(lane)]
    for place in range(len(replay.graph.operations)):
        replay.advance([lane], range(place, place + 1))
        lanes.append(dict(lane))
    return lanes


def gap(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.quick_cases("qwen3.5-experts", "gemma4", "bert")
@pytest.mark.parametrize("family", FAMILIES)
def test_wherever_it_is_cut_the_replay_gives_what_llama_cpp_gives(tmp_path, family):
    with opened(converted(family), tmp_path) as (replay, first_lane, _, expected):
        end = len(replay.graph.operations)
        for step in (3, 7, end):
            lane = dict(first_lane)
            for start in range(0, end, step):
                replay.advance([lane], range(start, min(start + step, end)))
            assert gap(rows_of(replay.graph.output, lane), expected) < 1e-5
            assert lane.keys() == {replay.graph.output.storage}


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4", "lfm2", "deepseek-v3", "nemotron-h"])
def test_it_goes_on_from_the_cache_of_a_prompt(tmp_path, family):
    folder = ContentFolder(tmp_path)
    with mapped_model(gguf_file_of(read_gguf(converted(family), "toy"))) as model:
        graph, lanes = captured(model, False, TOKENS, folder, prompt_length=16)
        with replaying(graph, folder) as replay:
            replay.advance(lanes, range(len(graph.operations)))
        for lane, sample in zip(lanes, TOKENS, strict=True):
            assert gap(rows_of(graph.output, lane), own_output(model, False, sample)[16:]) < 0.05


def test_a_decoder_is_joined_to_its_encoder(tmp_path):
    path = save_t5(tmp_path / "t5.gguf", "t5", export(TINY_LLAMA, "f16", tmp_path / "tiny.gguf").path)
    with opened(path, tmp_path) as (replay, lane, source, expected):
        replay.advance([lane], range(len(replay.graph.operations)))
        assert gap(rows_of(replay.graph.output, lane), expected) < 1e-5
        names = {product.name for product in products_in(replay.graph, source, source.keys())}
        assert {"enc.blk.0.ffn_up.weight", "dec.blk.0.cross_attn_k.weight"} <= names


@pytest.mark.quick_cases("qwen3.5-experts", "gemma4", "bert")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_output_is_its_input_times_the_matrix_that_we_say(tmp_path, family):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(converted(family)).tensors}
    with opened(converted(family), tmp_path) as (replay, lane, source, _):
        lanes = lanes_at_every_cut(replay, lane)
        products = products_in(replay.graph, source, source.keys())
        for product in products:
            tensor = stored[product.name]
            stack = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1, product.rows, product.columns)
            inputs = product.inputs_in(lanes[product.place])
            matrices = product.matrices_in(lanes[product.place])
            outputs = values_of(product.outputs, lanes[product.place + 1])
            for matrix in np.unique(matrices):
                assert gap(outputs[matrices == matrix], inputs[matrices == matrix] @ stack[matrix].T) < 0.01
            assert (routing_scores(replay.graph, product) is not None) == ("_exps" in product.name)
        found = {use.name for use in (*products, *lookups_in(replay.graph, source.keys()))}
        assert (head_of(replay.graph, source) is None) == (family == "bert")

    drafts = tuple(name.partition("nextn")[0] for name in stored if "nextn" in name)
    left_out = [name for name in source if len(source[name].shape) > 1 and name not in found]
    left_out = [name for name in left_out if not name.startswith(drafts)]
    assert [name for name in left_out if not re.search("conv|ssm_(a$|d$|norm)|token_types", name)] == []


@pytest.mark.parametrize(
    ("family", "module", "name"),
    [
        ("qwen3.5", "model.layers.1.self_attn.o_proj", "blk.1.attn_output.weight"),
        ("lfm2", "model.layers.2.conv.out_proj", "blk.2.shortconv.out_proj.weight"),
    ],
)
def test_a_weights_inputs_are_those_in_transformers(tmp_path, family, module, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of(family), dtype=torch.float32)
    seen = []
    model.get_submodule(module).register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0]))
    with torch.no_grad():
        model(torch.tensor(TOKENS[1:]))
    with opened(converted(family), tmp_path) as (replay, lane, source, _):
        (product,) = products_in(replay.graph, source, [name])
        replay.advance([lane], range(product.place))
        assert gap(rows_of(product.inputs, lane), seen[0].numpy()) < 0.03


@pytest.mark.parametrize(
    ("family", "branches", "writers"),
    [("qwen3.5", 4, 4), ("deepseek-v3", 4, 3), ("nemotron-h", 4, 2), ("gemma4", 12, 0), ("granite", 4, 4)],
)
def test_the_stream_grows_by_each_writers_outputs(tmp_path, family, branches, writers):
    if family in FAMILIES:
        path = converted(family)
    else:
        folder = wide_model(tmp_path / family, family, num_hidden_layers=2, residual_multiplier=0.3)
        path = export(folder, "bf16", tmp_path / "model.gguf").path
    with opened(path, tmp_path) as (replay, lane, source, _):
        lanes = lanes_at_every_cut(replay, lane)
        stretches = stretches_of(replay.graph, products_in(replay.graph, source, source.keys()))
    assert [place for each in stretches for place in each.places] == [*range(len(lanes) - 1)]
    assert sum(each.stream_before is not None for each in stretches) == branches
    with_writer = [each for each in stretches if each.writer]
    assert len(with_writer) == writers
    for places, _, before, after, (product, multiplier) in with_writer:
        growth = rows_of(after, lanes[places.stop]) - rows_of(before, lanes[places.start])
        assert gap(multiplier * rows_of(product.outputs, lanes[product.place + 1]), growth) < 1e-4

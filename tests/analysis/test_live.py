"""`diff` and `analyze` on running torch models."""

import copy
import mmap
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

from fewbits import analyze, diff, set_num_threads
from tests.reference import quantizing
from tests.reference.statistics import statistics

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|reduce_range|nested)")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rounded(tensor, axis=-1):
    values = quantizing.quantize(tensor.detach().movedim(axis, -1).numpy(), "mxfp4").decoded
    return torch.from_numpy(values).float().movedim(-1, axis)


def sqnr(reference, actual):
    return pytest.approx(statistics(reference.detach(), actual.detach())["sqnr"], abs=1e-3)


def by(report, *keys):
    return {tuple(row[key] for key in keys): row for row in report.rows}


def reasons(report):
    return {entry["name"]: entry["reason"] for entry in report.skipped}


def linear(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return layer


class Calling(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *arguments, **keywords):
        return self.function(self, *arguments, **keywords)


def test_in_place_operations_spoil_neither_records_nor_inputs():
    def model(factor):
        return Calling(
            lambda m, x: m.relu(m.fc(x.mul_(2))), fc=linear([[factor, 0], [0, 1]]), relu=nn.ReLU(inplace=True)
        )

    x = torch.tensor([-1.5, 1.0])
    rows = by(diff(model(1), model(2), inputs=[x]), "name")
    assert (rows["fc",]["max_error"], rows["relu",]["exact"], rows["",]["exact"]) == (3, True, True)
    assert x.tolist() == [-1.5, 1]


def test_a_module_used_twice_is_paired_by_call_and_counted_once():
    shared, other = linear([[2]]), linear([[3]])
    report = diff(nn.Sequential(shared, shared), nn.Sequential(other, other), inputs=torch.ones(1))
    assert [(row["name"], row["call"], row["max_error"]) for row in report.rows] == [
        ("0", 0, 1),
        ("0", 1, 5),
        ("", 0, 5),
    ]
    rows = analyze(nn.Sequential(*[linear([[5]])] * 2), "mxfp4", inputs=[torch.ones(1)]).rows
    errors = [(row["kind"], row["max_error"]) for row in rows if row["name"] and "+" not in row["kind"]]
    assert errors == [("tensor", 1), ("alone", 1), ("alone", 5), ("accumulated", 1), ("accumulated", 9)]


def test_every_floating_tensor_in_any_structure():
    @dataclass
    class Result:
        hidden: torch.Tensor
        lock: object

    def forward(m, *, x, lock):
        sequence, (state, _) = m.lstm(x)
        assert m.single(x=sequence)[0] is sequence and m.pair(state)[1] is None
        return {"result": Result(state, lock), "ids": m.ids(x)}

    parts = {"single": Calling(lambda m, x: (x,)), "pair": Calling(lambda m, x: (x, None))}
    model = Calling(forward, lstm=nn.LSTM(4, 4), ids=Calling(lambda m, x: x.argmax()), unused=nn.ReLU(), **parts)
    inputs = [{"x": torch.randn(3, 4), "lock": threading.Lock()}]
    report = diff(model, model, inputs=inputs)
    assert set(by(report, "name", "output")) == {
        *[("lstm", path) for path in ("0", "1.0", "1.1")],
        *[("single", "0"), ("pair", "0"), ("", "result.hidden")],
    }
    assert all(row["exact"] for row in report.rows)
    assert reasons(report) == {"ids": "no floating output", "unused": "not observed"}
    rows = by(analyze(model, "mxfp4", inputs=inputs), "name", "kind", "output")
    assert 60 > rows["lstm", "alone", "0"]["sqnr"] == rows["lstm", "accumulated", "0"]["sqnr"]


def test_batches_pool_and_may_come_from_a_generator():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    batches = [torch.randn(size, 8) for size in (1, 5, 2)]
    (row,) = diff(first, second, inputs=((batch,) for batch in batches)).rows
    with torch.no_grad():
        assert row["sqnr"] == sqnr(first(torch.cat(batches)), second(torch.cat(batches)))
        assert row["tae"] == pytest.approx(sum(float((first(x) - second(x)).abs().sum()) for x in batches) / 3)


def test_all_four_errors_against_doing_it_by_hand():
    model = nn.Sequential(nn.Conv2d(40, 8, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(72, 5))
    conv, fc, x = model[0], model[3], torch.randn(2, 40, 5, 5)
    rows = by(analyze(model, ["mxfp4"], inputs=[x]), "name", "kind")
    hidden = conv(x).relu().flatten(1)
    for suffix, activation in [("", lambda x, axis=-1: x), ("+activations", rounded)]:
        early = functional.conv2d(activation(x, 1), rounded(conv.weight, 1), conv.bias)
        alone = functional.linear(activation(hidden), rounded(fc.weight), fc.bias)
        late = functional.linear(activation(early.relu().flatten(1)), rounded(fc.weight), fc.bias)
        assert rows["0", f"alone{suffix}"]["sqnr"] == rows["0", f"accumulated{suffix}"]["sqnr"] == sqnr(conv(x), early)
        assert rows["3", f"alone{suffix}"]["sqnr"] == sqnr(fc(hidden), alone)
        assert (
            rows["3", f"accumulated{suffix}"]["sqnr"]
            == rows["", f"accumulated{suffix}"]["sqnr"]
            == sqnr(fc(hidden), late)
        )


def test_a_modules_type_tells_its_axis():
    from transformers.pytorch_utils import Conv1D

    layers = [nn.ConvTranspose2d(4, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv1d(4, 4, 99), Conv1D(4, 4)]
    assert [row["axis"] for row in analyze(nn.Sequential(*layers), "mxfp4").rows] == [0, None, 1, 0]


def test_all_four_matrices_of_a_transformer_layer_take_part():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    report = analyze(layer, "mxfp4", inputs=[(x, mask)] * 2)
    by_hand = copy.deepcopy(layer)
    matrices = {name: weight for name, weight in by_hand.named_parameters() if weight.ndim == 2}
    for weight in matrices.values():
        weight.data = rounded(weight)
    rows = by(report, "name", "kind")
    assert len(matrices) == 4 and all((name, "tensor") in rows for name in matrices)
    assert rows["", "accumulated"]["sqnr"] == sqnr(layer(x, mask), by_hand(x, mask))
    assert rows["self_attn", "alone+activations"]["sqnr"] < rows["self_attn", "alone"]["sqnr"]
    assert reasons(diff(layer, by_hand, inputs=[x])) == {"self_attn.out_proj": "not observed"}


def test_a_padded_encoder_equals_itself():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    batch = {"src": torch.randn(2, 3, 8), "src_key_padding_mask": torch.tensor([[False] * 3, [False, False, True]])}
    assert all(row["exact"] for row in diff(encoder, copy.deepcopy(encoder), inputs=[batch] * 2).rows)
    assert all(row["sqnr"] > 5 for row in analyze(encoder, "mxfp4", inputs=[batch] * 2).rows)


def test_quantizing_a_head_leaves_the_embedding_tied_to_it():
    model = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 8, bias=False))
    model[1].weight, ids = model[0].weight, torch.arange(8)
    rows = by(analyze(model, "mxfp4", inputs=[ids], include="1"), "name", "kind")
    assert rows["", "accumulated"]["sqnr"] == sqnr(model(ids), model[0](ids) @ rounded(model[0].weight).T)
    assert model[1].weight is model[0].weight
    assert reasons(analyze(model, "mxfp4")) == {"1.weight": "tied to an earlier tensor"}


class Restless(nn.Module):
    """Changes all that it can, in eval mode too."""

    def __init__(self, fails_at):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout().eval()
        self.register_buffer("seen", torch.zeros(()))
        self.log, self.calls, self.fails_at = [], 0, fails_at

    def forward(self, x, extras):
        self.seen += 1
        self.calls += 1
        self.log.append(x)
        self.fc.weight.data.mul_(0.5)
        extras["key"].zero_()
        extras.clear()
        if self.calls == self.fails_at:
            raise KeyboardInterrupt
        return self.drop(self.norm(self.fc(x))) + torch.rand(32)


def snapshot(model):
    attributes = [{key: id(value) for key, value in vars(module).items()} for module in model.modules()]
    hooks = [
        (len(module._forward_hooks), len(module._forward_pre_hooks), module.training) for module in model.modules()
    ]
    tensors = [(id(t), t.data_ptr(), t.tolist(), t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    return attributes, hooks, tensors, len(model.log), torch.get_rng_state().tolist(), torch.is_grad_enabled()


@pytest.mark.parametrize("fails_at", [None, 1, 2, 3])
@pytest.mark.parametrize(
    "work", [lambda m, **k: diff(m, m, **k), lambda m, **k: analyze(m, "mxfp4:rounding=stochastic", **k)]
)
def test_models_and_inputs_are_left_as_they_were(work, fails_at):
    model, batch = Restless(fails_at), (torch.randn(4, 32), {"key": torch.ones(2)})
    model.fc.register_forward_hook(lambda *_: None)
    before = snapshot(model)
    if fails_at is None:
        assert work(model, inputs=[batch] * 2).rows == work(model, inputs=[batch] * 2).rows
    else:
        with pytest.raises(KeyboardInterrupt):
            work(model, inputs=[batch] * 2)
    assert snapshot(model) == before
    assert batch[1]["key"].tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads resident memory from /proc")
@pytest.mark.parametrize("work", [lambda m, **k: diff(m, m, **k), lambda m, **k: analyze(m, "mxfp4", **k)])
def test_memory_does_not_grow_with_the_batches(work):
    def batches():
        for _ in range(60):
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
            yield batch

    batch, resident = torch.randn(16384, 32), []
    work(nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32)), inputs=batches())
    # Keeping even one output of each batch would add 50.
    assert resident[-1] - resident[9] < 20 * batch.nbytes


def convolutional():
    layers = {"conv": nn.Conv2d(3, 8, 3), "bn": nn.BatchNorm2d(8), "relu": nn.ReLU(), "conv2": nn.Conv2d(8, 8, 1)}
    layers |= {"bn2": nn.BatchNorm2d(8), "quant": quantization.QuantStub(), "dequant": quantization.DeQuantStub()}
    model = Calling(lambda m, x: m.dequant(m.bn2(m.conv2(m.relu(m.bn(m.conv(m.quant(x))))))), **layers)
    model(torch.randn(8, 3, 8, 8) * 3 + 1)
    return model.eval()


def test_a_fused_module_is_compared_with_the_last_that_it_replaces():
    model, x = convolutional(), torch.randn(4, 3, 8, 8)
    fused = quantization.fuse_modules(model, [["conv", "bn", "relu"], ["conv2", "bn2"]])
    report = diff(model, fused, inputs=[x])
    assert {row["name"]: row.get("compared_with") for row in report.rows if "conv" in row["name"]} == {
        "conv": "relu",
        "conv2": "bn2",
    }
    assert all(row["exact"] or row["sqnr"] > 100 for row in report.rows)
    assert {reasons(report)[name] for name in ("bn", "relu", "bn2")} == {"fused into an earlier module"}

    fused.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    observed = quantization.prepare(fused)
    observed(x)
    quantized = quantization.convert(observed)
    row = by(diff(model, quantized, inputs=[x]), "name")["conv",]
    reference, actual = model.relu(model.bn(model.conv(x))), quantized.conv(quantized.quant(x))
    assert row["sqnr"] == sqnr(reference, actual.dequantize()) and row["sqnr"] > 20
    assert row["srmse"] == pytest.approx(row["mse"] ** 0.5 / actual.q_scale())


def test_an_activation_that_was_dropped_is_not_taken_for_fused():
    model = convolutional()
    broken = copy.deepcopy(model)
    broken.relu = nn.Identity()
    assert "Error grows most in relu: from no error" in str(diff(model, broken, inputs=[torch.randn(4, 3, 8, 8)]))


def test_the_flow_follows_residual_branches_and_blames_the_origin():
    def block():
        return Calling(lambda m, x: x + m.down(torch.tanh(m.up(x))), up=nn.Linear(8, 8), down=nn.Linear(8, 8))

    model = nn.Sequential(nn.Linear(8, 8), block(), nn.Linear(8, 8))
    broken = copy.deepcopy(model)
    broken[0].weight.data *= 1.001
    broken[1].up.weight.data *= 1.5
    report = diff(model, broken, inputs=[torch.randn(4, 8)])
    names = [node["name"] for node in report.graph["nodes"]]
    edges = {(names[source], names[target]) for source, target in report.graph["edges"]}
    assert edges == {("0", "1.up"), ("1.up", "1.down"), ("1.down", "1"), ("0", "1"), ("1", "2"), ("2", "")}
    assert "Error grows most in 1.up" in str(report)


def test_large_outputs_on_torchs_threads_in_any_memory_format():
    first, second = (nn.Sequential(nn.Conv2d(3, 64, 1), nn.Identity(), nn.ReLU(True)) for _ in range(2))
    batches = [torch.randn(n, 3, 200, 200).to(memory_format=torch.channels_last) for n in (1, 4, 2)]
    set_num_threads(2)
    rows, x = by(diff(first, second, inputs=batches), "name"), torch.cat(batches)
    assert rows["0",]["sqnr"] == rows["1",]["sqnr"] == sqnr(first[0](x), second[0](x))
    assert rows["2",]["sqnr"] == rows["",]["sqnr"] == sqnr(first(x), second(x))


def test_a_write_through_data_is_seen():
    def model(factor):
        return nn.Sequential(linear([[1.0]]), Calling(lambda m, x: (x.data.mul_(factor), x)[1]), nn.Identity())

    assert [row["max_error"] for row in diff(model(1), model(3), inputs=[torch.ones(1)]).rows] == [0, 2, 2, 2]
    assert diff(model(1), model(3), inputs=[torch.ones(1)], exclude="1").rows[1]["max_error"] == 2


def test_a_slice_assignment_carries_the_flow():
    def forward(m, x):
        joined = torch.zeros(8)
        joined[:4] = m.a(x)
        return m.b(joined)

    model = Calling(forward, a=nn.Linear(4, 4), b=nn.Linear(8, 1))
    assert diff(model, model, inputs=[torch.ones(4)]).graph["edges"] == [[0, 1], [1, 2]]


def test_names_and_globs_on_modules():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    wrapped = Calling(lambda m, x: m.inner(x), inner=copy.deepcopy(model))
    report = diff(model, wrapped, inputs=[torch.ones(4)], names={"": "inner"}, exclude="1")
    assert [(row["name"], row["actual_name"]) for row in report.rows] == [("0", "inner.0"), ("", "inner")]
    assert reasons(report) == {"1": "excluded", "": "only in the actual"}


def test_without_inputs_the_weights_are_compared():
    report = diff(linear([[1.0]]), linear([[3.0]]))
    assert [(row["name"], row["mse"]) for row in report.rows] == [("weight", 4)] and "pass inputs" in report.notes[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, x: diff(m, nn.Linear(4, 3), inputs=[x]), ValueError, r"output of the model has shape \(4,\)"),
        (lambda m, x: diff(m, m, inputs=iter([])), ValueError, "no batches"),
        (lambda m, x: diff(m, m, inputs="text"), TypeError, "iterable of batches"),
        (lambda m, x: diff(m, m, inputs=[x], include="z"), ValueError, "nothing to compare"),
        (lambda m, x: diff(m, torch.jit.trace(m, x), inputs=[x]), TypeError, "TorchScript"),
        (lambda m, x: analyze(nn.ReLU(), "mxfp4", inputs=[x]), ValueError, "holds no tensors"),
        (lambda m, x: analyze(m.state_dict(), "mxfp4", inputs=[x]), TypeError, "need a torch model"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*jit")
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.Linear(4, 4), torch.ones(4))

import copy
import dataclasses
import inspect
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import qcore
from qcore.testing import assert_matches_runtime, run_in_runtime, sqnr
from qcore_fxfront import prepare, to_module

Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Scores:
    logits: torch.Tensor
    extra: object = None


class WithLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.relu = nn.Linear(4, 4), nn.ReLU()


def test_a_module_and_a_loader_give_a_file_that_runs_as_simulated(net, images):
    result = qcore.quantize(net, DataLoader(TensorDataset(torch.cat(images), torch.arange(16)), 4), keep_float=["fc"])
    modes = {layer["name"]: layer["mode"] for layer in result.report["layers"]}
    assert (modes["layer1.0.conv1"], modes["fc"]) == ("integer", "float")
    assert_matches_runtime(result, [{"x": images[0][:1]}, {"x": images[1][:3]}])
    assert sqnr(net(images[0]), result.run({"x": images[0]})["output"]) > 25


def test_the_users_module_and_random_numbers_are_left_alone(net, images):
    net.train()
    before, generator = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    graph = qcore.load(net, example_inputs=(images[0],))
    for tensor in graph.constants.values():
        tensor.zero_()
    assert all(layer.training for layer in net.modules())
    assert all(torch.equal(tensor, before[key]) for key, tensor in net.state_dict().items())
    assert torch.equal(generator, torch.get_rng_state())


def test_nested_inputs_and_outputs_keep_their_structure(tmp_path):
    class Nested(WithLinear):
        def forward(self, batch, twice=False, unused=None, *, gain):
            y = self.fc(batch["parts"][0]) * gain + batch["parts"][1] * (1 + twice) + batch["bias"]
            return {"all": [y, (y + 1, None)], "pair": Pair(y.amin(1), y.amax(1)), "scores": Scores(-y), "count": 2}

    def make(size):
        return {"parts": [torch.randn(size, 4), torch.randn(size, 4)], "bias": torch.randn(size, 4)}

    module, gain, batch = Nested(), torch.tensor(2.0), make(5)
    data = [{"batch": make(4), "gain": gain} for _ in range(4)]
    result = qcore.quantize(module, data, example_inputs=(make(1), True, {"gain": gain}))
    assert list(result.graph.inputs) == ["batch.parts.0", "batch.parts.1", "batch.bias", "gain"]
    result.save(tmp_path / "run.qcore")
    quantizable, expected = to_module(qcore.load_result(tmp_path / "run.qcore")), module(batch, True, gain=gain)
    for quantizable.mode in ("quantized", "float"):
        found = quantizable(batch, True, gain=gain)
        assert (type(found["all"]), type(found["all"][1])) == (list, tuple)
        assert (found["all"][1][1], found["count"], found["scores"].extra) == (None, 2, None)
        assert sqnr(expected["pair"].high, found["pair"].high) > 30
        assert sqnr(expected["scores"].logits, found["scores"].logits) > 30
    with pytest.raises(qcore.InputError, match='"twice" was True'):
        quantizable(batch, False, gain=gain)
    with pytest.raises(qcore.InputError, match="\"batch\" lacks 'bias'"):
        quantizable({"parts": batch["parts"]}, gain=gain)


def test_loops_branches_on_rank_and_a_relu_called_twice_are_captured(images):
    class Chunked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = (nn.Conv2d(32, 32, 3) for _ in range(3))
            self.relu = nn.ReLU()

        def forward(self, x):
            x = x if x.dim() == 4 else x[None]
            x = torch.cat([part * 2**index for index, part in enumerate(x.chunk(2, 1))], 1)
            return self.last(self.relu(self.second(self.relu(self.first(x))) * 50))

    module, x = Chunked(), torch.randn(8, 32, 16, 16)
    result = qcore.quantize(module, x)
    first, second = (float(result.config.output(name).scale) for name in ("relu", "relu@2"))
    assert second > 5 * first
    assert sqnr(module(x), result.run({"x": x})["output"]) > 25


def test_branching_on_data_is_refused_with_the_users_line():
    class Gate(WithLinear):
        def forward(self, x):
            if x.sum() > 0:
                return self.fc(x)
            return x

    with pytest.raises(qcore.InputError, match=r"`if x.sum\(\) > 0:`.*torch.where") as caught:
        qcore.load(Gate(), example_inputs=torch.ones(2, 4))
    assert f"{__file__}:{inspect.getsourcelines(Gate.forward)[1] + 1}" in str(caught.value)


def test_an_operator_without_an_onnx_form_is_refused_with_the_users_line():
    class Solver(nn.Module):
        def forward(self, x):
            return torch.linalg.matrix_exp(x)

    with pytest.raises(qcore.InputError, match=r"test_capture.py:\d+, `return torch.linalg.matrix_exp"):
        qcore.load(Solver(), example_inputs=torch.ones(2, 3, 3))


def test_an_axis_is_fixed_where_the_trace_holds_only_for_some_sizes(caplog):
    class ByLength(WithLinear):
        def forward(self, x):
            return self.fc(x) if x.shape[1] > 5 else -x

    quantizable, graph = prepare(ByLength(), torch.randn(3, 8, 4))
    assert graph.inputs["x"].shape == ("batch", 8, 4)
    assert 'axis 1 of "x"' in caplog.text
    with pytest.raises(qcore.InputError, match=r"captured as float32\[batch, 8, 4\]"):
        quantizable(torch.randn(3, 4, 4))


@pytest.mark.parametrize("size", [1, 3])
def test_a_loop_over_the_batch_keeps_the_examples_batch(size):
    class ByRow(WithLinear):
        def forward(self, x):
            return torch.stack([self.fc(row) for row in x])

    assert qcore.load(ByRow(), example_inputs=torch.randn(size, 4)).inputs["x"].shape == (size, 4)


def test_recurrent_state_and_time_first_inputs_have_their_batch_second():
    state = torch.zeros(2, 1, 8)
    module = nn.LSTM(4, 8, 2)
    graph = qcore.load(module, example_inputs=(torch.randn(5, 1, 4), (state, state)))
    assert [kind.shape for kind in graph.inputs.values()] == [("length", "batch", 4), *[(2, "batch", 8)] * 2]
    x, state = torch.randn(7, 3, 4), torch.randn(2, 3, 8)
    found = run_in_runtime(graph, {"input": x, "hx.0": state, "hx.1": state})
    assert sqnr(module(x, (state, state))[0], found["output.0"]) > 80


def test_the_size_of_an_image_is_open_on_request(net, images):
    graph, x = qcore.load(net, example_inputs=images[0], dynamic="all"), torch.randn(1, 3, 9, 20)
    assert sqnr(net(x), run_in_runtime(graph, {"x": x})["output"]) > 80


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.double().numpy(),
        lambda x: list(x),
        lambda x: TensorDataset(x, torch.arange(len(x))),
        lambda x: ({"image": part, "label": 1, "file": "a.png"} for part in x.split(1)),
    ],
    ids=["array", "samples", "dataset", "generator of dicts"],
)
def test_the_example_comes_from_any_form_of_data(form):
    module = nn.Sequential(nn.Conv2d(3, 4, 3))
    job = qcore.start(module, form(torch.randn(6, 3, 8, 8)))
    assert (job.graph.inputs["input"].shape, job.samples.size) == (("batch", 3, 8, 8), 6)


def test_labels_in_the_data_do_not_reach_the_module(tmp_path):
    class WithLoss(WithLinear):
        def forward(self, x=None, mask=None, labels=None, **others):
            return self.fc(x) * mask if labels is None else self.fc(x).sum()

    arrays = {"mask": np.ones((6, 4), "f"), "x": np.ones((6, 4), "f"), "labels": np.arange(6)}
    np.savez(tmp_path / "data.npz", **arrays)
    for data in (tmp_path / "data.npz", [tuple(arrays.values())]):
        assert list(qcore.load(WithLoss(), data=data).inputs) == ["x", "mask"]


class Noisy(nn.Module):
    def forward(self, x):
        return nn.functional.dropout(x, 0.5)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        return x + self.total.add_(1)


@pytest.mark.parametrize(
    ("build", "example", "message"),
    [
        (lambda: nn.Linear(4, 4), None, "needs an example"),
        (lambda: nn.Linear(4, 4), torch.ones(2, 5), "fails on the example"),
        (lambda: nn.Linear(4, 4), (torch.ones(2, 4),) * 2, r"does not fit Linear.forward\(input\)"),
        (lambda: nn.Linear(4, 4, device="meta"), torch.ones(2, 4), '"weight" is on the meta device'),
        (Noisy, torch.ones(2, 4), "training=self.training"),
        (Counting, torch.ones(2, 4), "keeps state between calls"),
    ],
)
def test_a_mistake_is_named(build, example, message):
    with pytest.raises(qcore.InputError, match=message):
        qcore.load(build(), example_inputs=example)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_module_in_a_type_that_runtimes_lack_is_quantized_in_float32(dtype, tmp_path, caplog):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = nn.Conv1d(32, 32, 3, padding=1), nn.Linear(64, 64)

        def forward(self, x):
            y = self.fc(self.conv(x.float().to(dtype)))
            return y.masked_fill(x[..., :1] > 1, torch.finfo(dtype).min).softmax(-1)

    module, x = Masked().to(dtype), torch.randn(16, 32, 64, dtype=dtype)
    quantizable, _ = prepare(module, x)
    assert f"converted from {str(dtype).removeprefix('torch.')} to float32" in caplog.text
    assert sqnr(module(x).float(), quantizable(x)) > 35
    result = qcore.quantize(quantizable, x)
    result.export(tmp_path / "int8.onnx")
    assert "float" not in {layer["mode"] for layer in result.report["layers"]}
    assert 25 < sqnr(module(x).float(), run_in_runtime(tmp_path / "int8.onnx", {"x": x.float().numpy()})["output"]) < 80


def test_the_source_size_of_a_bfloat16_module_is_its_size_in_bfloat16():
    module, x = nn.Linear(64, 32).bfloat16(), torch.randn(2, 64, dtype=torch.bfloat16)
    size = 2 * (64 * 32 + 32)
    graph = qcore.load(module, example_inputs=x)
    assert graph.weight_bytes() == 2 * size
    assert graph.source_bytes == size
    quantizable, _ = prepare(module, x)
    assert qcore.load(quantizable).source_bytes == size
    quantizable.load_state_dict(to_module(qcore.quantize(graph, recipe="w8")).state_dict())
    assert quantizable.result().graph.source_bytes == size


class Packed(nn.Module):
    def __init__(self, read=lambda lengths: lengths):
        super().__init__()
        self.lstm, self.head, self.read = nn.LSTM(8, 64, batch_first=True), nn.Sequential(nn.Linear(64, 64)), read

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, self.read(lengths), batch_first=True, enforce_sorted=False)
        return self.head(self.lstm(packed)[1][0][-1])


def test_what_torch_export_cannot_capture_is_traced(tmp_path, caplog, capfd):
    module, data = Packed().eval(), {"x": torch.randn(16, 6, 8), "lengths": torch.randint(1, 7, (16,))}
    result = qcore.quantize(module, data, keep_float=["lstm"])
    assert "so it was traced" in caplog.text
    assert capfd.readouterr() == ("", "")
    assert {layer["name"]: layer["mode"] != "float" for layer in result.report["layers"]}["head.0"]
    result.export(tmp_path / "int8.onnx")
    other = {"x": torch.randn(3, 9, 8), "lengths": torch.tensor([2, 9, 5])}
    assert sqnr(module(**other), run_in_runtime(tmp_path / "int8.onnx", other)["output"]) > 25


def test_tracing_never_freezes_the_values_of_the_example():
    with pytest.raises(qcore.InputError, match="cannot be captured"):
        qcore.load(Packed(torch.Tensor.tolist), example_inputs=(torch.randn(2, 6, 8), torch.tensor([6, 3])))

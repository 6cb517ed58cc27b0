"""A prepared module trains as the original does, or says where it will not."""

import copy
import inspect

import pytest
import torch
from torch import nn

from qcore.testing import run_in_runtime, sqnr
from qcore_fxfront import prepare, to_module


def calibrate(quantizable, x):
    quantizable.mode = "calibrate"
    quantizable(x)
    quantizable.mode = "quantized"


def gradients(module, x):
    module.zero_grad()
    torch.manual_seed(1)
    module(x).square().sum().backward()
    return {name: weight.grad for name, weight in module.named_parameters() if not name.startswith("quantization")}


def assert_same_gradients(expected, found, floor):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert found[name] is None if gradient is None else sqnr(gradient, found[name]) > floor, name


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Reversal(nn.Module):
    def forward(self, x):
        return Reverse.apply(x)


class StochasticDepth(nn.Module):
    def forward(self, x):
        return x * torch.empty(len(x), 1).bernoulli_(0.5) * 2 if self.training else x


class Stopping(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.first, self.last = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = self.frozen(x)
        y = self.first(x)
        alias = y.detach()
        y.relu_()
        return self.last(y - 3 * alias.view(-1, 8, 8).flatten(1) + y.data.tanh())


def test_detach_and_no_grad_stop_gradients_as_in_the_original():
    module, x = Stopping(), torch.randn(32, 64)
    expected = gradients(module, x)
    quantizable, _ = prepare(module, x, recipe={"extends": "int8", "passes": {"scale-channels": False}})
    assert_same_gradients(expected, gradients(quantizable, x), 80)
    calibrate(quantizable, x)
    assert_same_gradients(expected, gradients(quantizable, x), 15)
    assert_same_gradients(expected, gradients(to_module(quantizable.result()), x), 15)
    assert "Dropout" not in {operation.kind for operation in quantizable.result().graph.walk()}


def test_layers_that_act_only_in_training_are_kept(caplog):
    module = nn.Sequential(nn.Linear(64, 64), Reversal(), nn.Tanh(), StochasticDepth(), nn.Linear(64, 64))
    x = torch.randn(32, 64)
    quantizable, _ = prepare(module, x, recipe="w8")
    assert "will train" not in caplog.text
    expected = gradients(module, x)
    assert_same_gradients(expected, gradients(quantizable, x), 80)
    quantizable.mode = "quantized"
    assert_same_gradients(expected, gradients(copy.deepcopy(quantizable), x), 25)
    assert sqnr(module.eval()(x), quantizable.eval()(x)) > 30


class Differing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.attention = nn.MultiheadAttention(4, 1, dropout=0.1)

    def forward(self, x):
        y = Reverse.apply(self.drop(self.norm(self.fc(x))))
        if y.requires_grad:
            y.register_hook(torch.sign)
        if self.training:
            y = y + torch.randn_like(y)
        z = self.attention(y, y, y, need_weights=False)[0] + nn.functional.linear(x, self.fc.weight.detach())
        return (z, y) if self.training else z


def test_what_will_train_otherwise_is_named_with_its_place(caplog):
    module = Differing()
    module.fc.bias.register_hook(torch.sign)
    prepare(module, torch.randn(3, 4))
    start = inspect.getsourcelines(Differing.forward)[1]
    for words in (
        f"other outputs at {__file__}:{start}",
        f'"Differing" at {__file__}:{start + 5}, `y = y + torch.randn_like(y)`',
        f'"attention" at {__file__}:{start + 6}',
        f"Reverse.backward at {__file__}",
        f'the gradient hook in "Differing" at {__file__}:{start + 3}',
        'the gradient hook of "fc.bias"',
        'no place for "detach"',
    ):
        assert words in caplog.text
    assert '"norm"' not in caplog.text
    assert '"drop"' not in caplog.text


class Adapted(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.base, self.head = nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64).requires_grad_(False)
        self.down, self.up = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)
        self.up.weight.data *= start

    def forward(self, x):
        return self.head(self.base(x) + self.up(self.down(x)))


@pytest.mark.parametrize(("recipe", "start"), [("w8", 0.0), ("int8", 0.0), ("int8", 0.1)])
def test_steps_follow_an_adapter_that_grows(recipe, start, tmp_path):
    module, x = Adapted(start), torch.randn(512, 64)
    with torch.no_grad():
        target = module.head(x @ torch.randn(64, 64) / 2) + 0.2 * torch.randn(512, 64)
    quantizable, _ = prepare(module, x, recipe=recipe)
    calibrate(quantizable, x)
    assert quantizable.result().config.input("up", 1)
    for student in (module, quantizable):
        optimizer = torch.optim.Adam(student.parameters(), 1e-2)
        for _ in range(120):
            optimizer.zero_grad()
            nn.functional.mse_loss(student(x), target).backward()
            optimizer.step()
    quantizable.export(tmp_path / "model.onnx")
    deployed = run_in_runtime(tmp_path / "model.onnx", {"x": x})["output"]
    in_float, quantized = (nn.functional.mse_loss(found, target) for found in (module(x), deployed))
    assert in_float < 0.1 * target.var()
    assert quantized < 2 * in_float

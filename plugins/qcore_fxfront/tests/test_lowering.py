"""Each case runs in torch, in ONNX Runtime and as generated source, at another size than it was captured at."""

import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from qcore.onnx import to_onnx
from qcore.testing import run_in_runtime, sqnr
from qcore_fxfront import prepare


class Case(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def randomized(module):
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if name.endswith("_var") else torch.randn_like(tensor) / 2)
    return module.eval()


def check(module, example, other):
    quantizable, graph = prepare(randomized(module), torch.randn(example), fuse=False)
    onnx.checker.check_model(to_onnx(graph), full_check=True)
    x = torch.randn(other)
    expected = module(x.clone())
    for found in (quantizable(x), run_in_runtime(graph, {"x": x}).values()):
        for index, (wanted, given) in enumerate(zip(expected, found, strict=True)):
            assert (wanted.shape, wanted.dtype) == (given.shape, given.dtype), index
            assert sqnr(wanted, given) > 80, index
    return graph


def each(x, *layers):
    return [layer(x) for layer in layers]


def arithmetic(x):
    whole = (x * 5).long()
    return [
        *(1 - x, x.add(x, alpha=2), 2 / (x.abs() + 1), x**2, 2**x, x.square(), (x.abs() + 1).rsqrt(), -x.exp().log()),
        *(whole // 3, whole % 3, whole / 2, whole.div(3, rounding_mode="trunc"), x // 0.3, x % 0.3, whole * 0.5),
        *(x > 0, whole <= 0.5, whole != 1, ~(x > 0) | (x > 1), (x > 0) * (x < 1), torch.where(x > 0, x > 1, x < -1)),
        *(x.masked_fill(x > 0, -2), torch.where(x > 0, 1.0, -x), x.clamp(max=0.5), x.clamp(x.mean(), None)),
        *(torch.maximum(x, -x), x.floor(), x.sin() * x.cos(), x.double().float(), (-2.0) ** whole.abs().clamp(max=3)),
    ]


def activations(x):
    functions = (F.relu6, F.leaky_relu, F.elu, F.selu, F.softplus, F.hardsigmoid, F.hardswish, F.silu, F.gelu, F.mish)
    return [*(function(x) for function in functions), F.gelu(x, approximate="tanh"), x.softmax(1), x.log_softmax(-1)]


def movement(x):
    batch, length, width = x.shape
    return [
        *(x.view(batch, length, 2, -1), x.flatten(1), x.flatten(0, 1), x.unflatten(2, (2, 4)), x.mT, x[0].T),
        *(x[:, None].expand(-1, 3, -1, -1), x.repeat(2, 1, 1, 2), torch.stack([x, x], -1), torch.cat([x, x.long()], 1)),
        *(*x.chunk(3, -1), *x.split([3, 5], 2), x.unbind(2)[3], x.roll(3, 2), x.flip(1, 2), x[..., :1].squeeze(-1)),
        *(F.pad(x, (1, 2, 0, 1), value=2.0), F.pad(x, (2, 1), mode="reflect"), x[:, -1], x[:, 1 : length - 1, ::3]),
        *(x[:, :, torch.tensor([3, -1])], x[torch.arange(batch)[:, None], torch.arange(length)], x.triu(1)),
        *(x.gather(2, x.argmax(2, keepdim=True)), x.new_full((batch, 2), 3), torch.ones_like(x) * length**-0.5),
        *(x[:, : -(-length // 2)], torch.arange(0, 1, 0.25) * width, x.new_zeros(batch, (length + 1) // 2) + 1),
    ]


def reductions(x):
    return [
        *(x.sum(), x.mean((1, 2), keepdim=True), x.amax(1), *x.min(2), x.max(), (x > 0).sum(1), x.cumsum(1)),
        *((x > 2).any(-1), (x > -2).all(1), F.normalize(x, dim=-1), torch.einsum("btc,bsc->bts", x, x), x @ x.mT),
    ]


def writes(x):
    y = x.clone()
    seen = y[:, :, :2]
    y[:, 0] += 1
    y[..., 1::2] = 3.0
    y[:, 1:3, :4].mul_(2)
    with torch.no_grad():
        z = y.relu()
    return [y, seen * 1, z, x.add_(1).relu_()]


def exporter_slips(x):
    """What torch's ONNX exporter, left to itself, gets wrong."""
    y, positive = x.clone(), x > 0
    y[..., :2] = x[0, 0, :2]
    y[:, -1] = 2.0
    return [
        *(y, x.clone().copy_(x[0, 0]), torch.cat([torch.empty(0), x, x], 1), torch.stack([x, x.long()])),
        *(x.squeeze(), x.squeeze(2), x.long().floor(), positive + (x < -1), positive.masked_fill(x > 1, False)),
        *(F.interpolate(x, scale_factor=2, mode="linear"), F.scaled_dot_product_attention(x, x, x)),
    ]


def attention(x):
    heads = x.unflatten(2, (4, 2)).transpose(1, 2)
    mask = (x[..., 0] > 0)[:, None, :, None] & (x[..., 1] > -1)[:, None, None]
    attend = F.scaled_dot_product_attention
    return [
        attend(heads, heads, heads, is_causal=True),
        attend(heads, heads, heads, mask, scale=0.3),
        attend(heads, heads, heads, torch.where(mask, 0.5, -torch.inf)),
        attend(heads, heads[:, :2], heads[:, 2:], enable_gqa=True),
    ]


def recurrent(x, lstm, gru, rnn):
    y, (hidden, cell) = lstm(x)
    return [y, hidden, cell, *gru(x), *rnn(x)]


SEQUENCES = {
    **{case.__name__: lambda case=case: Case(case) for case in (arithmetic, activations, movement, reductions)},
    **{case.__name__: lambda case=case: Case(case) for case in (writes, exporter_slips, attention)},
    "recurrent": lambda: Case(
        recurrent,
        nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True, dropout=0.5),
        nn.GRU(8, 4, 2),
        nn.RNN(8, 4, nonlinearity="relu", bias=False, batch_first=True),
    ),
    "layers": lambda: Case(
        each,
        *(nn.Linear(8, 3), nn.Linear(8, 3, bias=False), nn.LayerNorm(8), nn.RMSNorm(8)),
        nn.LayerNorm(8, elementwise_affine=False),
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
    ),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_operators_on_sequences_keep_batch_and_length_open(name):
    graph = check(SEQUENCES[name](), (2, 6, 8), (3, 9, 8))
    assert graph.inputs["x"].shape[:2] == ("batch", "length")
    assert not [operation for operation in graph.walk() if "Sequence" in operation.kind]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_on_images():
    layers = (
        *(nn.Conv2d(4, 6, (3, 1), 2, (1, 0), groups=2), nn.Conv2d(4, 4, 2, padding="same", bias=False)),
        *(nn.Conv2d(4, 4, 3, padding=2, dilation=2, padding_mode="replicate"), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, 2)),
        *(nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
        *(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
        *(nn.AdaptiveAvgPool2d(size) for size in (1, 4, (3, 11))),
        *(nn.AdaptiveMaxPool2d(size) for size in (1, 4, (3, 5))),
        *(nn.PReLU(4), nn.PixelShuffle(2), nn.Upsample(scale_factor=2), nn.Upsample((11, 5))),
        *(nn.Upsample((13, 5), mode="bilinear", align_corners=corners) for corners in (False, True)),
        *(nn.Upsample(scale_factor=1.5, mode="bilinear"), nn.Upsample(scale_factor=2, mode="bicubic")),
    )
    check(Case(each, *layers), (1, 4, 8, 8), (3, 4, 8, 8))


def test_rare_operators():
    def rare(x):
        return [*x.topk(3), x.narrow(1, 1, x.shape[1] - 2), x[x > 0].sum(), torch.fft.rfft(x).abs()]

    check(Case(rare), (2, 6, 8), (3, 9, 8))


def test_layers_have_the_forms_that_quantize_and_the_names_of_their_modules():
    def call(x, table, stem, norm, pool, head):
        rows = table.weight[(x[:, 0, 0, :2] > 0).long()]
        return [rows, head(pool(nn.functional.hardswish(norm(stem(x)))).flatten(2).mT)]

    stem, norm = nn.Conv2d(4, 80, 1, bias=False), nn.InstanceNorm2d(80, track_running_stats=True)
    module = Case(call, nn.Embedding(2, 3), stem, norm, nn.AdaptiveAvgPool2d(1), nn.Linear(80, 2))
    graph = check(module, (2, 4, 8, 8), (3, 4, 8, 8))
    kinds = [graph[f"layers.{index}"].kind for index in range(1, 5)]
    assert kinds == ["Conv", "BatchNormalization", "GlobalAveragePool", "MatMul"]
    assert graph["layers.1"].inputs[1:] == ("layers.1.weight",)
    assert all(name in graph.constants for name in graph["layers.2"].inputs[1:])
    assert torch.equal(graph.constants["layers.4.weight"], module.layers[4].weight.T)
    assert [reader.kind for reader in graph.consumers("layers.0.weight")] == ["Gather"]
    assert graph["hardsigmoid"].kind == "HardSigmoid"


def test_torch_cond_keeps_both_branches():
    def choose(x, first, second):
        return [torch.cond(x.sum() > 0, lambda x: first(x), lambda x: second(x).relu(), (x,))]

    module = Case(choose, nn.Linear(4, 4), nn.Linear(4, 4))
    quantizable, graph = prepare(module, torch.ones(2, 4))
    for x, expected in (
        (torch.ones(3, 4), module.layers[0]),
        (-torch.ones(3, 4), lambda x: module.layers[1](x).relu()),
    ):
        assert sqnr(expected(x), quantizable(x)[0]) > 80
        assert sqnr(expected(x), run_in_runtime(graph, {"x": x})["output.0"]) > 80

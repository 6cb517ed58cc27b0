import decimal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qcore import InputError, Quantizer, QuantSpec
from qcore.testing import GraphBuilder, run_in_runtime


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("rounding", "positive", "negative"),
    [
        ("half_even", decimal.ROUND_HALF_EVEN, decimal.ROUND_HALF_EVEN),
        ("half_up", decimal.ROUND_HALF_UP, decimal.ROUND_HALF_DOWN),
        ("half_down", decimal.ROUND_HALF_DOWN, decimal.ROUND_HALF_UP),
        ("half_away", decimal.ROUND_HALF_UP, decimal.ROUND_HALF_UP),
        ("half_toward_zero", decimal.ROUND_HALF_DOWN, decimal.ROUND_HALF_DOWN),
    ],
)
def test_rounding_agrees_with_decimal_on_ties_and_their_neighbours(rounding, positive, negative):
    ties = torch.arange(-4, 4) + 0.5
    values = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    expected = [int(decimal.Decimal(v).quantize(1, positive if v > 0 else negative)) for v in values.tolist()]
    assert Quantizer(QuantSpec(rounding=rounding), torch.tensor(1.0)).encode(values).tolist() == expected


@given(
    bits=st.integers(2, 16),
    signed=st.booleans(),
    symmetric=st.booleans(),
    power_of_two=st.booleans(),
    granularity=st.sampled_from(["tensor", "channel", "block"]),
    axis=st.integers(-1, 2),
    seed=st.integers(0, 99),
)
def test_a_fitted_grid_is_within_half_a_step_and_holds_zero(seed, **fields):
    weight = noise(4, 7, 5, seed=seed) + 0.5
    quantizer = Quantizer(spec := QuantSpec(block=3, **fields)).fit(weight)
    scale, _ = quantizer.grid(weight)
    codes = quantizer.encode(weight).int()
    assert spec.lowest <= codes.min() <= codes.max() <= spec.highest
    assert ((quantizer(weight) - weight).abs() <= scale * 0.51).all()
    assert not quantizer(torch.zeros_like(weight)).any()
    assert not spec.power_of_two or (torch.frexp(scale).mantissa == 0.5).all()


@pytest.mark.parametrize(
    "spec",
    [
        QuantSpec(),
        QuantSpec(signed=False, symmetric=False),
        QuantSpec(16, granularity="channel", axis=1),
        QuantSpec(granularity="block", block=16, symmetric=False),
        QuantSpec(kind="e4m3"),
        QuantSpec(kind="e5m2"),
    ],
    ids=str,
)
def test_fake_quantization_equals_the_runtimes(spec):
    x = noise(40, 8)
    quantizer = Quantizer(spec).fit(x * 0.7)
    net = GraphBuilder(opset=21)
    grid = quantizer.scale, quantizer.zero_point.to(spec.dtype)
    layout = {"axis": spec.axis} | ({"block_size": 16} if spec.granularity == "block" else {})
    y = net.op("DequantizeLinear", net.op("QuantizeLinear", net.input(40, 8), *grid, **layout), *grid, **layout)
    net.graph.outputs[y] = net.graph.inputs["x"]
    assert torch.equal(quantizer(x), run_in_runtime(net.graph, {"x": x}, optimize=False)[y])


def test_the_pair_bound_follows_the_kernels_order_of_summing():
    weight = torch.ones(3, 4, 3, 3) * torch.tensor([1.0, 1, -1, -1])[:, None, None]
    spec = QuantSpec(narrow=True, granularity="channel", pair_bound=True)
    assert Quantizer(spec).fit(weight).encode(weight).abs().max() == 64
    alternating = weight[:, [0, 2, 1, 3]]
    assert Quantizer(spec).fit(alternating).encode(alternating).abs().max() == 127


def test_grouped_scales_follow_the_true_output_channels():
    weight = torch.ones(4, 3, 1, 1)
    weight[2:, 1] = 127
    quantizer = Quantizer(QuantSpec(narrow=True, granularity="channel", axis=1, groups=2)).fit(weight)
    assert quantizer.scale.tolist() == pytest.approx([1 / 127] * 4 + [1, 1 / 127])
    torch.testing.assert_close(quantizer(weight), weight)


def test_gradients_pass_straight_through_and_reach_the_scale():
    x, scale = torch.tensor([0.3, 500.0], requires_grad=True), torch.tensor(1.0, requires_grad=True)
    Quantizer(QuantSpec(), scale)(x).sum().backward()
    assert x.grad.tolist() == [1, 0]
    assert scale.grad.item() == pytest.approx(-0.3 + 127)


@pytest.mark.parametrize("fields", [{"bits": 1}, {"bits": 17}, {"kind": "e4m3", "bits": 4}, {"rounding": "even"}])
def test_impossible_formats_are_refused(fields):
    with pytest.raises(InputError):
        QuantSpec(**fields)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("chosen", [False, True])
def test_a_large_matrix_in_blocks_is_coded_in_pieces_to_the_same_values(monkeypatch, axis, chosen):
    weight = noise(70, 50)
    quantizer = Quantizer(QuantSpec(bits=4, symmetric=False, granularity="block", axis=axis, block=16)).fit(weight)
    if chosen:
        quantizer.codes = quantizer.encode(weight.flip(0))
    codes, values = quantizer.encode(weight), quantizer(weight)

    sizes, grid = [], Quantizer.grid
    monkeypatch.setattr("qcore.quant.quantizer._PIECE", 600)
    monkeypatch.setattr(Quantizer, "grid", lambda self, like: sizes.append(like.numel()) or grid(self, like))
    torch.testing.assert_close(quantizer.encode(weight), codes, rtol=0, atol=0)
    torch.testing.assert_close(quantizer(weight), values, rtol=0, atol=0)
    assert max(sizes) <= 600

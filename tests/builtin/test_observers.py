import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, sqnr

NAMES = ["minmax", "percentile", "mse", "kl"]
UINT8 = qcore.QuantSpec(signed=False, symmetric=False)


def observer(name, *batches, **options):
    made = qcore.Registry(discover=False).get(qcore.ObserverEntry, name).load()(**options)
    for batch in batches:
        made.observe(batch)
    return made


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("width", [50, 20_000])
def test_batch_size_order_and_merging_do_not_change_the_range(name, width):
    data = noise(64, width)
    data[60, 3] = 40
    expected = observer(name, data).range(UINT8)
    for batches in (data.split(1), data.split(8), data.flip(0).split(8)):
        assert observer(name, *batches).range(UINT8) == pytest.approx(expected, abs=1 / 64)
    merged = observer(name, data[:32])
    merged.merge(observer(name, data[32:]))
    assert merged.range(UINT8) == pytest.approx(expected, abs=1 / 64)


def test_percentile_agrees_with_the_quantiles():
    data = noise(100, 1000)
    expected = data.quantile(torch.tensor([0.01, 0.99])).tolist()
    assert observer("percentile", data, percentile=99).range(UINT8) == pytest.approx(expected, abs=0.01)


def test_mse_finds_the_known_best_step_for_a_gaussian():
    # Max (1960): the best uniform quantizer of 16 levels has a step of 0.335.
    spec = qcore.QuantSpec(4)
    quantizer = qcore.Quantizer(spec).set_range(*observer("mse", noise(100, 2000)).range(spec))
    assert float(quantizer.scale) == pytest.approx(0.335, rel=0.06)


@pytest.mark.parametrize("name", ["percentile", "kl"])
def test_a_lone_outlier_is_cut_and_the_bulk_kept(name):
    data = noise(100, 5000)
    data[0, 0] = 60
    low, high = observer(name, data).range(UINT8)
    assert -6 < low < -3
    assert 3 < high < 15


@pytest.mark.parametrize("name", [*NAMES, "diffs"])
@pytest.mark.parametrize("mask", [-torch.inf, torch.finfo(torch.float32).min])
def test_masks_do_not_widen_a_range(name, mask):
    data = noise(4, 20_000)
    data[:, ::2] = mask
    assert -5 < observer(name, data).range(UINT8)[0] < -2


@pytest.mark.parametrize("name", NAMES)
def test_every_observer_takes_sequences_of_any_length_and_dead_values(name):
    net = GraphBuilder()
    hidden = net.linear(net.input(1, "tokens", 16), 16)
    dead = net.op("Relu", net.op("Sub", hidden, torch.tensor(100.0)))
    graph = net.build(y := net.op("Add", net.linear(hidden, 8), net.linear(dead, 8)))
    feeds = [{"x": net.random(1, length, 16)} for length in (3, 7, 12)]
    result = qcore.quantize(graph, feeds, {"extends": "int8", "activations": {"dynamic": False, "observer": name}})
    assert all(0 < quantizer.scale.min() < torch.inf for quantizer in result.config.quantizers())
    assert sqnr([qcore.Executor(graph).run(f)[y] for f in feeds], [result.run(f)[y] for f in feeds]) > 22


@pytest.mark.parametrize(("centre", "most"), [(0, 1e-6), (127.5, 0.125)])
def test_pixels_lie_on_the_codes_or_at_least_not_midway_between_them(centre, most):
    net = GraphBuilder()
    graph = net.build(net.conv(net.input("batch", 3, 16, 16), 8, name="stem"))
    pixels = (128 + 45 * torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))).round().clamp(0, 255)
    x = (pixels - centre) / 127.5
    quantizer = qcore.quantize(graph, [{"x": x}], {"extends": "int8", "activations": {"dynamic": False}}).config.input(
        "stem"
    )
    assert ((quantizer(x) - x) * 127.5).square().mean() < most  # midway, it would be a quarter

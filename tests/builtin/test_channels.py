import pytest
import torch

import qcore
from qcore import Quantizer, QuantSpec
from qcore.calibration import ChannelMoments, InputScaling, observe_inputs
from qcore.calibration.channels import RowDraw
from qcore.testing import GraphBuilder


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("weights", "inputs"),
    [
        (QuantSpec(bits=4, granularity="block", block=16), None),
        (None, QuantSpec(signed=False, symmetric=False)),
        (QuantSpec(granularity="channel", axis=1), QuantSpec(signed=False, symmetric=False, dynamic=True)),
        (None, QuantSpec(signed=False, symmetric=False, dynamic=True, granularity="row")),
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_the_estimated_noise_is_that_of_the_real_product(weights, inputs, sparse):
    rows, weight = random(512, 64) * random(64, seed=1).exp(), random(64, 96, seed=2)
    if sparse:  # as behind a Relu that seldom opens
        rows = rows.abs() * (random(512, 64, seed=4) > 1.2)
    factors = (0.3 * random(64, seed=3)).exp()  # mild, as values that all round to zero are meant to count for more
    sides = [
        Quantizer(spec).fit(side)(side) if spec else side
        for spec, side in ((inputs, rows / factors), (weights, weight * factors[:, None]))
    ]
    real = float((sides[0] @ sides[1] - rows @ weight).square().sum(1).mean())
    net = GraphBuilder()
    graph = net.build(net.op("MatMul", net.input("batch", 64), weight))
    found = InputScaling(qcore.Executor(graph).layers())
    found.observe(rows)
    assert float(found.noises([factors], [(weights, inputs)], centred=False)) == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize("batch", [1, 5, 20])
def test_moments_do_not_depend_on_batches_or_cancel_at_a_large_mean(batch):
    values, moments = random(20, 3, 4) + 1e3, ChannelMoments((3, 1))
    for part in values.split(batch):
        moments.observe(part)
    assert torch.allclose(moments.variance.flatten(), values.double().var((0, 2), correction=0), rtol=1e-3)
    assert torch.equal(moments.low.flatten().float(), values.amin((0, 2)))


def test_drawn_rows_are_few_and_come_from_early_and_late_batches():
    drawn = RowDraw(64)
    for batch in torch.arange(4000.0).reshape(40, 100, 1):
        drawn.observe(batch)
    assert drawn.rows.shape == (64, 1)
    assert 20 < (drawn.rows < 2000).sum() < 44


@pytest.mark.parametrize("dynamic", [False, True])
def test_padding_counts_only_in_a_range_that_is_taken_at_run_time(dynamic):
    net = GraphBuilder()
    x, mask = net.input("batch", 6, 8), net.input("batch", 6, name="attention_mask", dtype=torch.int64)
    graph = net.build(net.op("MatMul", x, net.random(8, 8), name="layer"), net.op("Identity", mask))
    real = torch.arange(6) < torch.tensor([[2], [5]])
    values = random(2, 6, 8).where(real[..., None], 100.0)
    job = qcore.start(graph, [{x: values, mask: real.long()}], recipe="float")
    found = InputScaling(job.executor().layers(), dynamic=dynamic)
    observe_inputs(job, job.samples, {job.graph["layer"]: found.observe})
    torch.testing.assert_close(found.whole.mean.float(), values[real].mean(0))
    assert torch.equal(found.whole.high.float(), (values.flatten(0, 1) if dynamic else values[real]).amax(0))

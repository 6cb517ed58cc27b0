import pytest
import torch

import qcore
from qcore.builtin.calibrate.voting import Diffs, Isotone
from qcore.testing import GraphBuilder

INT8, UINT8 = qcore.QuantSpec(), qcore.QuantSpec(signed=False, symmetric=False)


def fitted(observer, spec, *batches):
    for batch in batches:
        observer.observe(batch)
    return qcore.Quantizer(spec).set_range(*observer.range(spec))


def on_dpu(graph, feeds, observer):
    recipe = {"weights": {"bits": 8}, "activations": {"bits": 8, "observer": observer}}
    skipped = dict.fromkeys(["scale-channels", "balance-rounding", "bias-correction", "step-back"], False)
    return qcore.quantize(graph, feeds, recipe | {"extends": "int8", "passes": skipped}, backend="dpu")


def ramp(peak):
    return torch.linspace(-peak, peak, 10_001)[None]


@pytest.mark.parametrize("spec", [INT8, UINT8, qcore.QuantSpec(narrow=True, power_of_two=True)])
@pytest.mark.parametrize(("outlier", "step"), [(1.3, 2**-7), (1.5, 2**-6)])
def test_diffs_clips_an_outlier_only_where_that_costs_less_than_a_coarser_step(spec, outlier, step):
    # Halving a step of 1/64 saves 10,001 * (3/4) / 64² / 12 = 0.153, which is what clipping 1.38 to 127/128 costs.
    data = ramp(0.9)
    data[0, 0] = outlier
    assert fitted(Diffs(), spec, data).scale == step


@pytest.mark.parametrize(("peaks", "step"), [([0.9, 7, 0.9, 0, 0, 0], 2**-7), ([0.9, 7], 2**-4), ([7, 0.9, 7], 2**-4)])
def test_diffs_takes_the_step_of_most_batches_and_the_coarser_of_a_tie(peaks, step):
    merged, other = Diffs(), Diffs()
    fitted(other, INT8, *map(ramp, peaks[1:]))
    merged.merge(other)
    assert fitted(merged, INT8, ramp(peaks[0])).scale == step


def test_diffs_serves_other_widths():
    assert fitted(Diffs(), qcore.QuantSpec(16), ramp(0.9)).scale == 2**-15
    assert fitted(Diffs(), UINT8, ramp(0.9).abs()).scale == 2**-8
    assert fitted(Diffs(bits=4), qcore.QuantSpec(4), ramp(0.9)).scale == 2**-3
    with pytest.raises(qcore.InputError, match="diffs:bits=4"):
        fitted(Diffs(), qcore.QuantSpec(4), ramp(0.9))


def test_small_values_do_not_outvote_a_large_one_that_shares_their_scale():
    net = GraphBuilder()
    x = net.input(1, 4, 8, 8)
    weights = [torch.eye(4)[:, :, None, None] * gain for gain in (0.5, 0.4, 7)]
    joined = net.op("Concat", *(net.op("Conv", x, weight) for weight in weights), axis=1)
    graph = net.build(y := net.op("Conv", joined, torch.eye(12)[:, :, None, None]))
    feed = {"x": torch.linspace(-0.9, 0.9, 256).reshape(1, 4, 8, 8)}
    result = on_dpu(graph, [feed], "diffs")
    assert result.config.source(result.graph, joined).scale == 2**-4
    assert float(result.run(feed)[y].max()) == pytest.approx(6.3, abs=0.1)


@pytest.mark.parametrize("spec", [INT8, UINT8])
@pytest.mark.parametrize("shift", [0, -3])
def test_isotone_keeps_a_top_class_that_the_full_range_ties(spec, shift):
    scores = torch.tensor([[-90, 1.0, 1.1], [2.1, 2.0, -5], [0.5, 200, 0]]) + shift
    full = qcore.Quantizer(spec).fit(scores)(scores).topk(2).values
    assert (full[:, 0] == full[:, 1]).any()
    merged, other = Isotone(axis=1), Isotone(axis=1)
    other.observe(scores[:2, :, None])
    merged.merge(other)
    quantizer = fitted(merged, spec, scores[2:, :, None])
    top = quantizer(scores).topk(2)
    assert (top.values[:, 0] > top.values[:, 1]).all()
    assert top.indices[:, 0].tolist() == [2, 0, 1]
    assert quantizer.scale == fitted(Isotone(), spec, scores).scale


def test_isotone_takes_masks_and_values_without_classes_and_names_a_wrong_axis():
    masked = torch.tensor([[2.54, -torch.inf, -torch.inf], [1, 0, -torch.inf]])
    for scores in (masked, masked[:, :1]):
        assert float(fitted(Isotone(), INT8, scores).scale) == pytest.approx(0.02)
    with pytest.raises(qcore.InputError, match=r"axis=2.*\[2, 3\]"):
        Isotone(axis=2).observe(masked)


def test_isotone_in_a_recipe_keeps_the_top_class_and_leaves_features_unclipped():
    net = GraphBuilder()
    graph = net.build(y := net.op("Gemm", net.input(1, 3), torch.diag(torch.tensor([40, 1, 1.0]))))
    feeds = [{"x": torch.tensor([row])} for row in ([2, 0, -1.0], [0, 1, 1.2], [0, -2, 1.0])]
    found = {}
    for name in ("minmax", "isotone"):
        result = on_dpu(graph, feeds, name)
        found[name] = torch.cat([result.run(feed)[y] for feed in feeds])
    assert found["minmax"][1, 1] == found["minmax"][1, 2]
    assert found["isotone"].argmax(1).tolist() == [0, 2, 2]
    assert float(result.config.input(graph.producer(y))(torch.tensor(-2.0))) == pytest.approx(-2, abs=0.05)

import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime, runtime_kernels, sqnr
from qcore_blocktune import state
from qcore_blocktune.descent import Descent
from qcore_blocktune.learned import LearnedRange
from qcore_blocktune.pacing import measured_reaches

W4 = {"weights": {"bits": 4, "block": 16}}
W4A4 = {"weights": {"bits": 4}, "activations": {"bits": 4}}
NOTHING = dict.fromkeys(("weight_scales", "activation_scales", "biases", "norms"), False)


def distil(graph, feeds, recipe=W4A4, passes=(), **options):
    return qcore.quantize(graph, feeds, recipe, passes=[*passes, ("distil", {"epochs": 2} | options)])


def tensors(result):
    return {key: value for key, value in state.capture(result.config, result.graph.walk()).items() if value is not None}


def codes(result, layer):
    return result.config.input(layer, 1).encode(result.graph.constant(result.graph[layer], 1))


@pytest.fixture
def normed():
    net = GraphBuilder()
    x = net.op("LayerNormalization", net.input("batch", 32), net.random(32).exp(), net.random(32), name="norm")
    return net.build(net.linear(x, 8, bias=False, name="layer")), net.samples(33, 16)


@pytest.mark.parametrize("option", ["weight_scales", "activation_scales", "biases"])
def test_each_part_helps_on_unseen_samples_and_the_codes_stay(resnet, option):
    graph, (*feeds, first, second) = resnet(units=1, feeds=18)
    unseen = {"x": torch.cat([first["x"], second["x"]])}
    ranges = {"activations": {"bits": 4, "observer": "minmax"}} if option == "activation_scales" else {}
    nearest = qcore.quantize(graph, feeds, {"weights": {"bits": 4}, **ranges})
    tuned = qcore.quantize(nearest, feeds, passes=[("distil", NOTHING | {option: True, "epochs": 2})])
    (expected,) = qcore.Executor(graph).run(unseen).values()
    before, after = (sqnr(expected, *result.run(unseen).values()) for result in (nearest, tuned))
    assert after > before + 0.1
    assert all(torch.equal(codes(tuned, layer), codes(nearest, layer)) for layer in ("stem", "unit0.a", "head"))


def test_a_wandering_by_the_measured_reaches_adds_three_percent_to_the_loss():
    weak, strong = torch.zeros(2, 4000).unbind()
    parameters = [weak.requires_grad_(), strong.requires_grad_()]
    errors = torch.randn(2, 4000, generator=torch.Generator().manual_seed(0))
    reaches = measured_reaches(parameters, lambda: (errors + torch.stack([10 * weak, 200 * strong])).square().mean())
    assert [10 * reaches[0], 200 * reaches[1]] == pytest.approx([0.03**0.5] * 2, rel=0.1)
    assert not weak.any()


def test_a_zero_point_gets_the_gradient_of_what_is_clipped():
    plain = qcore.Quantizer(qcore.QuantSpec(bits=4, signed=False, symmetric=False)).set_range(-1.0, 2.0)
    learned, x = LearnedRange(plain, None), torch.tensor([-3.0, 0.3, 5.0])
    assert torch.equal(learned(x), plain(x))
    (learned(x) @ torch.tensor([1.0, 10.0, 100.0])).backward()
    assert float(learned.shift.grad) == pytest.approx(-3 * 101)  # a shift by all codes lowers both ends by the range


def test_a_norm_is_trained_and_the_float_function_stays(normed):
    graph, (unseen, *feeds) = normed
    nearest, tuned = qcore.quantize(graph, feeds, W4), distil(graph, feeds, W4, **NOTHING | {"norms": True}, rate=4)
    (expected,) = qcore.Executor(graph).run(unseen).values()
    assert sqnr(expected, *tuned.run(unseen).values()) > sqnr(expected, *nearest.run(unseen).values()) + 0.3
    assert sqnr(expected, *qcore.Executor(tuned.graph).run(unseen).values()) > 100
    assert_matches_runtime(tuned, [unseen])


def test_a_worse_model_is_rolled_back_with_its_norms(normed):
    nearest, tuned = qcore.quantize(*normed, W4), distil(*normed, W4, rate=1000, epochs=0.1)
    assert tuned.report["details"]["distil"]["outcome"] == "rolled back"
    assert "distil was rolled back" in str(tuned)
    torch.testing.assert_close(tensors(tuned), tensors(nearest), rtol=0, atol=0)
    torch.testing.assert_close(dict(tuned.graph.constants), dict(nearest.graph.constants), rtol=0, atol=0)


def test_a_language_model_gets_a_lower_divergence_and_no_further_operation(decoder):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    graph, feeds = decoder(layers=1)
    nearest, tuned = qcore.quantize(graph, feeds, W4 | {"by_task": True}), distil(graph, feeds, W4 | {"by_task": True})
    assert tuned.report["outputs"][0]["error"] < 0.97 * nearest.report["outputs"][0]["error"]
    files = [assert_matches_runtime(result, feeds[:1]) for result in (nearest, tuned)]
    assert len(files[0].graph.node) == len(files[1].graph.node)


def test_the_pair_bound_and_a_fused_relu6_are_kept():
    net = GraphBuilder()
    x = net.op("Clip", net.conv(net.input("batch", 16, 12, 12), 32, name="a"), torch.tensor(0.0), torch.tensor(1.0))
    graph, feeds = net.build(net.conv(x, 32, name="b")), net.samples(8)
    clipping = {"name": "b", "activations": {"observer": "percentile:percentile=98"}}  # which leaves much to gain
    tuned = distil(graph, feeds, {"weights": {"bits": 8}, "activations": {"bits": 8}, "rules": [clipping]})
    assert tuned.report["details"]["distil"]["outcome"] == "kept"
    assert tuned.config.input("b", 1).spec.pair_sums(codes(tuned, "b").float()).max() <= 128
    assert tuned.config.input("b").scale * 255 <= 1 + 1e-6
    kernels = runtime_kernels(assert_matches_runtime(tuned, feeds[:1]))
    assert kernels["QLinearConv"] == 2
    assert not kernels["Clip"]


def test_little_memory_keeps_less_for_the_gradients_and_gives_the_same_result(resnet):
    results, kept = [], []
    for memory in (1 << 30, 1):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.nbytes) or x, lambda x: x):
            results.append(distil(*resnet(units=4, feeds=4), memory=memory, norms=False))
        kept.append(sum(sizes))
    assert kept[1] < kept[0] / 3
    assert results[0].report["details"]["distil"]["outcome"] == "kept"
    torch.testing.assert_close(*map(tensors, results))


def test_a_killed_run_resumes_with_the_same_result(resnet, tmp_path, monkeypatch):
    model = resnet(units=1, feeds=20)  # of which 14 are trained on
    unbroken, steps, step = distil(*model), [], Descent._step

    def step_or_die(*given):
        if len(steps) == 20:
            steps.append("killed")
            raise KeyboardInterrupt
        steps.append(step(*given))

    monkeypatch.setattr(Descent, "_step", step_or_die)
    with pytest.raises(KeyboardInterrupt):
        distil(*model, checkpoint=tmp_path)
    resumed = distil(*model, checkpoint=tmp_path)
    assert len(steps) - 21 == 28 - 16
    torch.testing.assert_close(tensors(resumed), tensors(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(("options", "words"), [({"epochs": 0}, '"epochs" must be'), (NOTHING, "nothing to learn")])
def test_a_wrong_option_is_refused_before_any_work(resnet, options, words):
    with pytest.raises(qcore.InputError, match=words):
        qcore.start(*resnet(), recipe=W4A4, passes=[("distil", options)])

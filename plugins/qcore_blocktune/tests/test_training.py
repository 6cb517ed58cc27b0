import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, assert_matches_runtime

W4A4 = {"weights": {"bits": 4}, "activations": {"bits": 4}}
NOTHING = {"rounding": "fixed", "weight_scales": False, "activation_scales": False, "biases": False}


def parts(config):
    weight, activation = config.input("unit0.b", 1), config.input("unit0.b", 0)
    return {
        "rounding": weight.codes,
        "weight_scales": weight.scale,
        "activation_scales": activation.scale,
        "biases": config.corrections.get("unit0.b"),
    }


@pytest.mark.parametrize(
    ("option", "value"),
    [("rounding", "adaround"), ("rounding", "straight-through"), *((name, True) for name in list(NOTHING)[1:])],
)
def test_each_option_learns_its_own_part_and_lowers_the_loss(resnet, option, value):
    nearest = qcore.quantize(*resnet(units=1, head=False), W4A4)
    for layer in ("unit0.a", "unit0.b"):
        quantizer = nearest.config.input(layer, 1)
        quantizer.codes = quantizer.encode(nearest.graph.constant(nearest.graph[layer], 1))
    settings = NOTHING | {option: value, "iterations": 60, "layers": ["unit0.*"]}
    tuned = qcore.quantize(nearest, resnet(units=1, head=False)[1], passes=[("blocktune", settings)])
    (block,) = tuned.report["details"]["blocktune"]["blocks"]
    assert block["after"] < 0.995 * block["before"]
    before, after = parts(nearest.config), parts(tuned.config)
    same = {name for name in before if before[name] is after[name] or _equal(before[name], after[name])}
    assert same == before.keys() - {option}


def _equal(first, second):
    return first is not None and second is not None and torch.equal(first, second)


def test_adaround_chooses_only_between_the_two_neighbours(resnet):
    result = qcore.quantize(
        *resnet(), W4A4, passes=["blocktune:iterations=80,rounding=adaround,weight_scales=false,rate=4"]
    )
    quantizer, weight = result.config.input("unit0.a", 1), result.graph.constant(result.graph["unit0.a"], 1)
    distance = ((quantizer(weight) - weight) / quantizer.grid(weight)[0]).abs()
    assert 0.5 < distance.max() <= 1 + 1e-5


@pytest.mark.parametrize("options", ["drop=0.5", "size=3,overlap=true"])
def test_a_trained_model_is_better_and_runs_as_simulated(resnet, options):
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    graph, feeds = resnet()
    result = qcore.quantize(graph, feeds, W4A4, passes=[f"blocktune:iterations=120,{options}"])
    details = result.report["details"]["blocktune"]
    assert details["after"] < 0.7 * details["before"]
    assert sum(block["iterations"] for block in details["blocks"]) == 120
    assert_matches_runtime(result, feeds[:2], min_sqnr=25)


def test_a_block_with_more_error_gets_more_iterations(resnet):
    recipe = {"weights": {"bits": 8}, "rules": [{"name": "unit1.*", "weights": {"bits": 3}}]}
    blocks = qcore.quantize(*resnet(), recipe, passes=["blocktune:iterations=40"]).report["details"]["blocktune"]
    assert {block["name"]: block["iterations"] for block in blocks["blocks"]}["unit1.a"] > 32


def test_a_shared_quantizer_belongs_to_the_first_block_and_a_fixed_range_to_none(resnet):
    recipe = W4A4 | {"rules": [{"name": "unit0.a", "activations": {"output_range": [0, 6]}}]}
    nearest = qcore.quantize(*resnet(), recipe)
    tuned = qcore.quantize(nearest, resnet()[1], passes=["blocktune:iterations=20,layers=unit0.a"])
    scales = [
        [config.input(layer).scale for layer in ("unit0.a", "unit0.b", "unit1.a")]
        for config in (nearest.config, tuned.config)
    ]
    assert list(map(torch.equal, *scales)) == [True, True, False]


def test_blocks_with_several_inputs_and_outputs_and_dynamic_ranges_train(decoder):
    recipe = {"weights": {"bits": 4}, "activations": {"dynamic": True}}
    details = qcore.quantize(*decoder(layers=1), recipe, passes=["blocktune:iterations=60"]).report["details"]
    assert all(block["after"] < block["before"] for block in details["blocktune"]["blocks"][:2])


def test_an_operator_without_gradients_inside_a_block_is_no_obstacle():
    net = GraphBuilder()
    x = net.conv(net.input("batch", 4, 6, 6), 4)
    odd = net.op("LRN", net.op("MeanVarianceNormalization", net.conv(x, 4)), size=3)
    graph = net.build(net.op("Add", net.conv(odd, 4), x))
    details = qcore.quantize(graph, net.samples(16), W4A4, passes=["blocktune:iterations=40"]).report["details"]
    assert details["blocktune"]["after"] < details["blocktune"]["before"]


def test_a_transposed_convolution_is_trained():
    pytest.importorskip("onnxruntime", minversion="1.23")  # older ones cannot widen 4-bit codes
    net = GraphBuilder()
    graph = net.build(net.op("ConvTranspose", net.input("batch", 64, 4, 4), net.random(64, 3, 2, 2), group=2))
    feeds = [{"x": feed["x"] + 2} for feed in net.samples(32)]
    result = qcore.quantize(graph, feeds, {"weights": {"bits": 4}}, passes=["gptq", "blocktune:iterations=200"])
    assert result.report["details"]["blocktune"]["after"] < 0.7 * result.report["details"]["blocktune"]["before"]
    assert_matches_runtime(result, feeds[:1])


@pytest.mark.parametrize(
    ("choice", "words"),
    [
        ("blocktune:iterations=0", '"iterations" must be finite and above 0'),
        ("blocktune:drop=1.5", "probability"),
        ("blocktune:cache=ram", "cache"),
        ("blocktune:rounding=fixed,biases=no,weight_scales=no,activation_scales=no", "nothing to learn"),
        ("gptq:damping=-1", '"damping" must be finite and at least 0'),
        ("gptq:time_limit=0", "time_limit"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(resnet, choice, words):
    with pytest.raises(qcore.InputError, match=words):
        qcore.start(*resnet(), recipe=W4A4, passes=[choice])

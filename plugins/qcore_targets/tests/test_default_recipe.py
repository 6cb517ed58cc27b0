"""On an NPU, the default spends time on the floor of a classifier only within a budget."""

from dataclasses import replace

import pytest

import qcore
from qcore.testing import GraphBuilder


def classifier(gain):
    """An offset leaves its input few codes, which only 16 bits mend. The divergence grows with the logits' `gain`."""
    net = GraphBuilder()
    weight = net.random(16, 64, scale=0.25)
    hidden = net.op("Relu", net.op("Gemm", net.input("batch", 16), weight, -150 * weight.sum(0)))
    head = net.random(64, 10, scale=gain / 8)
    graph = net.build(net.graph.add("Gemm", [hidden, head], ["logits"]).outputs[0])
    return graph, [{"x": feed["x"] + 150} for feed in net.samples(8, size=16)]


@pytest.mark.parametrize(
    ("gain", "settings", "steps_back"),
    [
        (1, {}, False),
        (6, {}, True),
        (1, {"min_sqnr": 21}, True),
        (1, {"passes": ["step-back:extra_time=5"]}, True),
        (1, {"recipe": "int8"}, True),
    ],
    ids=["only the floor", "the task's limit", "the user's floor", "a larger budget", "int8"],
)
def test_what_is_worth_16_bits(gain, settings, steps_back):
    result = qcore.quantize(*classifier(gain), backend="qnn", **settings)
    assert any(quantizer.spec.bits == 16 for quantizer in result.config.quantizers()) == steps_back
    if not steps_back:
        assert "below the floor of 21 dB" in str(result)
        assert "Try: --min-sqnr 21" in str(result)
        assert "Try: --skip step-back" in str(result)


@pytest.mark.parametrize(
    ("backend", "recipe"), [("qnn", "int8-npu"), ("dpu", "int8-npu-per-tensor"), ("openvino", "int8")]
)
def test_the_default_follows_the_chip(backend, recipe):
    assert qcore.start(*classifier(1), backend=backend).recipe.name.split()[0] == recipe


def test_no_gate_is_opened_for_a_chip_without_an_integer_mul():
    pytest.importorskip("qcore_equalize")
    net = GraphBuilder()
    sizes = net.random(16, 1, 1, 1, scale=1.5).exp()
    x = net.op("HardSwish", net.op("Conv", net.input("batch", 4, 8, 8), net.random(16, 4, 1, 1) * sizes))
    graph = net.build(net.op("Conv", x, net.random(16, 1, 3, 3) / sizes, group=16))
    recipe = {"weights": {"bits": 8}, "activations": {"bits": 8}}
    for lacking, added in (((), 2), (("Mul",), 0)):
        job = qcore.start(graph, net.samples(4), recipe=recipe, backend="qnn")
        job.target = replace(job.target, requantizing=job.target.requantizing.difference(lacking))
        job.run_pass("equalize-activations")
        assert len(job.graph.operations) == len(graph.operations) + added

import math

import onnx
import pytest
import torch
from torch.nn import functional

import qcore
from qcore.testing import GraphBuilder, run_in_runtime, sqnr

HARD = ["hard-activations"]
number = torch.tensor


def erf_gelu(net, x):
    gate = net.op("Add", net.op("Erf", net.op("Div", x, number(math.sqrt(2)))), number(1.0))
    return net.op("Mul", net.op("Mul", x, number(0.5)), gate)


def tanh_gelu(net, x):
    inner = net.op("Add", x, net.op("Mul", net.op("Pow", x, number(3.0)), number(0.044715)))
    gate = net.op("Add", net.op("Tanh", net.op("Mul", inner, number(math.sqrt(2 / math.pi)))), number(1.0))
    return net.op("Mul", net.op("Mul", x, gate), number(0.5))


def hard_gelu(x):
    return functional.hardswish(2 * x) / 2


ACTIVATIONS = {
    "silu": (lambda net, x: net.op("Mul", x, net.op("Sigmoid", x)), functional.hardswish),
    "sigmoid": (lambda net, x: net.op("Sigmoid", x), functional.hardsigmoid),
    "gelu": (lambda net, x: net.op("Gelu", x), hard_gelu),
    "erf": (erf_gelu, hard_gelu),
    "tanh": (tanh_gelu, hard_gelu),
}


def between_layers(activation):
    net = GraphBuilder(opset=20)
    before = net.conv(net.input("batch", 3, 8, 8), 16)
    return net.build(net.conv(activation(net, before), 16, 1, name="last")), net.samples(16), before


@pytest.mark.parametrize("backend", ["dpu", "onnxruntime"])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_file_has_the_hard_form_and_float_runs_the_smooth_one(name, backend, tmp_path):
    activation, hard = ACTIVATIONS[name]
    graph, feeds, before = between_layers(activation)
    result = qcore.quantize(graph, feeds[:2], "float", backend, HARD)
    result.export(path := tmp_path / "out.onnx")
    assert {node.op_type for node in onnx.load(path).graph.node} <= {"Conv", "Mul", "HardSigmoid"}
    swapped = hard(qcore.Executor(graph).run(feeds[0], [before])[before])
    expected = functional.conv2d(swapped, *(graph.constant(graph["last"], index) for index in (1, 2)))
    (found,), (original,) = (run_in_runtime(model, feeds[0]).values() for model in (path, graph))
    assert sqnr(expected, found) > 100
    result.save(tmp_path / "run.qcore")
    assert sqnr(original, *qcore.Executor(qcore.load(tmp_path / "run.qcore")).run(feeds[0]).values()) > 100


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_it_all_runs_on_the_dpu_and_the_figures_are_against_the_original(name, verify):
    graph, feeds, _ = between_layers(ACTIVATIONS[name][0])
    result = qcore.quantize(graph, feeds[:1], backend="dpu", passes=HARD, min_sqnr=60)
    verdict = verify(result, feeds[:1])
    assert (verdict["broken_rules"], verdict["details"]["unsupported"]) == ([], [])
    measured = sqnr(*(list(side.values()) for side in (run_in_runtime(graph, feeds[0]), *verdict["outputs"])))
    assert result.report["outputs"][0]["sqnr_db"] == pytest.approx(measured, abs=0.5)


def test_the_summary_says_what_the_swap_cost(tmp_path):
    graph, feeds, _ = between_layers(ACTIVATIONS["silu"][0])
    result = qcore.quantize(graph, feeds[:1], "float", passes=HARD)
    result.export(tmp_path / "out.onnx")
    cost = sqnr(*(list(run_in_runtime(model, feeds[0]).values()) for model in (graph, tmp_path / "out.onnx")))
    assert result.report["details"]["hard-activations"]["outputs"][0]["sqnr_db"] == pytest.approx(cost, abs=0.1)
    assert "hard-activations swapped 1 SiLU; that alone" in str(result)


def test_distil_wins_some_of_it_back():
    if not qcore.Registry().find(qcore.PassEntry, "distil"):
        pytest.skip("qcore-blocktune is not installed")
    graph, feeds, _ = between_layers(ACTIVATIONS["silu"][0])

    def measured(*passes):
        result = qcore.quantize(graph, feeds[1:], "w8", passes=[*HARD, *passes])
        return sqnr(*(list(side.values()) for side in (run_in_runtime(graph, feeds[0]), result.run(feeds[0]))))

    assert measured("distil") > measured() + 0.5


def test_scores_keep_their_sigmoid_unless_it_is_named():
    net = GraphBuilder()
    graph = net.build(net.op("Sigmoid", net.conv(net.input("batch", 3, 4, 4), 4), name="scores"))
    for option, kind in (("", "Sigmoid"), (":layers=scores", "HardSigmoid")):
        assert qcore.quantize(graph, recipe="float", passes=[HARD[0] + option]).graph["scores"].kind == kind


def test_a_chip_without_a_hard_sigmoid_refuses_the_pass(tmp_path):
    (tmp_path / "chip.toml").write_text('[operators]\nwhole_graph = true\nlayers = "Conv"')
    graph, feeds, _ = between_layers(ACTIVATIONS["silu"][0])
    with pytest.raises(qcore.InputError, match="chip has no HardSigmoid"):
        qcore.start(graph, feeds, backend=tmp_path / "chip.toml", passes=HARD)

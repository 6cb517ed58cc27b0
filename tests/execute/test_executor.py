from collections import Counter

import pytest
import torch

import qcore
from qcore import Executor, InputError, Quantizer, ValueType
from qcore.accuracy import Sqnr, compare, output_noise
from qcore.execute import Frontier
from qcore.graph import Body
from qcore.testing import GraphBuilder, run_in_runtime, sqnr


def residual(blocks):
    net = GraphBuilder()
    x = net.input("batch", 4, 6, 6)
    for _ in range(blocks):
        x = net.op("Tanh", net.op("Add", x, net.conv(net.op("Relu", net.conv(x, 4)), 4)))
    return net, net.build(x), x


def test_a_feed_may_name_any_value_and_only_what_is_needed_runs():
    net, graph, y = residual(2)
    (feed,), middle, ran = net.samples(1), graph["Tanh"].outputs[0], []
    values = Executor(graph).run(feed, [middle, y])
    again = Executor(graph).run({middle: values[middle]}, watch=lambda operation, *_: ran.append(operation.name))
    assert torch.equal(again[y], values[y])
    assert ran == ["Conv_2", "Relu_1", "Conv_3", "Add_1", "Tanh_1"]


def test_one_layers_format_can_be_set_by_hand():
    net, graph, y = residual(1)
    (feed,), conv, config = net.samples(1), graph["Conv"], qcore.QuantConfig()
    quantizer = Quantizer(qcore.QuantSpec(3)).fit(graph.constant(conv, 1))
    config.set_input(conv, 1, quantizer)
    baked = graph.copy()
    baked.set_constant(baked["Conv"], 1, quantizer(graph.constant(conv, 1)))
    assert sqnr(run_in_runtime(baked, feed)[y], Executor(graph, config).run(feed)[y]) > 100
    assert sqnr(run_in_runtime(graph, feed)[y], Executor(graph, config).run(feed)[y]) < 40


def test_errors_name_the_input_the_value_or_the_operation():
    _, graph, _ = residual(1)
    with pytest.raises(InputError, match='lacks the input "x"; it has "z"'):
        Executor(graph).run({"z": torch.zeros(1)})
    with pytest.raises(InputError, match='did you mean "Relu_out"'):
        Executor(graph).run({"x": torch.zeros(1, 4, 6, 6)}, ["relu_output"])
    with pytest.raises(InputError, match=r'Conv "Conv" failed on inputs of shape \[1, 5, 6, 6\]'):
        Executor(graph).run({"x": torch.zeros(1, 5, 6, 6)})


def test_operators_that_nothing_runs_are_listed_together_before_any_sample_is_read():
    net = GraphBuilder()
    y = net.op("Twist", net.op("Warp", net.input(1, 4), domain="acme"), domain="acme")
    net.graph.outputs[y] = ValueType(torch.float32, (1, 4))
    with pytest.raises(InputError, match=r"acme.Twist, acme.Warp.*qcore_operators.*--custom-ops"):
        qcore.quantize(net.graph, "missing.npz")


def test_a_plugins_operator_runs_and_its_weight_is_quantized():
    net = GraphBuilder()
    y = net.op("Project", net.input(2, 32), net.random(16, 32), domain="acme")
    net.graph.outputs[y] = ValueType(torch.float32, (2, 16))
    entry = qcore.OperatorEntry("Project", lambda x, w: x @ w.T, domain="acme", weights=[qcore.WeightInput(1, 0)])
    result = qcore.quantize(net.graph, net.samples(), registry=qcore.Registry([entry]))
    assert result.config.input("Project", 1).scale.shape == (16,)
    assert 35 < result.report["outputs"][0]["sqnr_db"] < 60


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_the_frontier_runs_each_operation_once_a_feed_and_gives_the_whole_runs_values(limit, monkeypatch):
    net, graph, y = residual(5)
    feeds, executor, runs = net.samples(3), Executor(graph), Counter()
    expected, apply = [executor.run(feed)[y] for feed in feeds], executor.apply
    monkeypatch.setattr(executor, "apply", lambda op, inputs: (runs.update([op.name]), apply(op, inputs))[1])
    with Frontier({"float": executor}, feeds, cache_limit=limit) as frontier:
        for operation in [*graph.operations[::2], None]:
            frontier.advance(operation)
        assert all(torch.equal(frontier.run("float", index, [y])[y], expected[index]) for index in range(3))
    assert runs == {operation.name: 3 for operation in graph.operations}


def test_a_value_that_only_a_body_reads_stays_alive():
    net = GraphBuilder()
    outer, flag = net.op("Neg", net.input(3)), net.input(name="flag", dtype=torch.bool)
    bodies = {name: Body({}, {name: ValueType(torch.float32, (3,))}) for name in ("then_branch", "else_branch")}
    y = net.op("If", flag, **bodies)
    for (name, body), kind in zip(bodies.items(), ("Relu", "Abs"), strict=True):
        net.graph.add(kind, [outer], [name], into=body)
    graph = net.build(y)
    graph.prune()
    assert Executor(graph).run({"x": torch.tensor([1.0, -2, 3]), "flag": torch.tensor(False)})[y].tolist() == [1, 2, 3]


def test_a_quantized_graph_runs_on_a_device_other_than_the_cpu():
    net, graph, y = residual(1)
    result = qcore.quantize(graph, net.samples(), {"extends": "int8", "activations": {"bits": 8}})
    assert Executor(result.graph, result.config, device="meta").run(net.samples(1)[0])[y].is_meta


def test_the_estimated_noise_of_a_quantizer_is_what_it_adds_alone():
    net, graph, y = residual(2)
    feeds, config = net.samples(16, size=8), qcore.QuantConfig()
    config.set_input("Conv_1", 1, Quantizer(qcore.QuantSpec(6)).fit(graph.constant(graph["Conv_1"], 1)))
    measures = compare(Executor(graph), Executor(graph, config), feeds)
    job = qcore.start(graph, feeds, min_sqnr=20)
    (noise,) = output_noise(Executor(graph), [config], feeds, job.evaluator.evaluate(job.samples))
    assert noise == {("Conv_1", "input", 1): pytest.approx(measures[y].noise / measures[y].signal, rel=0.3)}


def test_sqnr_sees_drowned_scores_beside_boxes_but_takes_probabilities_whole():
    net = GraphBuilder()
    reference = torch.cat([net.random(2, 50, 4) * 300, net.random(2, 50, 2).sigmoid()], -1)
    boxes, shares = Sqnr(), Sqnr()
    boxes.accumulate(reference, found := reference + net.random(2, 50, 6, scale=0.5))
    assert boxes.overall == pytest.approx(sqnr(reference, found), abs=0.01)
    assert boxes.worst == pytest.approx(sqnr(reference[..., 4:], found[..., 4:]), abs=0.01)
    shares.accumulate(torch.tensor([[0.999, 0.001]]), torch.tensor([[0.998, 0.002]]))
    assert shares.worst == shares.overall

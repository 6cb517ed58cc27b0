"""How often `int8` runs each sample."""

import pytest
import torch

import qcore
from qcore.accuracy import compare
from qcore.testing import GraphBuilder

PINNED = {"extends": "int8", "activations": {"bits": 8}}


@pytest.fixture
def net():
    net = GraphBuilder()
    return net, net.build(net.conv(net.op("Relu", net.conv(net.input("batch", 3, 6, 6), 8, name="first")), 8))


def test_a_sample_runs_once_in_float_and_only_subsets_run_again(net, monkeypatch):
    builder, graph = net
    rows, apply = [], qcore.Executor.apply

    def counted(self, operation, inputs):
        rows.extend([len(inputs[0])] * (operation.name == "first"))
        return apply(self, operation, inputs)

    job = qcore.start(graph, builder.random(256, 3, 6, 6), recipe=PINNED)
    monkeypatch.setattr(qcore.Executor, "apply", counted)
    qcore.finish(job)
    assert sum(rows) == 224 + 2 * 16 + 32  # calibration, both streams of bias correction, the check


def new_bias(job):
    last = job.graph.operations[-1]
    job.graph.set_constant(last, 2, job.graph.constant(last, 2) + torch.full([8], 0.1))


def new_activation(job):
    relu = job.graph.operations[1]
    job.graph.replace(relu, "Abs", relu.inputs)


def new_samples(job):
    job.data = qcore.read_samples(torch.ones(8, 3, 6, 6), job.graph)


def meddling_sweep(job):
    job.sweep(list(job.graph.outputs), lambda _: lambda op, inputs, outputs: outputs.insert(0, outputs.pop() / 2), "")
    job.check_samples += 1


@pytest.mark.parametrize("change", [new_bias, new_activation, new_samples, meddling_sweep])
def test_the_check_is_never_stale(net, change):
    builder, graph = net
    job = qcore.start(graph, builder.random(64, 3, 6, 6), recipe=PINNED)
    job.run_through("calibrate")
    job.evaluator.evaluate()
    change(job)
    fresh = compare(job.executor(quantized=False), job.executor(), job.held_out())
    found = job.evaluator.evaluate().requirements.values()
    assert [item.sqnr.overall for item in found] == [sqnr.overall for sqnr in fresh.values()]

"""A large model's mapped weights leave memory after each use."""

import re
import sys
from pathlib import Path

import pytest
import torch

import qcore
from qcore.graph import paging, writing
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages were written to")


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "INLINE_BYTES", 0)
    monkeypatch.setattr(paging, "LARGE_BYTES", 0)
    net = GraphBuilder()
    x = net.input("batch", 1024)
    for _ in range(4):
        x = net.op("Tanh", net.linear(x, 1024, bias=False))
    write_onnx(net.build(x), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def resident_kilobytes(model):
    regions = re.findall(rf"{re.escape(str(model))}\.data\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.S)
    assert regions
    return sum(map(int, regions))


def test_weights_are_not_left_in_memory_by_a_whole_run(model):
    result = qcore.quantize(model, GraphBuilder().random(8, 1024))
    result.export(model.with_name("out.onnx"))
    assert resident_kilobytes(model) < 16384 / 2


def test_tuning_does_not_begin_by_loading_every_weight(model, monkeypatch):
    sweep, seen = pytest.importorskip("qcore_blocktune.sweep"), []
    monkeypatch.setattr(sweep.Sweep, "run", lambda *_: seen.append(resident_kilobytes(model)))
    gptq = {"gptq": {"checkpoint": model.with_name("checkpoint")}}
    qcore.quantize(model, GraphBuilder().random(8, 1024), "w8", passes=gptq)
    assert seen[0] < 16384 / 2


def test_a_weight_that_was_changed_in_place_keeps_the_change(model):
    graph = qcore.load(model)
    weight = graph.constant(graph.operations[0], 1)
    weight[500] = 7
    qcore.Executor(graph).run({"x": torch.ones(1, 1024)})
    assert (weight[500] == 7).all()

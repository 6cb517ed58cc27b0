import onnx
import pytest
import torch

import qcore
from qcore.onnx import from_onnx
from qcore.pipeline import WrittenFile
from qcore.testing import GraphBuilder, sqnr
from qcore_targets.ncnn import Ncnn


@pytest.fixture
def network():
    """Every kind of layer, and names that a table cannot hold as they are."""
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 5, name="my stem"))
    x = net.conv(net.conv(stem, 5, group=5, bias=False, name="a_param_0"), 8, name="my_stem")
    x = net.op("Add", net.conv(net.conv(x, 8, group=2, name="grouped"), 8, name="kept"), x)
    pooled = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.build(net.op("Gemm", pooled, net.random(8, 10), net.random(10), name="head")), net.samples(4)


def test_the_table_has_the_multipliers_that_ncnn2table_would_give_the_weights(network, plain, tmp_path):
    graph, feeds = network
    qcore.quantize(graph, feeds, plain, "ncnn", keep_float=["kept"]).export(tmp_path / "out.onnx")
    rows = {key: list(map(float, rest)) for key, *rest in map(str.split, (tmp_path / "out.table").open())}
    model = from_onnx(onnx.load(tmp_path / "out.onnx"))
    names = [key for key in rows if "_param_" not in key]
    assert [len(rows[f"{name}_param_0"]) for name in names] == [5, 5, 8, 2, 10]
    assert rows[names[0]] == pytest.approx([127 / max(float(feed["x"].abs().max()) for feed in feeds)])
    weight = model.constant(model[names[0]], 1)
    assert rows[f"{names[0]}_param_0"] == pytest.approx((127 / weight.flatten(1).abs().amax(1)).tolist())


def test_a_value_stays_float_for_readers_other_than_layers(residual, plain):
    config = qcore.quantize(*residual, plain, "ncnn").config
    assert {(port.operation, port.side) for port, _ in config.items()} == {
        (name, "input") for name in ("stem", "first", "second", "head")
    }


@pytest.mark.parametrize(
    ("line", "rule"),
    [
        ("head_param_0 1 2", "one number for each output channel"),
        ("absent 1\nabsent_param_0 1", "must name a Conv or a Gemm"),
        ("head 1 2", "one number for its input"),
        ("stem 1,5", "positive, finite numbers"),
    ],
)
def test_a_wrong_table_gets_its_fault_named(residual, plain, tmp_path, line, rule):
    qcore.quantize(*residual, plain, "ncnn").export(out := tmp_path / "out.onnx")
    with (tmp_path / "out.table").open("a") as table:
        table.write(line)
    assert rule in Ncnn().check(WrittenFile(out, residual[0])).broken_rules[0]


@pytest.mark.needs("ncnn", "pnnx")
def test_the_int8_model_runs_in_ncnn_as_simulated(network, verify, tmp_path):
    graph, feeds = network
    result = qcore.quantize(graph, feeds, backend="ncnn", keep_float=["kept"])
    verdict = verify(result, feeds[:1], name="out.param")
    assert verdict["notes"] == ["ncnn runs 5 of 6 layers on int8 kernels."]
    assert sqnr(list(result.run(feeds[0]).values()), list(verdict["outputs"][0].values())) > 70
    layers = {line.split()[1] for line in (tmp_path / "out.float.param").read_text().splitlines()[2:]}
    assert len(layers & {line.split()[0] for line in (tmp_path / "out.table").read_text().splitlines()}) == 5


@pytest.mark.needs("ncnn", "pnnx")
def test_a_float_product_is_not_taken_for_a_later_layer_of_its_size(plain, tmp_path):
    net = GraphBuilder()
    hidden = net.op("Relu", net.linear(net.input("batch", 12), 12, bias=False))
    graph = net.build(net.op("Gemm", hidden, net.random(12, 12), net.random(12)))
    report = qcore.quantize(graph, net.samples(32), plain, "ncnn").export(tmp_path / "out.param").report
    assert (report["verdict"], report["runtime"]) == ("passed", "ncnn")


@pytest.mark.needs("ncnn", "pnnx")
def test_a_model_that_ncnn_cannot_hold_is_refused(tmp_path):
    net = GraphBuilder()
    graph = net.build(net.op("Hardmax", net.conv(net.input("batch", 3, 4, 4), 4)))
    with pytest.raises(qcore.InputError, match="Hardmax"):
        qcore.quantize(graph, recipe="float", backend="ncnn").export(tmp_path / "out.param")
    assert not list(tmp_path.iterdir())


def test_open_sizes_must_be_given():
    net = GraphBuilder()
    graph = net.build(net.op("Conv", net.input("batch", 3, "height", "width"), torch.ones(4, 3, 1, 1)))
    with pytest.raises(qcore.InputError, match=r'"x" leaves part of its shape .* open; give --input-shape'):
        qcore.quantize(graph, recipe="float", backend="ncnn")


def test_a_missing_converter_is_named_when_the_files_are_planned(monkeypatch, tmp_path, residual):
    monkeypatch.setattr("qcore_targets.running.is_installed", lambda module: False)
    with pytest.raises(qcore.InputError, match="pip install pnnx"):
        qcore.Registry().get(qcore.BackendEntry, "ncnn").load()().side_files(residual[0], tmp_path / "model.param")

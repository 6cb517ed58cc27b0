"""What leaves the chip: as `inspect` foretells it, as `quantize` leaves it, and as `verify` finds it in the file."""

import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch

import qcore
from qcore.cli import main
from qcore.onnx import write_onnx
from qcore.testing import GraphBuilder
from qcore_targets.inspection.picture import draw
from qcore_targets.inspection.survey import inspect
from qcore_targets.table import _BUILT_IN


def silu(net, x, name):
    return net.op("Mul", x, net.op("Sigmoid", x, name=name))


@pytest.fixture(scope="module")
def detector():
    """Two SiLU between three layers, and a decoding that no NPU's table has."""
    net = GraphBuilder()
    x = silu(net, net.conv(net.input("batch", 3, 8, 8), 8, name="stem"), "gate0")
    x = silu(net, net.conv(x, 8, name="body"), "gate1")
    sizes = net.op("Exp", net.conv(x, 4, name="head"), name="exp")
    return net.build(net.op("Mul", sizes, torch.tensor(8.0), name="stride")), net.samples(4)


@pytest.fixture(scope="module")
def awkward():
    """A layer that no table takes, an operator that none has, and a layer that only some take."""
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 4, 8, 8), 8, name="stem"))
    x = net.conv(net.op("Softplus", net.conv(x, 8, group=2, name="grouped"), name="softplus"), 8, name="body")
    rows = net.op("Reshape", x, net.op("Concat", net.op("Shape", x, end=1), torch.tensor([-1]), axis=0))
    return net.build(net.op("Gemm", rows, net.random(512, 4, scale=0.1), alpha=0.5, name="scaled")), net.samples(4)


def names(report):
    return [entry["name"] for entry in report["unsupported"]]


@pytest.fixture
def saved(tmp_path):
    def save(graph, feeds):
        write_onnx(graph, tmp_path / "model.onnx")
        np.savez(tmp_path / "data.npz", x=torch.cat([feed["x"] for feed in feeds]).numpy())
        return str(tmp_path / "model.onnx"), str(tmp_path / "data.npz")

    return save


def test_each_operation_that_leaves_the_chip_has_its_reason_and_its_remedy(detector):
    report = inspect(detector[0], backend="dpu").report
    assert report["partitions"] == 4
    assert [(entry["name"], entry["reason"], entry["remedy"]) for entry in report["unsupported"]] == [
        ("gate0", "dpu has no integer kernel for Sigmoid", "--pass hard-activations"),
        ("gate1", "dpu has no integer kernel for Sigmoid", "--pass hard-activations"),
        ("exp", "dpu has no integer kernel for Exp", "--outputs"),
    ]


def test_branches_that_leave_the_chip_side_by_side_cost_one_more_partition():
    net = GraphBuilder()
    x = net.conv(net.input("batch", 3, 4, 4), 4)
    branches = [net.conv(net.op(kind, x), 4) for kind in ("Softplus", "Elu", "Selu")]
    report = inspect(net.build(net.op("Concat", *branches, axis=1), branches[0]), backend="qnn").report
    assert report["partitions"] == 2
    assert [turn["types"] for turn in report["turns"]][1] == ["Softplus", "Elu", "Selu"]


def test_with_the_advised_options_the_whole_model_runs_on_the_chip(detector, saved, tmp_path, capsys):
    model, data = saved(*detector)
    assert main(["inspect", model, "--backend", "dpu", "--json"]) == 0
    advice = json.loads(capsys.readouterr().out)["advice"]
    output = ["-o", str(tmp_path / "out.onnx"), "--json"]
    assert main(["quantize", model, "--data", data, "--backend", "dpu", *advice["flags"], *output]) == 0
    found = json.loads(capsys.readouterr().out)["details"]["partitions"]
    assert (advice["partitions"], found["partitions"], found["unsupported"]) == (1, 1, [])
    assert [value.name for value in onnx.load(tmp_path / "out.onnx").graph.output] == ["head_out"]


@pytest.mark.parametrize("backend", sorted(_BUILT_IN))
@pytest.mark.parametrize("model", ["detector", "awkward"])
def test_inspect_quantize_and_verify_agree(backend, model, request, verify):
    graph, feeds = request.getfixturevalue(model)
    foretold = inspect(graph, backend=backend).report
    result = qcore.quantize(graph, feeds, backend=backend, passes={"step-back": None})
    layers = {layer["name"]: layer["mode"] for layer in result.report["layers"]}
    assert [name for name, mode in layers.items() if mode != "integer"] == [n for n in names(foretold) if n in layers]
    reports = [result.report["details"]["partitions"]]
    if backend != "mnn":  # its file is not ONNX
        reports.append(verify(result, feeds[:1])["details"])
    for report in reports:
        assert (report["partitions"], names(report)) == (foretold["partitions"], names(foretold))


def test_verify_lists_the_operations_that_leave_the_chip(detector, saved, tmp_path, capsys):
    model, data = saved(*detector)
    qcore.quantize(model, data, backend="dpu", passes={"step-back": None}).export(output := tmp_path / "out.onnx")
    main(["verify", model, str(output), "--data", data, "--backend", "dpu"])
    printed = capsys.readouterr().out
    assert "On dpu: 4 partitions; 3 of 9 operations left to the CPU" in printed
    assert '2 Sigmoid ("gate0", "gate1"): dpu has no integer kernel for Sigmoid' in printed


def test_open_sizes_need_no_samples_and_are_named():
    net = GraphBuilder()
    graph = net.build(net.conv(net.input("batch", 3, "height", "width"), 4))
    assert "--input-shape" in str(inspect(graph, backend="qnn"))
    assert "--input-shape" not in str(inspect(graph, backend="qnn", images=qcore.ImageOptions(input_shape=(6, 6))))


def test_the_page_shows_names_as_text(saved, tmp_path):
    net = GraphBuilder()
    graph = net.build(net.op("Elu", net.conv(net.input("batch", 3, 4, 4), 4), name="<script>"))
    assert main(["inspect", saved(graph, net.samples(1))[0], "--backend", "dpu", "-o", str(tmp_path / "a.html")]) == 0
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<rect") == 2


def test_the_picture_shows_types_as_text():
    picture = ElementTree.fromstring(draw({"turns": [{"on_chip": False, "types": ["a.<b>\0"] * 2}]}))
    assert [element.text for element in picture][-1] == "2 a.<b>"

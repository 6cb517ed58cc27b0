"""The guard on an NPU, fixed shapes, and aligned scales."""

import onnx
import pytest
import torch

import qcore
from qcore.testing import GraphBuilder, check_backend, run_in_runtime, sqnr


@pytest.fixture(scope="module")
def outlier():
    """One channel of "wide" is far larger than those that "narrow" reads, and 8 bits drown the others."""
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 8, name="stem"))
    bias, weight = torch.zeros(8), net.random(8, 8, 1, 1, scale=0.4)
    bias[0], weight[:, 0] = 300.0, 0.0
    x = net.op("Conv", x, net.random(8, 8, 1, 1, scale=0.4), bias, name="wide")
    x = net.op("Relu", net.op("Conv", x, weight, name="narrow"))
    return net.build(net.conv(net.op("Relu", net.conv(x, 8)), 8)), net.samples(8)


#: With ranges that clip nothing, only other formats help.
MINMAX = {"extends": "int8", "activations": {"observer": "minmax"}}


def test_the_guard_takes_sixteen_bits_and_stays_on_the_chip(outlier, verify):
    result = qcore.quantize(*outlier, MINMAX, "qnn")
    layers = {layer["name"]: layer for layer in result.report["layers"]}
    assert {layer["mode"] for layer in layers.values()} == {"integer"}
    assert "16" in layers["narrow"]["activations"]
    assert "16" not in layers["stem"]["activations"]
    verdict = verify(result, outlier[1][:1])
    assert (verdict["broken_rules"], verdict["details"]["partitions"], verdict["details"]["unsupported"]) == ([], 1, [])
    assert (
        sqnr(*(list(side.values()) for side in (run_in_runtime(outlier[0], outlier[1][0]), *verdict["outputs"]))) > 20
    )


def test_a_step_back_off_the_chip_says_what_it_costs(outlier):
    result = qcore.quantize(*outlier, MINMAX, "dpu", min_sqnr=15)
    assert [layer["name"] for layer in result.report["layers"] if layer["mode"] == "float"] == ["wide", "narrow"]
    # Two values of 8 channels at 8 × 8 places, and 2 × 8 of the 27 + 2 × 8 + 2 × 72 products for each output.
    assert "3 operations with 9% of the multiplications" in str(result)
    assert "partitions from 1 to 2, and for each sample 1,024 numbers" in str(result)


def test_the_summary_names_an_installed_pass_that_the_recipe_lacks(outlier):
    registry = qcore.Registry()
    if not registry.find(qcore.PassEntry, "equalize"):
        pytest.skip("qcore-equalize is not installed")
    assert "--pass equalize" in str(qcore.quantize(*outlier, MINMAX, "dpu"))
    assert "--pass equalize" not in str(qcore.quantize(*outlier, "int8-per-tensor", "dpu"))


@pytest.fixture(scope="module")
def open_sizes():
    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.input("batch", 3, "height", "width"), 4))
    flat = net.op("Reshape", x, net.op("Concat", net.op("Shape", x, end=2), torch.tensor([-1]), axis=0))
    return net.build(flat), net.samples(2, 4)


def sizes(value):
    return [dimension.dim_value or None for dimension in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("backend", ["qnn", "dpu", "ncnn", "rknn"])
def test_the_input_shape_is_that_of_the_file(backend, open_sizes, tmp_path):
    graph, feeds = open_sizes
    result = qcore.quantize(graph, feeds, backend=backend, images=qcore.ImageOptions(input_shape=(4, 4)))
    result.export(path := tmp_path / "out.onnx")
    file = onnx.load(path).graph
    assert (sizes(file.input[0]), sizes(file.output[0])) == ([1, 3, 4, 4], [1, 4, 16])
    assert qcore.verify(graph, path, feeds, backend=backend)["passed"]


def test_a_missing_input_shape_is_reported_before_any_pass(open_sizes, caplog):
    job = qcore.start(*open_sizes, backend="qnn")
    assert job.history == []
    assert 'qnn needs every size, but "x" is float32[batch, 3, height, width]' in caplog.text


def test_a_file_with_open_sizes_is_verified_at_those_of_the_samples(open_sizes, tmp_path):
    qcore.quantize(*open_sizes, backend="qnn").export(path := tmp_path / "out.onnx")
    assert qcore.verify(open_sizes[0], path, open_sizes[1], backend="qnn")["passed"]


@pytest.mark.parametrize("kind", ["Add", "Concat"])
@pytest.mark.parametrize(("key", "grids"), [("", 3), ("same_inputs", 2), ("same_grid", 1)])
def test_a_table_chooses_how_scales_are_aligned(kind, key, grids, plain, tmp_path, verify):
    net = GraphBuilder()
    x = net.input("batch", 4, 4, 4)
    small, large = net.op("Conv", x, net.random(4, 4, 1, 1, scale=0.1)), net.conv(x, 4, 1)
    joined = net.op(kind, small, large, name="join", **({"axis": 1} if kind == "Concat" else {}))
    graph, feeds = net.build(net.conv(joined, 4)), net.samples(2)

    def table(name, *keys):
        (tmp_path / name).write_text('[operators]\nlayers = "Conv"\n' + "".join(f'{key} = "{kind}"\n' for key in keys))
        return str(tmp_path / name)

    keys = {"": ["requantizing"], "same_inputs": ["requantizing", key], "same_grid": [key]}[key]
    result = qcore.quantize(graph, feeds, plain, table("chip.toml", *keys))
    first, second, output = result.config.input("join", 0), result.config.input("join", 1), result.config.output("join")
    assert len({first, second, output}) == grids
    if key == "same_inputs":
        peak = max(float(qcore.Executor(graph).run(feed, [large])[large].abs().max()) for feed in feeds)
        assert float(first.scale) == pytest.approx(peak / 127, rel=0.01)
    result.export(path := tmp_path / "out.onnx")
    report = qcore.verify(graph, path, feeds, backend=table("strict.toml", "requantizing", "same_inputs"))
    assert any("must share one scale" in rule for rule in report["broken_rules"]) == (not key)


@pytest.mark.needs("MNN")
def test_mnn_keeps_the_contract():
    check_backend("mnn")

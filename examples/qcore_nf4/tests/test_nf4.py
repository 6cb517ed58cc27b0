from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace

import onnx
import pytest
import torch

import qcore
import qcore_nf4
from qcore.testing import GraphBuilder, assert_matches_runtime, sqnr

pytestmark = pytest.mark.skipif(version("onnxruntime").startswith("1.22."), reason="it cannot widen 4-bit codes")

#: As the QLoRA paper prints it, to four places.
TABLE = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
TABLE += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1]
GRIDS = [{"granularity": "tensor"}, {"granularity": "channel"}, {"block": 24}]


@dataclass
class HalfPeak:
    """A stranger's observer."""

    peak: float = 0.0

    def observe(self, tensor):
        self.peak = max(self.peak, float(tensor.abs().max()))

    def range(self, spec):
        return -self.peak / 2, self.peak / 2


STRANGER = SimpleNamespace(
    __name__="stranger", qcore_observers=qcore.hookimpl(lambda: [qcore.ObserverEntry("half-peak", HalfPeak)])
)
REGISTRY = qcore.Registry([qcore_nf4, STRANGER])


def layer(kind="MatMul"):
    """One layer of 64 inputs, and feeds whose channels move together around a mean."""
    net = GraphBuilder()
    if kind == "Conv":
        output = net.conv(net.input("batch", 64, 3), 16, name="layer")
    elif kind == "Gemm":
        output = net.op("Gemm", net.input("batch", 64), net.random(16, 64), transB=1, name="layer")
    else:
        output = net.linear(net.input("batch", 64), 16, name="layer")
    return net.build(output), [{"x": 0.3 * feed["x"] + feed["x"][:, :1] + 2} for feed in net.samples(20, 16)]


def quantize(graph, feeds, weights=(), **settings):
    return qcore.quantize(graph, feeds, {"weights": {"kind": "nf4", **dict(weights)}}, registry=REGISTRY, **settings)


def quality(result, feeds):
    runs = qcore.Executor(result.graph).run, result.run
    return sqnr(*([next(iter(run(feed).values())) for feed in feeds] for run in runs))


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("kind", ["MatMul", "Gemm", "Conv"])
def test_the_file_holds_four_bit_codes_and_the_table_and_runs_as_simulated(kind, grid):
    graph, feeds = layer(kind)
    model = assert_matches_runtime(quantize(graph, feeds, grid), feeds[:1], min_sqnr=100)
    weight = graph.constant(graph["layer"], 1)
    large = [tensor for tensor in model.graph.initializer if tuple(tensor.dims) == weight.shape]
    assert [tensor.data_type for tensor in large] == [onnx.TensorProto.UINT4]
    stored = [onnx.numpy_helper.to_array(tensor).tolist() for tensor in model.graph.initializer]
    assert pytest.approx(TABLE, abs=1e-4) in [values for values in stored if isinstance(values, list)]


def test_an_embedding_table_is_stored_as_codes_too():
    net = GraphBuilder()
    graph = net.build(net.op("Gather", net.random(40, 64), net.input("batch", dtype=torch.int64)))
    model = assert_matches_runtime(quantize(graph, net.samples()), net.samples(1), min_sqnr=100)
    assert [t.data_type for t in model.graph.initializer if list(t.dims) == [40, 64]] == [onnx.TensorProto.UINT4]


def test_it_runs_behind_quantized_activations():
    graph, feeds = layer("Conv")
    recipe = {"weights": {"kind": "nf4"}, "activations": {"bits": 8}}
    assert_matches_runtime(qcore.quantize(graph, feeds, recipe, registry=REGISTRY), feeds[:1])


@pytest.mark.skipif(not find_spec("qcore_blocktune"), reason="gptq is in qcore-blocktune")
@pytest.mark.parametrize("grid", GRIDS)
def test_gptq_beats_nearest_rounding(grid):
    graph, feeds = layer()
    nearest, tuned = (quantize(graph, feeds[4:], grid, passes=passes) for passes in ([], ["gptq"]))
    assert quality(tuned, feeds[:4]) > quality(nearest, feeds[:4]) + 6
    assert_matches_runtime(tuned, feeds[:1], min_sqnr=100)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("observer", ["mse", "percentile:percentile=99.9", "kl"])
def test_the_standard_observers_choose_a_usable_range(observer, grid):
    graph, feeds = layer()
    weight = graph.constant(graph["layer"], 1)
    whole, observed = (
        sqnr(weight, quantize(graph, feeds, grid | {"observer": name}).config.input("layer", 1)(weight))
        for name in ("minmax", observer)
    )
    assert observed > (whole if observer == "mse" else 15)


@pytest.mark.parametrize("grid", GRIDS)
def test_a_strangers_observer_sets_each_scale(grid):
    graph, feeds = layer()
    whole, half = (quantize(graph, feeds, grid | {"observer": name}) for name in ("minmax", "half-peak"))
    torch.testing.assert_close(half.config.input("layer", 1).scale, whole.config.input("layer", 1).scale / 2)


def test_bias_correction_takes_out_the_mean_error():
    graph, feeds = layer()
    plain, corrected = (quantize(graph, feeds[4:], passes=passes) for passes in ([], ["bias-correction"]))
    assert quality(corrected, feeds[:4]) > quality(plain, feeds[:4]) + 4
    assert_matches_runtime(corrected, feeds[:1], min_sqnr=100)


def test_a_saved_run_exports_the_same_file_and_names_the_format_that_it_needs(tmp_path):
    result = quantize(*layer(), {"block": 32})
    result.save(tmp_path / "run.qcore")
    result.export(tmp_path / "first.onnx")
    qcore.load_result(tmp_path / "run.qcore", registry=REGISTRY).export(tmp_path / "second.onnx")
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()
    with pytest.raises(qcore.InputError, match=r"needs the plugin .*nf4"):
        qcore.load_result(tmp_path / "run.qcore", registry=qcore.Registry(discover=False))


@pytest.mark.skipif(not find_spec("qcore_targets"), reason="these backends are in qcore-targets")
@pytest.mark.parametrize("backend", ["tensorrt", "qnn", "dpu"])
def test_a_backend_that_cannot_store_it_refuses_it_by_name(backend):
    with pytest.raises(qcore.InputError, match=rf'{backend} cannot store weights in the format "nf4"'):
        quantize(*layer("Conv"), backend=backend)


def test_activations_in_it_are_refused_by_name():
    with pytest.raises(qcore.InputError, match='cannot store activations in the format "nf4"'):
        qcore.quantize(*layer("Conv"), {"weights": {"bits": 8}, "activations": {"kind": "nf4"}}, registry=REGISTRY)

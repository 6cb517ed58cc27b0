import subprocess
import sys
from dataclasses import dataclass, replace

import onnx
import onnxruntime
import pytest
import torch

import qcore
from qcore.onnx import QdqWriter, write_onnx
from qcore.testing import GraphBuilder, check_backend, run_in_runtime, sqnr


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "ncnn", "tensorrt", "qnn", "dpu"])
def test_every_backend_keeps_the_contract(name):
    check_backend(name)


@pytest.mark.parametrize("name", ["openvino", "tensorrt", "qnn", "dpu"])
def test_a_file_runs_in_onnx_runtime_with_exact_arithmetic(name, residual, tmp_path):
    graph, feeds = residual
    qcore.quantize(graph, feeds, backend=name).export(tmp_path / "out.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (found,) = onnxruntime.InferenceSession(tmp_path / "out.onnx", options).run(None, {"x": feeds[0]["x"].numpy()})
    assert sqnr(*run_in_runtime(graph, feeds[0]).values(), torch.from_numpy(found)) > 20


@pytest.mark.parametrize("name", ["openvino", "tensorrt", "qnn", "dpu"])
def test_layers_with_equal_weights_each_read_a_constant(name, plain, tmp_path):
    net = GraphBuilder()
    x, weight = net.input("batch", 16, 8, 8), net.random(16, 16, 3, 3, scale=0.1)
    for _ in range(2):
        x = net.op("Relu", net.op("Conv", x, weight.clone(), pads=[1] * 4))
    exported = qcore.quantize(net.build(x), net.samples(4), plain, name).export(tmp_path / "out.onnx")
    assert not [note for note in exported.notes if "breaks a rule" in note]
    assert "Reshape" not in {node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node}


class Codebook(qcore.NumberFormat):
    name = "codebook"

    def limits(self, spec):
        return 0, 15

    def levels(self, spec):
        return torch.linspace(-1, 1, 16) ** 3

    def encode(self, spec, x, scale, zero_point):
        return ((x / scale).unsqueeze(-1) - self.levels(spec)).abs().argmin(-1).float()

    def decode(self, spec, codes, scale, zero_point):
        return self.levels(spec)[codes.long()] * scale


@pytest.mark.parametrize("name", ["openvino", "ncnn", "tensorrt", "qnn", "dpu"])
def test_a_chip_refuses_another_backends_format_by_name(name, residual, tmp_path):
    registry = qcore.Registry([qcore.FormatEntry("codebook", Codebook)])
    recipe = {"extends": "float", "weights": {"kind": "codebook"}}
    with pytest.raises(qcore.InputError, match='format "codebook"'):
        qcore.quantize(*residual, recipe, name, registry=registry)
    with pytest.raises(qcore.InputError, match='format "codebook"'):
        qcore.quantize(*residual, recipe, registry=registry).export(tmp_path / "out.onnx", name)


@pytest.mark.parametrize("name", ["openvino", "ncnn", "tensorrt", "qnn", "dpu"])
def test_no_chip_takes_ranges_at_run_time(name, residual):
    with pytest.raises(qcore.InputError, match="at run time"):
        qcore.quantize(*residual, "int8-dynamic", name)


@pytest.mark.needs("openvino")
def test_openvino_ir_keeps_the_contract():
    check_backend("openvino", suffix=".xml")


@pytest.mark.needs("ncnn", "pnnx")
def test_ncnn_param_keeps_the_contract():
    check_backend("ncnn", suffix=".param")


class Overruling(qcore.Target):
    def weight_spec(self, graph, operation, spec):
        return replace(spec, granularity="tensor")


@dataclass(frozen=True)
class Faulty:
    fault: str = ""

    @property
    def target(self):
        return (Overruling if self.fault == "overrules" else qcore.Target)("faulty")

    def write(self, graph, config, path, registry):
        config = config if self.fault == "edits" else config.copy()
        if self.fault in ("edits", "miswrites"):
            config.input("wide", 1).scale = config.input("wide", 1).scale * 2
        write_onnx(QdqWriter(graph, config, self.target, registry).lower(), path)
        return []


@pytest.mark.parametrize(
    ("fault", "message"),
    [("edits", "changes the graph or the config"), ("miswrites", "differs from the sim"), ("overrules", "nor refuses")],
)
def test_the_contract_catches_a_faulty_backend(fault, message):
    with pytest.raises(AssertionError, match=message):
        check_backend(f"faulty:fault={fault}", qcore.Registry([qcore.BackendEntry("faulty", Faulty)]))


def test_the_entry_module_imports_nothing_heavy():
    code = "import sys, qcore_targets; qcore_targets.qcore_backends(); print({'torch', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

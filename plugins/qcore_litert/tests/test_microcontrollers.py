import subprocess
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from torch import tensor

from qcore.testing import GraphBuilder

#: In codes, for the pooled features, the logits and their Softmax, which magnifies a difference.
TOLERANCES = {"int8": (0, 0, 0), "int16": (1, 2, 4)}


@pytest.fixture(scope="module", params=["int8", "w8a16"])
def file(write, request):
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 3, 32, 32), 8, strides=[2, 2]))
    stem = net.op("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    inner = net.op("Clip", net.conv(stem, 8, group=8), tensor(0.0), tensor(6.0))
    block = net.op("Relu", net.op("Add", net.conv(inner, 8, 1), stem))
    features = net.op("Flatten", net.op("GlobalAveragePool", block))
    logits = net.linear(net.op("Relu", net.linear(features, 16)), 10)
    graph = net.build(features, logits, net.op("Softmax", logits))
    return write(graph, net.samples(4), request.param, "integer_io", passes={"step-back": None})  # one width throughout


def test_tflite_micro_gives_the_codes_of_the_reference_kernels(file):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime", reason="tflite-micro is not installed")
    micro, reference = runtime.Interpreter.from_file(str(file.path)), file.interpreter
    (port,), random = reference.get_input_details(), np.random.default_rng(0)
    reference.allocate_tensors()
    for _ in range(300):
        codes = random.normal(0, np.iinfo(port["dtype"]).max / 5, port["shape"]).astype(port["dtype"])
        micro.set_input(codes, 0)
        micro.invoke()
        reference.set_tensor(port["index"], codes)
        reference.invoke()
        for index, output in enumerate(reference.get_output_details()):
            found, expected = micro.get_output(index).astype(int), reference.get_tensor(output["index"])
            assert abs(found - expected).max() <= TOLERANCES[expected.dtype.name][index]


def test_vela_puts_every_operator_on_the_npu(file, tmp_path):
    pytest.importorskip("ethosu.vela", reason="ethos-u-vela is not installed")
    command = [sys.executable, "-m", "ethosu.vela", file.path, "--output-dir", tmp_path]
    subprocess.run([*command, "--accelerator-config", "ethos-u55-128"], check=True, capture_output=True)
    compiled = schema.ModelT.InitFromPackedBuf(next(tmp_path.glob("*_vela.tflite")).read_bytes(), 0)
    codes = [compiled.operatorCodes[operator.opcodeIndex] for operator in compiled.subgraphs[0].operators]
    assert [code.customCode for code in codes] == [b"ethos-u"]

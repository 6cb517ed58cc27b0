from types import SimpleNamespace

import onnx
import pytest
import torch
from onnx import parser

from qcore.graph.operation import ValueType
from qcore.graph.reading import from_onnx
from qcore.graph.writing import to_onnx
from qcore.testing import run_in_runtime, run_pass

PREPARE = ("widen-float16", "fold-constants", "clean-up", "fold-batchnorm")


def _feed(graph, size):
    generator, feed = torch.Generator().manual_seed(size), {}
    for name, kind in graph.inputs.items():
        noise = torch.randn([n if isinstance(n, int) else size for n in kind.shape], generator=generator) * 3
        feed[name] = noise > 0 if kind.dtype == torch.bool else noise.to(kind.dtype)
    return feed


@pytest.fixture(scope="session")
def prepare():
    """Run passes, and check in ONNX Runtime that the function is kept at several sizes."""

    def run(graph, *passes, sizes=(1, 5), tolerance=1e-4):
        feeds = [_feed(graph, size) for size in sizes]
        expected = [run_in_runtime(graph, feed, optimize=False) for feed in feeds]
        for name, value in expected[0].items():
            graph.outputs[name] = ValueType(value.dtype, (None,) * value.ndim)
        interface = dict(graph.inputs), dict(graph.outputs)
        for name in passes or PREPARE:
            graph = run_pass(graph, name).graph
        assert (graph.inputs, graph.outputs) == interface
        onnx.checker.check_model(to_onnx(graph))
        for feed, outputs in zip(feeds, expected, strict=True):
            found = run_in_runtime(graph, feed, optimize=False)
            torch.testing.assert_close(found, outputs, atol=tolerance, rtol=tolerance, equal_nan=True)
        return SimpleNamespace(graph=graph, kinds=" ".join(operation.kind for operation in graph.walk()))

    return run


@pytest.fixture(scope="session")
def parse():
    """A graph with the output y from ONNX's text form. Lists of integers and float tensors are given by keyword."""

    def read(inputs, body, opset=18, outputs="y", **constants):
        names = "".join(f", {name}" for name in constants)
        text = f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}{names}) => ({outputs}) {{ {body} }}'
        graph = from_onnx(parser.parse_model(text))
        for name, value in constants.items():
            del graph.inputs[name]
            graph.constants[name] = torch.as_tensor(value)
        return graph

    return read

import pytest
from ai_edge_litert.interpreter import OpResolverType
from torch import tensor

from qcore.testing import GraphBuilder, run_in_runtime


@pytest.mark.parametrize("kind", ["Conv", "depthwise", "ConvTranspose", "Gemm", "MatMul"])
@pytest.mark.parametrize("bits", [8, 16])
def test_a_channel_with_nearly_zero_weights_keeps_its_bias(write, kind, bits):
    """Batch norm leaves such channels in MobileNetV3. Here each is a thousand times fainter than the one before."""
    net = GraphBuilder()
    sizes, bias = tensor([1e-3]) ** tensor(range(8)), 3 + net.random(8)
    if kind == "Conv":
        y = net.op("Conv", net.input(1, 8, 4, 4), net.random(8, 8, 1, 1) * sizes.view(8, 1, 1, 1), bias)
    elif kind == "depthwise":
        y = net.op("Conv", net.input(1, 8, 4, 4), net.random(8, 1, 3, 3) * sizes.view(8, 1, 1, 1), bias, group=8)
    elif kind == "ConvTranspose":
        y = net.op(kind, net.input(1, 8, 4, 4), net.random(8, 8, 2, 2) * sizes.view(8, 1, 1), bias, strides=[2, 2])
    elif kind == "Gemm":
        y = net.op("Gemm", net.input(4, 8), net.random(8, 8) * sizes, bias)
    else:
        y = net.op("Add", net.op("MatMul", net.input(1, 4, 8), net.random(8, 8) * sizes), bias)
    graph, feeds = net.build(y), net.samples(4)
    recipe = {"extends": "float", "weights": {"quantize": True}, "activations": {"quantize": True, "bits": bits}}
    file = write(graph, feeds, recipe)
    for kernels in (OpResolverType.AUTO, OpResolverType.BUILTIN_REF):
        assert file.agreement(lambda feed: run_in_runtime(graph, feed), feeds, kernels) > 25

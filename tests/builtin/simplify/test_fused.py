"""Models that ONNX Runtime's optimizers saved. Expected values are the runtime's, on the fused operators."""

import pytest
import torch

import qcore
from qcore.onnx import Session
from qcore.testing import GraphBuilder, assert_keeps_function, run_in_runtime, sqnr

MICROSOFT = "com.microsoft"
B, S, H = 3, 5, 32


def fused(net, kind, inputs, outputs=1, wanted=(0,), **attributes):
    names = net.graph.add(kind, inputs, outputs, name="fused", domain=MICROSOFT, **attributes).outputs
    return [names[index] for index in wanted]


def assert_expands(net, outputs, **given):
    graph, feeds = net.build(*outputs), [feed | given for feed in net.samples(2)]
    job = assert_keeps_function(graph, "clean-up", feeds, min_sqnr=90)
    assert {operation.domain for operation in job.graph.walk()} == {""}
    return job


@pytest.mark.parametrize(
    ("activation", "values"), [("Relu", []), ("Clip", [0.0, 0.5]), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.3, 0.4])]
)
@pytest.mark.parametrize("residual", [False, True])
def test_conv(activation, values, residual):
    net = GraphBuilder()
    x, parameters = net.input(B, 4, 6, 6), {"activation_params": values} if values else {}
    inputs = [x, net.random(4, 4, 3, 3, scale=0.2), net.random(4), *[x] * residual]
    job = assert_expands(net, fused(net, "FusedConv", inputs, pads=[1] * 4, activation=activation, **parameters))
    assert job.graph["fused"].kind == "Conv"


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes"),
    [
        ("FusedGemm", [(8, H), (8,)], {"transB": 1, "alpha": 2.0, "activation": "LeakyRelu", "activation_alpha": 0.3}),
        ("FusedMatMul", [(8, H)], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [(S, 8)], {"transA": 1}),
        ("BiasGelu", [(H,)], {}),
        ("FastGelu", [(H,)], {}),
        ("FastGelu", [], {}),
        ("Gelu", [], {}),
        ("QuickGelu", [], {}),
    ],
)
def test_products_and_activations(kind, shapes, attributes):
    net = GraphBuilder()
    assert_expands(net, fused(net, kind, [net.input(S, H), *(net.random(*shape) for shape in shapes)], **attributes))


@pytest.mark.parametrize("opset", [13, 18])
def test_skip_normalization(opset):
    net = GraphBuilder(opset=opset)
    inputs = [net.input(B, S, H), net.input(B, S, H), *net.random(3, H)]
    assert_expands(net, fused(net, "SkipLayerNormalization", inputs, 4, (0, 3), epsilon=0.1))


MASK = (torch.arange(S) < torch.tensor([[5], [2], [3]])).int()


@pytest.mark.parametrize("has_segments", [True, False])
def test_embedding(has_segments):
    net = GraphBuilder()
    ids, segments, mask = (net.input(B, S, name=name, dtype=torch.int32) for name in ("ids", "segments", "mask"))
    tables = [net.random(9, H), net.random(7, H), net.random(2, H) if has_segments else ""]
    inputs = [ids, segments * has_segments, *tables, *net.random(2, H), mask]
    assert_expands(net, fused(net, "EmbedLayerNormalization", inputs, 3, (0, 1, 2)), mask=MASK)


@pytest.mark.parametrize(
    "mask",
    [None, MASK, MASK[:, None].repeat(1, S, 1), torch.tensor([5, 2, 3]).int(), torch.tensor([5, 4, 3, 0, 2, 1]).int()],
    ids=["none", "keys", "queries and keys", "ends", "ends and starts"],
)
@pytest.mark.parametrize("attributes", [{}, {"qkv_hidden_sizes": [16, 16, 64], "scale": 0.1}], ids=["plain", "uneven"])
def test_attention(mask, attributes):
    net = GraphBuilder()
    inputs = [net.input(B, S, H), net.random(H, 3 * H, scale=0.2), net.random(3 * H)]
    inputs += [] if mask is None else [net.input(*mask.shape, name="mask", dtype=torch.int32)]
    given = {} if mask is None else {"mask": mask}
    net.graph.outputs.update(
        dict.fromkeys(fused(net, "Attention", inputs, num_heads=4, **attributes), qcore.ValueType(torch.float32))
    )
    assert_expands(net, [], **given)


def test_causal_attention_with_a_past_and_a_bias():
    net = GraphBuilder()
    inputs = [net.input(B, S, H), net.random(H, 3 * H, scale=0.2), net.random(3 * H), "", net.input(2, B, 4, 3, 8)]
    assert_expands(net, fused(net, "Attention", inputs, 2, (0, 1), num_heads=4, unidirectional=1))
    net = GraphBuilder()
    inputs = [net.input(B, S, H), net.random(H, 3 * H, scale=0.2), net.random(3 * H), "", "", net.input(B, 4, S, S)]
    assert_expands(net, fused(net, "Attention", inputs, num_heads=4))


def test_a_model_that_the_runtime_saved_is_as_small_and_as_accurate_as_its_original(tmp_path):
    import onnxruntime

    net = GraphBuilder()
    x = net.op("Relu", net.conv(net.op("Relu", net.conv(net.input("batch", 3, 8, 8), 32)), 64))
    graph = net.build(net.linear(net.op("Relu", net.linear(net.op("Flatten", x), 64)), 10))
    feeds, saved = net.samples(4), tmp_path / "optimized.onnx"

    def save(options):
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(saved)

    Session(graph, configure=save)
    assert {"FusedConv", "FusedGemm"} <= {operation.type for operation in qcore.load(saved).walk()}
    (name,), figures = graph.outputs, []
    for model in (graph, saved):
        size = qcore.quantize(model, feeds).export(tmp_path / "out.onnx").size
        runs = ([run_in_runtime(file, feed)[name] for feed in feeds] for file in (graph, tmp_path / "out.onnx"))
        figures.append((size, sqnr(*runs)))
    assert figures[1] == pytest.approx(figures[0], rel=0.02)


def test_the_summary_gives_the_share_of_weights_in_an_unknown_operator():
    net = GraphBuilder()
    x = net.op("Conv", net.input("batch", 4, 6, 6), net.random(4, 4, 3, 3))
    outputs = net.op(
        "ConvTransposeWithDynamicPads", x, net.random(4, 12, 3, 3), torch.zeros(4).long(), name="rare", domain=MICROSOFT
    )
    summary = str(qcore.quantize(net.build(outputs), recipe="w8"))
    assert "75.0% of the weights stay in float" in summary
    assert "(com.microsoft.ConvTransposeWithDynamicPads): rare" in summary

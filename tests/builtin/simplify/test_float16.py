import torch

import qcore
from qcore.testing import run_in_runtime, run_pass, sqnr


def test_types_at_the_edges_are_kept_and_small_products_no_longer_vanish(parse):
    weight = torch.tensor([[1e-6], [1e-6]]).half()
    body = "t = MatMul(x, w) u = Mul(t, t) v = Div(u, t) y = Div(v, t)"
    graph = parse("float16[1, 2] x", body, outputs="float16[1, 1] y", w=weight)
    graph = run_pass(graph, "widen-float16").graph
    assert graph.constants["w"].dtype == torch.float32
    found = run_in_runtime(graph, {"x": torch.ones(1, 2).half()})["y"]
    assert (found.dtype, found.item()) == (torch.float16, 1)


def test_bodies_casts_fills_and_outputs_that_are_read_again(parse, prepare):
    graph = parse(
        "float16[n] x, bool c",
        """s = Shape(x) ones = ConstantOfShape<value = float16[1] {15360}>(s) h = Cast<to = 10>(s) z = Add(x, ones)
        y = If(c) <then_branch = a () => (float16[n] t) { t = Mul(z, h) },
                   else_branch = b () => (float16[n] e) { e = Identity(x) }>""",
        outputs="float16[n] y, float16[n] z",
    )
    done = prepare(graph, "widen-float16", sizes=range(1, 6), tolerance=1e-2)
    assert done.kinds.count("Cast") == 4
    assert done.graph.producer("h").attributes["to"] == 1


def test_bfloat16_is_widened(parse):
    graph = parse("bfloat16[1] x", "y = Mul(x, w)", outputs="bfloat16[1] y", w=torch.ones(1).bfloat16())
    graph = run_pass(graph, "widen-float16").graph
    assert [operation.kind for operation in graph.walk()] == ["Cast", "Mul", "Cast"]
    assert graph.producer("y").attributes["to"] == 16


def test_a_float64_model_is_quantized_and_keeps_its_types(parse, tmp_path):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(2, 64, 64, dtype=torch.float64, generator=generator)
    graph = parse("double[n, 64] x", "y = MatMul(x, w)", outputs="double[n, 64] y", w=weight)
    qcore.quantize(graph, x).export(tmp_path / "int8.onnx")
    found = run_in_runtime(tmp_path / "int8.onnx", {"x": x})["y"]
    assert found.dtype == torch.float64
    assert 25 < sqnr(x @ weight, found) < 80

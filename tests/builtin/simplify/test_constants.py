import pytest
import torch

from qcore.execute.executor import Executor
from qcore.testing import run_pass

W = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))


def test_a_computed_weight_becomes_one_constant(parse, prepare):
    graph = parse("float[n, 32] x", "t = Transpose(w) u = Abs(t) y = MatMul(x, u)", w=W)
    done = prepare(graph, "fold-constants")
    assert (done.kinds, len(done.graph.constants)) == ("MatMul", 1)


@pytest.mark.parametrize("fill", ["ConstantOfShape(s)", "Expand(one, s)", "Tile(one, s)", "Range(a, b, c)"])
def test_a_large_fill_is_never_computed(parse, monkeypatch, fill):
    monkeypatch.setattr(Executor, "apply", lambda *_: pytest.fail("it was computed"))
    graph = parse("float[1] x", f"t = {fill} y = Add(x, t)", s=[1 << 40], one=[1.0], a=0.0, b=1e9, c=1.0)
    for name in ("fold-constants", "clean-up"):
        graph = run_pass(graph, name).graph
    assert graph.producer("t")


@pytest.mark.parametrize(
    "body",
    [
        "c = Unsqueeze(v, a) t = Mul(c, v) y = Add(x, t)",
        "t = Neg(w) u = Add(x, w) y = Add(t, u)",
        "t = Cast<to = 1>(q) y = Add(x, t)",
    ],
)
def test_the_constants_never_grow(parse, prepare, body):
    graph = parse("float[32, 32] x", body, v=W[0], a=[1], w=W, q=W.to(torch.int8))
    graph.prune()
    before = sum(tensor.nbytes for tensor in graph.constants.values())
    graph = prepare(graph).graph
    assert sum(tensor.nbytes for tensor in graph.constants.values()) <= before + 256


def test_a_packed_weight_is_cut_into_its_slices(parse, prepare):
    body = "p = Slice(w, a, b) q = Slice(w, b, c) t = MatMul(p, x) u = MatMul(q, x) y = Add(t, u)"
    assert (
        prepare(parse("float[32, n] x", body, w=W, a=[0], b=[16], c=[32]), "fold-constants").kinds
        == "MatMul MatMul Add"
    )


def test_random_operators_are_neither_folded_nor_merged(parse):
    graph = parse("float[1] x", "a = RandomNormalLike(w) b = RandomNormalLike(w) y = Sum(x, a, b)", w=[1.0])
    for name in ("fold-constants", "clean-up"):
        graph = run_pass(graph, name).graph
    assert len(graph.walk()) == 3


def test_a_tied_head_is_a_view_of_its_table(parse, prepare):
    graph = parse("int64[n] i", "e = Gather(w, i) t = Transpose(w) m = MatMul(e, t) y = Mul(m, k)", w=W, k=2.0)
    done = prepare(graph)
    assert done.kinds == "Gather MatMul Mul"
    assert done.graph.constants["t"].data_ptr() == done.graph.constants["w"].data_ptr()


@pytest.mark.parametrize(("batch", "left"), [(2, "Mul"), ("n", "Shape Gather Cast Mul")])
def test_a_size_is_folded_only_when_it_is_fixed(parse, prepare, batch, left):
    body = "s = Shape(x) g = Gather(s, i) f = Cast<to = 1>(g) y = Mul(x, f)"
    assert prepare(parse(f"float[{batch}, 3] x", body, i=0), "fold-constants").kinds == left


def test_any_number_of_shapes_that_depend_on_each_other_fold_in_one_run(parse, prepare):
    steps = " ".join(f"s{i} = Shape(v{i}) t{i} = Add(s{i}, z) v{i + 1} = Reshape(v{i}, t{i})" for i in range(40))
    assert "Shape" not in prepare(parse("float[2, 3] v0", steps + " y = Neg(v40)", z=[0]), "fold-constants").kinds


@pytest.mark.parametrize(("width", "left"), [(3, "Neg"), (4, "Mul")])
def test_a_decided_if_becomes_its_branch(parse, prepare, width, left):
    body = """s = Shape<start = 1>(x) c = Equal(s, three)
    y = If(c) <then_branch = a () => (float[] t) {
                   t = If(c) <then_branch = p () => (float[] u) { u = Neg(x) },
                              else_branch = q () => (float[] v) { v = Abs(x) }> },
               else_branch = b () => (float[] e) { k = Neg(w) e = Mul(x, k) }>"""
    assert prepare(parse(f"float[n, {width}] x", body, three=[3], w=2.0), "fold-constants").kinds == left


def test_an_output_may_be_constant(parse, prepare):
    assert prepare(parse("float[2] x", "y = Shape(x)")).kinds == "Identity"


def test_a_weight_divided_by_its_own_norm_becomes_one_constant(parse, prepare):
    body = "r = Transpose(w) p = MatMul(r, v) s = ReduceL2(p) t = Div(w, s) y = Gemm(x, t)"
    done = prepare(parse("float[n, 32] x", body, w=W, v=W[0].clone()), "fold-constants")
    assert done.kinds == "Gemm"
    torch.testing.assert_close(*done.graph.constants.values(), W / (W.T @ W[0]).norm())

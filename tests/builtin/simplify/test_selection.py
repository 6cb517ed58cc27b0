"""A Gather of one token moves up through the layers that treat each token alone."""

import pytest
import torch

import qcore

TOKENS = "float[n, t, 4] x"
MLP = "a = MatMul(x, w) b = Add(a, x) h = LayerNormalization(b, v) c = MatMul(h, u) d = Tanh(c) e = Add(d, h) "


def rows_seen(parse, prepare, body, outputs="y", **constants):
    """For each MatMul, the tokens that it computes when there are five."""
    generator = torch.Generator().manual_seed(0)
    weights = {"w": (4, 4), "u": (4, 4), "v": (4,)}
    constants |= {name: torch.randn(shape, generator=generator) for name, shape in weights.items()}
    graph = prepare(parse(TOKENS, body, outputs=outputs, **constants), "clean-up").graph
    products = [operation.outputs[0] for operation in graph.operations if operation.kind == "MatMul"]
    return [value.shape[1] for value in qcore.Executor(graph).run({"x": torch.ones(2, 5, 4)}, products).values()]


@pytest.mark.parametrize("index", [0, -1, [0]])
def test_layers_before_the_selection_compute_one_token(parse, prepare, index):
    assert rows_seen(parse, prepare, MLP + "y = Gather<axis = 1>(e, i)", i=index) == [1, 1]


def test_a_spelt_out_norm_and_a_mask_with_one_column_are_crossed(parse, prepare):
    body = """a = MatMul(x, w) m = ReduceMean(a, last) c = Sub(a, m) k = ReduceMax(x, last) e = Mul(c, k)
        y = Gather<axis = -2>(e, i)"""
    assert rows_seen(parse, prepare, body, i=0, last=[-1]) == [1]


@pytest.mark.parametrize(
    ("body", "outputs", "rows"),
    [
        (MLP + "y = Gather<axis = 1>(e, i)", "y, h", [5, 1]),
        (MLP + "y = Gather<axis = 2>(e, i)", "y", [5, 5]),
        (MLP + "f = Softmax<axis = 1>(e) y = Gather<axis = 1>(f, i)", "y", [5, 5]),
        (MLP + "m = ReduceMean(h, one) f = Sub(e, m) y = Gather<axis = 1>(f, i)", "y", [5, 1]),
    ],
)
def test_what_needs_the_other_tokens_keeps_them(parse, prepare, body, outputs, rows):
    assert rows_seen(parse, prepare, body, outputs, i=0, one=[1]) == rows

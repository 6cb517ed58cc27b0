import pytest
from onnx import parser

from qcore.graph.reading import from_onnx
from qcore.onnx.shapes import Shapes
from qcore.onnx.sizes import product


def shapes_of(inputs, body):
    text = f'<ir_version: 8, opset_import: ["": 17]> g ({inputs}) => (float[9, 9] y) {{ {body} }}'
    return Shapes(from_onnx(parser.parse_model(text)))


@pytest.mark.parametrize(
    ("sizes", "divisors", "expected"),
    [([2, 3], [], 6), (["s1", 12, "s0"], [4], "3*s0*s1"), (["2*s0"], ["s0"], 2), (["s0"], [2], None), ([4], [0], None)],
)
def test_products_are_whole_or_unknown(sizes, divisors, expected):
    assert product(sizes, divisors) == expected


def test_a_symbol_passes_through_a_computed_reshape_and_stale_declarations_are_ignored():
    shapes = shapes_of(
        "float[n, 6] x",
        "s = Shape<end = 1>(x) c = Constant<value_ints = [-1, 2]>() t = Concat<axis = 0>(s, c) y = Reshape(x, t)",
    )
    assert shapes.shape("y") == (shapes.shape("x")[0], 3, 2)


@pytest.mark.parametrize("declared", ["n, n", "?, ?"])
def test_a_name_repeated_in_one_shape_promises_nothing(declared):
    assert len(set(shapes_of(f"float[{declared}] x", "y = Neg(x)").shape("y"))) == 2


def test_two_symbols_broadcast_to_neither():
    shapes = shapes_of("float[a] x, float[b] z", "y = Add(x, z)")
    assert len({shapes.shape(name) for name in "xyz"}) == 3


def test_what_a_loop_carries_has_no_fixed_shape():
    shapes = shapes_of(
        "float[1] x, int64 n",
        'y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[?] w)'
        "{ d = Identity(c) w = Concat<axis = 0>(v, v) }>",
    )
    assert shapes.shape("v") is None
    assert shapes.shape("y") is None


def test_a_long_chain_needs_no_recursion():
    body = "v0 = Neg(x) " + " ".join(f"v{i + 1} = Neg(v{i})" for i in range(2000)) + " y = Neg(v2000)"
    assert shapes_of("float[3] x", body).shape("y") == (3,)

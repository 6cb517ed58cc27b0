import pytest
import torch

import qcore
from qcore.testing import GraphBuilder
from qcore_equalize.rotate import rotation

WIDTH, HEADS, WORDS = 24, 3, 40


def norm(net, x, kind):
    gain = net.random(WIDTH, scale=0.3).exp()
    if kind != "spelt out":
        return net.op(kind, x, gain)
    mean = net.op("ReduceMean", net.op("Pow", x, torch.tensor(2.0)), torch.tensor([-1]))
    return net.op("Mul", gain, net.op("Mul", x, net.op("Reciprocal", net.op("Sqrt", mean))))


def decoder(kind="spelt out", *, tied=False, shown=(), outlier=1.0):
    """One layer with attention and a gated MLP. `shown` names inner values that are outputs too."""
    net, inner = GraphBuilder(opset=23), {}
    words = net.random(WORDS, WIDTH) * torch.tensor([outlier] + [1.0] * (WIDTH - 1))
    x = net.op("Gather", words, net.input(2, 5, name="ids", dtype=torch.int64))
    normed, split = norm(net, x, kind), torch.tensor([2, 5, HEADS, -1])
    q, k, inner["values"] = (
        net.op("Transpose", net.op("Reshape", net.linear(normed, WIDTH), split), perm=[0, 2, 1, 3]) for _ in "qkv"
    )
    if kind == "RMSNormalization":
        mixed = net.op("Attention", q, k, inner["values"])
    else:
        scores = net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2]))
        mixed = net.op("MatMul", net.op("Softmax", scores), inner["values"])
    merged = net.op("Reshape", net.op("Transpose", mixed, perm=[0, 2, 1, 3]), torch.tensor([2, 5, WIDTH]))
    inner["stream"] = x = net.op("Add", x, net.linear(merged, WIDTH))
    normed = norm(net, x, kind)
    gated = net.op("Mul", net.op("Sigmoid", net.linear(normed, 32)), net.linear(normed, 32))
    x = net.op("Add", x, net.linear(gated, WIDTH, bias=False))
    head = net.op("MatMul", norm(net, x, kind), words.t() if tied else net.random(WIDTH, WORDS))
    ids = torch.randint(WORDS, (8, 2, 5), generator=torch.Generator().manual_seed(0))
    return net.build(head, *(inner[name] for name in shown)), [{"ids": batch} for batch in ids]


@pytest.mark.parametrize("size", [2, 9, 24, 64])
def test_a_rotation_is_orthogonal_and_a_power_of_two_spreads_a_channel_evenly(size):
    matrix = rotation(size, torch.Generator().manual_seed(0))
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(size))
    if size in (2, 64):
        torch.testing.assert_close(matrix.abs(), torch.full((size, size), size**-0.5))


@pytest.mark.parametrize(
    ("model", "options", "sizes"),
    [
        ({}, {}, [24, 8]),
        ({"kind": "RMSNormalization"}, {}, [24, 8]),
        ({"kind": "LayerNormalization"}, {}, [8]),
        ({"shown": ["values"]}, {}, [24]),
        ({"shown": ["stream"]}, {}, [8]),
        ({"tied": True}, {"untie": True}, [24, 8]),
        ({"tied": True}, {}, [8]),
    ],
)
def test_what_can_be_rotated_is_and_the_function_stays(model, options, sizes):
    graph, feeds = decoder(**model)
    result = qcore.quantize(graph, feeds, "float", passes=[("rotate", options)])
    added = WORDS * WIDTH if options else 0
    assert result.report["details"]["rotate"] == {"sizes": sizes, "added_weights": added}
    torch.testing.assert_close(result.run(feeds[0]), qcore.Executor(graph).run(feeds[0]), rtol=1e-3, atol=1e-4)


def test_an_outlying_channel_hurts_static_ranges_less():
    recipe = {"weights": {"bits": 8}, "activations": {"bits": 8}}
    plain, rotated = (qcore.quantize(*decoder(outlier=50), recipe, passes=passes) for passes in ([], ["rotate"]))
    assert rotated.report["outputs"][0]["sqnr_db"] > plain.report["outputs"][0]["sqnr_db"] + 2

"""Graphs drawn from the operators that the rewrites touch keep their function in ONNX Runtime."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qcore.execute.executor import Executor
from qcore.testing import GraphBuilder

#: The batch is drawn at this size, which no other axis is a multiple of, so that its axis can be told.
BATCH = 7


def reshape(draw, net, x, shape):
    total, target = math.prod(shape), []
    for _ in range(draw(st.integers(0, 3))):
        target.append(draw(st.sampled_from([n for n in (1, 2, 3, 4, 6) if total % n == 0])))
        total //= target[-1]
    target.insert(draw(st.integers(0, len(target))), -1)
    return net.op("Reshape", x, torch.tensor(target))


def computed_reshape(draw, net, x, shape):
    order = torch.tensor(draw(st.permutations(range(len(shape)))))
    return net.op("Reshape", x, net.op("Gather", net.op("Shape", x), order))


def transpose(draw, net, x, shape):
    return net.op("Transpose", x, perm=draw(st.permutations(range(len(shape)))))


def unsqueeze(draw, net, x, shape):
    return net.op("Unsqueeze", x, torch.tensor([draw(st.integers(-len(shape) - 1, len(shape)))]))


def squeeze(draw, net, x, shape):
    return net.op("Squeeze", x, torch.tensor([shape.index(1)])) if 1 in shape and len(shape) > 1 else x


def pick(draw, net, x, shape):
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    if shape[axis] % BATCH == 0:
        return x
    index = draw(st.integers(-shape[axis], shape[axis] - 1))
    if len(shape) > 1 and draw(st.booleans()):
        return net.op("Gather", x, torch.tensor(index), axis=axis)
    end = draw(st.integers(index % shape[axis] + 1, shape[axis] + 1))
    return net.op("Slice", x, *(torch.tensor([n]) for n in (index, end, axis, draw(st.sampled_from([1, 1, 2])))))


def concat(draw, net, x, shape):
    return net.op("Concat", x, net.op("Sin", x), axis=draw(st.integers(-len(shape), len(shape) - 1)))


def arithmetic(draw, net, x, shape):
    sizes = [n if n % BATCH and draw(st.booleans()) else 1 for n in shape][draw(st.integers(0, len(shape))) :]
    constant = draw(st.sampled_from([net.random(*sizes).abs() + 0.5, torch.ones(sizes)]))
    kind = draw(st.sampled_from(["Add", "Sub", "Mul", "Div"]))
    return net.op(kind, *((x, constant) if kind == "Div" or draw(st.booleans()) else (constant, x)))


def layer(draw, net, x, shape):
    if len(shape) in (3, 4) and shape[1] % BATCH:
        x = (
            net.op("Pad", x, torch.tensor(([0, 0] + [1] * (len(shape) - 2)) * 2))
            if shape[2] % BATCH and shape[-1] % BATCH
            else x
        )
        return net.conv(x, 4, 1)
    return net.linear(x, 4, bias=draw(st.booleans())) if shape[-1] % BATCH else x


def batchnorm(draw, net, x, shape):
    return net.batchnorm(x) if len(shape) > 1 and shape[1] % BATCH else x


MOVES = [reshape, reshape, transpose, transpose, computed_reshape, unsqueeze, squeeze, pick, concat]


def build(draw, steps):
    net = GraphBuilder()
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3))
    values = [net.input(draw(st.sampled_from(["batch", 1, 2])), *shape)]
    (feed,) = net.samples(1, BATCH)
    for step in draw(st.lists(st.sampled_from(steps), min_size=2, max_size=8)):
        example = Executor(net.graph).run(feed, [values[-1]])[values[-1]]
        values.append(step(draw, net, values[-1], list(example.shape)))
    return net.build(*{values[-1]: None, draw(st.sampled_from(values)): None})


@settings(max_examples=25)
@given(st.data())
def test_moving_elements_about(prepare, data):
    prepare(build(data.draw, MOVES), tolerance=0)


@settings(max_examples=25)
@given(st.data())
def test_layers_and_arithmetic(prepare, data):
    prepare(build(data.draw, [layer, layer, arithmetic, arithmetic, batchnorm, transpose, reshape]), tolerance=1e-3)

"""Random chains of layers and rearrangements, in which any slip in the order of axes shows."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qcore
from qcore.testing import GraphBuilder, run_in_runtime

REGISTRY = qcore.Registry()


def shape_of(net, value):
    return list(qcore.Executor(net.graph, registry=REGISTRY).run(net.samples(1)[0], [value])[value].shape)


def conv(draw, net, x, shape):
    if len(shape) not in (3, 4):
        return x
    kernel, space = draw(st.integers(1, 3)), len(shape) - 2
    groups = draw(st.sampled_from([count for count in (1, 2, shape[1]) if shape[1] % count == 0]))
    pads = [draw(st.integers(kernel // 2, kernel - 1)) for _ in range(2 * space)]
    strides = [draw(st.integers(1, 2)) for _ in range(space)]
    return net.conv(
        x, groups * draw(st.integers(1, 2)) * (1 + 3 * (groups < 3)), kernel, group=groups, pads=pads, strides=strides
    )


def pool(draw, net, x, shape):
    if len(shape) not in (3, 4) or min(shape[2:]) < 2:
        return x
    space, kind = len(shape) - 2, draw(st.sampled_from(["MaxPool", "AveragePool"]))
    pads, strides = [draw(st.integers(0, 1)) for _ in range(2 * space)], [draw(st.integers(1, 2))] * space
    return net.op(kind, x, kernel_shape=[2] * space, pads=pads, strides=strides)


def transpose(draw, net, x, shape):
    return net.op("Transpose", x, perm=list(draw(st.permutations(range(len(shape))))))


def reshape(draw, net, x, shape):
    axis = draw(st.integers(0, len(shape) - 1))
    if len(shape) > 2 and (len(shape) == 5 or draw(st.booleans())):
        axis = min(axis, len(shape) - 2)
        shape[axis : axis + 2] = [math.prod(shape[axis : axis + 2])]
    else:
        factor = draw(st.sampled_from([n for n in range(shape[axis], 0, -1) if shape[axis] % n == 0]))
        shape[axis : axis + 1] = [factor, shape[axis] // factor]
    return net.op("Reshape", x, torch.tensor(shape))


def cut(draw, net, x, shape):
    axis, step = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([1, 2, -1]))
    start = draw(st.integers(0, shape[axis] // 2)) if step > 0 else -1
    return net.op("Slice", x, *(torch.tensor([number]) for number in (start, 99 * step, axis, step)))


def join(draw, net, x, shape):
    return net.op("Concat", x, net.op("Tanh", x), axis=draw(st.integers(-len(shape), len(shape) - 1)))


def broadcast(draw, net, x, shape):
    sizes = [draw(st.sampled_from([size, 1])) for size in shape][draw(st.integers(0, len(shape))) :]
    return net.op(draw(st.sampled_from(["Add", "Mul", "Sub", "Max"])), net.random(*sizes), x)


def gate(draw, net, x, shape):
    mean = net.op("ReduceMean", x, torch.tensor([draw(st.integers(0, len(shape) - 1))]))
    return net.op("Mul", x, net.op("Sigmoid", mean))


def activate(draw, net, x, shape):
    return net.op("Add", net.op(draw(st.sampled_from(["Relu", "HardSwish", "LeakyRelu"])), x), x)


def softmax(draw, net, x, shape):
    return net.op("Softmax", x, axis=draw(st.integers(0, len(shape) - 1)))


def linear(draw, net, x, shape):
    return net.linear(net.op("Flatten", x) if draw(st.booleans()) else x, 6)


STEPS = [conv, transpose, reshape, pool, cut, join, broadcast, gate, activate, softmax, linear]


@st.composite
def models(draw):
    net = GraphBuilder(seed=draw(st.integers(0, 99)))
    values = [net.conv(net.input(draw(st.integers(1, 2)), 3, draw(st.integers(4, 7)), 6), 4)]
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=3, max_size=7)):
        values.append(step(draw, net, values[-1], shape_of(net, values[-1])))
    return net.build(*dict.fromkeys([values[-1], draw(st.sampled_from(values))])), net.samples(3)


@settings(max_examples=25)
@given(models(), st.booleans())
def test_the_float_file_equals_the_onnx_model(write, model, channels_last):
    graph, feeds = model
    file = write(graph, None, "float", f"channels_last={channels_last}")
    assert file.agreement(lambda feed: run_in_runtime(graph, feed, optimize=False), feeds[:1]) > 60


@given(models(), st.booleans())
def test_each_integer_operator_computes_what_is_simulated(write, model, integer_io):
    graph, feeds = model
    file = write(graph, feeds, options=f"integer_io={integer_io}")
    report = qcore.verify(graph, file.path, feeds, registry=REGISTRY)
    assert not [warning for warning in report["warnings"] if "departs" in warning]
    assert file.agreement(file.result.run, feeds) > 20

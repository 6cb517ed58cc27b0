"""A file that has passed is good on fresh samples, and `verify` fails a damaged one, whatever the task."""

import importlib.util
import math
import random
from contextlib import closing

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import tensor

import qcore
from qcore.pipeline import WrittenFile
from qcore.pipeline.backend import load_backend, open_runner
from qcore.testing import GraphBuilder, run_in_runtime

GROUPS, GIVEN, FRESH = 8, 128, 256
CELLS = (torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1).T + 0.5)[None]
#: Each backend's file, the modules that it needs, and its recipes.
BACKENDS = {
    "onnxruntime": ("out.onnx", [], ["int8", "int8", "int8-dynamic", "w8", "w8a16"]),
    "litert": ("out.tflite", ["qcore_litert", "ai_edge_litert"], ["int8", "w8a16"]),
    "openvino": ("out.onnx", ["qcore_targets", "openvino"], ["int8"]),
}


def dense(net, *shape):
    return net.op("Relu", net.linear(net.input("batch", *shape, 64), 64))


def convolved(net):
    return net.op("Relu", net.conv(net.input("batch", 8, 8, 8), 32))


def times(net, value, factor):
    return net.op("Mul", value, tensor(float(factor)))


def detector(net):
    features = convolved(net)
    edges, scores = (net.op("Reshape", net.conv(features, count, 1), tensor([0, count, 64])) for count in (4, 2))
    boxes = times(net, net.op("Add", times(net, edges, 0.15), torch.cat([CELLS, torch.full_like(CELLS, 2)], 1)), 40)
    return net.op("Concat", boxes, net.op("Sigmoid", net.op("Sub", times(net, scores, 2), tensor(6.0))), axis=1)


def segmenter(net):
    return net.op("Resize", net.conv(convolved(net), 5, 1), "", tensor([1.0, 1, 2, 2]))


def recognizer(net):
    blank_mostly = torch.zeros(28).index_fill(0, tensor(0), 9.0)
    return net.op("Softmax", net.op("Add", times(net, net.linear(dense(net, 24), 28), 6), blank_mostly), axis=2)


#: Those whose outputs may have any offset and scale come first.
TASKS = {
    "scores": lambda net: net.linear(dense(net), 16),
    "regression": lambda net: net.linear(dense(net), 1),
    "forecast": lambda net: net.linear(dense(net, 8), 24),
    "embedding": lambda net: net.linear(dense(net), 64),
    "masks": segmenter,
    "probabilities": lambda net: net.op("Softmax", times(net, net.linear(dense(net), 16), 3)),
    "multilabel": lambda net: net.op("Sigmoid", times(net, net.linear(dense(net), 16), 3)),
    "map": lambda net: net.op("Sigmoid", times(net, net.conv(convolved(net), 1), 20)),
    "ctc": recognizer,
    "boxes": detector,
}
UNBOUNDED = list(TASKS)[:5]


def draw_model(task, rng):
    net = GraphBuilder(seed=rng.randrange(1000))
    output = TASKS[task](net)
    if task in UNBOUNDED:
        scale = rng.choice([1e-3, 1.0, 300.0])
        output = net.op("Add", times(net, output, scale), tensor(scale * rng.choice([0.0, 5, -30])))
    return net, net.build(net.graph.add("Identity", [output], [task]).outputs[0])


def draw_samples(net, count, centres):
    """Sorted by their group. The groups differ in mean and in size."""
    groups = torch.arange(count) * GROUPS // count
    noise = net.random(count, *centres.shape[1:])
    return (centres[groups] + noise) * (0.6 + groups / GROUPS).reshape(-1, *[1] * (noise.ndim - 1))


def draw_centres(net):
    return net.random(GROUPS, *net.graph.inputs["x"].shape[1:], scale=0.7)


def varying_db(expected, found):
    return 10 * math.log10((expected - expected.mean(0)).square().sum() / (found - expected).square().sum())


def error_of_task(graph, feed, expected, found):
    (name,), job = graph.outputs, qcore.start(graph, [feed], recipe="float", batch_size=FRESH)
    evaluation = job.evaluator.measure(lambda _: {name: found}, lambda _: {name: expected}, job.samples)
    return evaluation.requirements[name].metric.mean


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_a_file_that_passed_meets_its_limits_on_fresh_samples_in_its_runtime(task, backend, seed, tmp_path):
    name, modules, recipes = BACKENDS[backend]
    if not all(map(importlib.util.find_spec, modules)):
        pytest.skip(f"needs {' and '.join(modules)}")
    rng = random.Random(f"{task} {backend} {seed}")
    net, graph = draw_model(task, rng)
    centres = draw_centres(net)
    given = draw_samples(net, GIVEN, centres)
    given = rng.choice([given, given.flip(0), given[rng.sample(range(GIVEN), GIVEN)]])
    result = qcore.quantize(graph, [{"x": batch} for batch in given.split(16)], rng.choice(recipes), backend)
    report = result.export(tmp_path / name).report
    assert report["measured_on"] == "file"
    if report["verdict"] != "passed":
        assert seed or report["recipe"] != "int8" or report["too_few"], report["reasons"]  # or nothing is tested
        return

    (row,), fresh = report["outputs"], {"x": draw_samples(net, FRESH, centres)}
    expected = torch.as_tensor(run_in_runtime(graph, fresh)[task])
    file = WrittenFile(tmp_path / name, result.graph)
    with closing(open_runner(load_backend(backend, result.registry), file)) as runner:
        found = torch.as_tensor(runner.run(fresh)[task])
    if row["floor_db"] is None:
        assert error_of_task(graph, fresh, expected, found) <= row["tolerance"] + row["error_uncertainty"]
    else:
        assert varying_db(expected, found) >= row["floor_db"] - row["uncertainty_db"]


def weights_of(model):
    """The codes of the layers' weights."""
    return [item for item in model.graph.initializer if len(item.dims) > 1 and item.data_type != onnx.TensorProto.FLOAT]


def edit_weight(weight, change):
    weight.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(weight)), weight.name))


def edit_output(model, type, *constants):
    (output,) = model.graph.output
    for node in model.graph.node:
        node.output[:] = ["undamaged" if name == output.name else name for name in node.output]
    model.graph.initializer.extend(numpy_helper.from_array(value, "damage") for value in constants)
    model.graph.node.append(onnx.helper.make_node(type, ["undamaged", *["damage"] * len(constants)], [output.name]))


def to_constant(model, usual, rng):
    """The best constant there is: the mean output."""
    edit_output(model, "Mul", np.float32(0))
    last = model.graph.node[-1]
    model.graph.initializer.append(numpy_helper.from_array(usual, "usual"))
    model.graph.node.append(onnx.helper.make_node("Add", ["nothing", "usual"], last.output))
    last.output[0] = "nothing"


def negate(model, usual, rng):
    edit_output(model, "Neg")


def zero_a_layer(model, usual, rng):
    edit_weight(rng.choice(weights_of(model)), np.zeros_like)


def shuffle_channels(model, usual, rng):
    weight = rng.choice(weights_of(model))
    edit_weight(weight, lambda codes: np.roll(codes, 1, int(np.argmax(codes.shape))))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_verify_fails_every_damage_to_a_good_file(task, seed, tmp_path):
    rng = random.Random(f"{task} {seed}")
    net, graph = draw_model(task, rng)
    centres = draw_centres(net)
    given, fresh = ({"x": draw_samples(net, count, centres)} for count in (GIVEN, 32))
    good = qcore.quantize(graph, [given], rng.choice(["int8", "w8"])).export(tmp_path / "good.onnx", measure=False).path
    assert qcore.verify(graph, good, [fresh])["failures"] == []

    usual = np.asarray(run_in_runtime(graph, fresh)[task]).mean(0)
    for damage in (to_constant, negate, zero_a_layer, shuffle_channels):
        model = onnx.load(good)
        damage(model, usual, rng)
        onnx.save(model, tmp_path / "damaged.onnx")
        report = qcore.verify(graph, tmp_path / "damaged.onnx", [fresh])
        assert report["verdict"] == "failed", f"{damage.__name__}: {report['outputs'][0]['text']}"
        assert not report["broken_rules"]

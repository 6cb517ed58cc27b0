from dataclasses import dataclass

import numpy as np
import pytest
import torch

import qcore
from qcore.cli import main
from qcore.onnx import with_fixed_shapes, write_onnx
from qcore.testing import GraphBuilder


@dataclass(frozen=True)
class Static:
    """A backend whose files need every size."""

    target = qcore.Target("static", passes=("fix-shapes",))

    def write(self, graph, config, path, registry):
        write_onnx(with_fixed_shapes(graph), path)
        return []


def model(**shapes):
    net = GraphBuilder()
    return net.build(*(net.op("Relu", net.input(*shape, name=name)) for name, shape in shapes.items()))


def fixed(graph, data=None, shape=None):
    registry = qcore.Registry([qcore.BackendEntry("static", Static)])
    result = qcore.quantize(
        graph, data, "float", "static", registry=registry, images=qcore.ImageOptions(input_shape=shape)
    )
    assert result.graph.inputs == graph.inputs
    return {name: kind.shape for name, kind in with_fixed_shapes(result.graph).inputs.items()}


@pytest.mark.parametrize("shape", [(20, 30), (3, 20, 30), (1, 3, 20, 30)])
def test_the_input_shape_may_leave_out_the_batch_and_the_channels(shape):
    assert fixed(model(x=("batch", 3, "h", "w")), shape=shape) == {"x": (1, 3, 20, 30)}


def test_height_and_width_go_where_a_channels_last_model_has_them():
    assert fixed(model(x=("batch", "h", "w", 3)), shape=(20, 30)) == {"x": (1, 20, 30, 3)}


def test_a_symbol_has_one_size_in_all_inputs():
    graph = model(ids=("batch", "tokens"), mask=("batch", 1, "tokens", "tokens"), state=(2, "batch", 4))
    assert fixed(graph, shape=(4, 16)) == {"ids": (4, 16), "mask": (4, 1, 16, 16), "state": (2, 4, 4)}


def test_the_largest_sample_gives_the_sizes_in_a_batch_of_one():
    feeds = [{"x": torch.ones(3, length, 2)} for length in (5, 9, 7)]
    assert fixed(model(x=("batch", "time", 2)), feeds) == {"x": (1, 9, 2)}
    assert fixed(model(x=("batch", "time", 2)), feeds, (12, 2)) == {"x": (1, 12, 2)}


def test_a_size_that_nothing_gives_is_refused():
    assert fixed(model(x=("batch", 4))) == {"x": (1, 4)}
    with pytest.raises(qcore.InputError, match=r'"x" leaves part of its shape .* open; give --input-shape'):
        fixed(model(x=("batch", "time", 2)))


def test_an_input_shape_that_fits_no_input_is_refused():
    with pytest.raises(qcore.InputError, match=r"\[1, 5, 3\] fits none of the model's inputs"):
        fixed(model(x=("batch", "time", 2)), shape=(1, 5, 3))


def test_the_input_shape_leaves_arrays_as_they_are_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_onnx(model(x=("batch", "time")), tmp_path / "m.onnx")
    np.save("x.npy", np.random.default_rng(0).normal(size=(4, 9)))
    assert main(["quantize", "m.onnx", "--data", "x.npy", "--input-shape", "1,16", "-o", "out.onnx"]) == 0
    assert "these samples keep their own sizes" in capsys.readouterr().out

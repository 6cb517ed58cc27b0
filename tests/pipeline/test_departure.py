from dataclasses import dataclass
from pathlib import Path

import pytest

from qcore import Backend
from qcore.errors import InputError
from qcore.pipeline import stages
from qcore.pipeline.backend import load_writer
from qcore.pipeline.departure import first_wrong_layer
from qcore.testing import GraphBuilder


@dataclass
class Miswriting:
    """A backend that writes some layers with their weights in the wrong order."""

    backend: Backend
    layers: tuple[str, ...]

    def write(self, graph, config, path, registry):
        graph, config = graph.copy(), config.copy()
        for layer in (graph[name] for name in self.layers):
            graph.set_constant(layer, 1, graph.constant(layer, 1).flip(0, 1))
            if (weight := config.input(layer, 1)) and weight.codes is not None:
                weight.codes = weight.codes.flip(0, 1)
        return self.backend.write(graph, config, path, registry)

    def open(self, file):
        return self.backend.open(file)


def finished_job(recipe, backend="onnxruntime"):
    net = GraphBuilder()
    first = net.op("Relu", net.conv(net.input("batch", 8, 12, 12), 32, name="first"))
    second = net.op("Relu", net.conv(first, 32, name="second"))
    joined = net.op("Add", net.conv(second, 32, name="third"), first)
    pooled = net.op("Flatten", net.op("GlobalAveragePool", joined))
    job = stages.start(net.build(net.linear(pooled, 32, name="last")), net.samples(4), recipe=recipe, backend=backend)
    stages.finish(job)
    return job


@pytest.mark.parametrize("recipe", ["int8", "w8a16", "w8", "float"])
def test_names_the_first_of_the_layers_that_were_written_wrongly(recipe):
    job = finished_job(recipe)
    for wrong in [(), ("first",), ("second", "last"), ("third",), ("last",)]:
        backend = Miswriting(load_writer(job.backend, job.registry), wrong)
        assert first_wrong_layer(job, backend, Path("model.onnx"), job.samples[0]) == next(iter(wrong), None)


def test_names_none_where_the_backend_cannot_write_inner_values():
    class Refusing(Miswriting):
        def write(self, graph, config, path, registry):
            raise InputError("it takes one output")

    job = finished_job("float")
    backend = Refusing(load_writer(job.backend, job.registry), ())
    assert first_wrong_layer(job, backend, Path("model.onnx"), job.samples[0]) is None

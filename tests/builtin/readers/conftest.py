import pytest
import torch

from qcore.graph.graph import Graph
from qcore.graph.operation import ValueType


@pytest.fixture
def model():
    """Makes a graph with the given inputs: each a shape, for float32, or a `ValueType`."""

    def make(**inputs):
        return Graph({n: k if isinstance(k, ValueType) else ValueType(torch.float32, k) for n, k in inputs.items()})

    return make

"""Reading ONNX models, and saying what is wrong with a file that is not one."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from qcore.builtin.onnx.frontend.functions import inline_functions
from qcore.builtin.onnx.frontend.parsing import parse_model
from qcore.builtin.onnx.frontend.refusals import check_float_weights, check_model
from qcore.builtin.onnx.frontend.weights import WeightReader
from qcore.graph.graph import Graph
from qcore.graph.reading import from_onnx


@dataclass(frozen=True)
class OnnxFrontend:
    """Read a float ONNX model from a file or a ModelProto."""

    def load(self, source: str | os.PathLike[str] | ModelProto, data: object = None) -> Graph:
        """The model as a graph. An ONNX model describes itself, so `data` is not needed."""
        if isinstance(source, ModelProto):
            path, model, subject = None, source, "the model"
        else:
            path = Path(source).expanduser()
            model, subject = parse_model(path), f'the model "{path}"'
        check_model(model, subject)
        weights = WeightReader(path)
        graph = from_onnx(*inline_functions(model, weights.read, subject))
        check_float_weights(graph, subject)
        graph.sources = (path.absolute(), *weights.files) if path else ()
        return graph

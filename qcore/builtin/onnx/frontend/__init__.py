"""Reading ONNX models, and saying what is wrong with a file that is not one."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from qcore.builtin.onnx.frontend.functions import inline_functions
from qcore.graph.graph import Graph
from qcore.graph.reading import from_onnx
from qcore.onnx.parsing import parse_model
from qcore.onnx.refusals import check_model, check_weights
from qcore.onnx.weights import WeightReader


@dataclass(frozen=True)
class OnnxFrontend:
    """Read an ONNX model from a file or a ModelProto: a float one, or a Q/DQ one for the pass `lift`.

    A ModelProto is left unchanged. The opset must be 7 or newer, and one below 13 is converted to 13.

    - External weights are memory-mapped, read on first use and never written, so a model may be over 2 GB. The links in
      a Hugging Face cache work.
    - Weights that are Constant nodes, or are also listed as inputs, become constants. Local functions are inlined, and
      nodes are sorted and named. Symbolic sizes stay symbolic.
    - The bodies of If, Loop and Scan are rewritten like the main graph.
    - float16, bfloat16 and float64 are computed in float32. Inputs and outputs keep their types.
    - ONNX Runtime's fused operators, such as Attention, EmbedLayerNormalization and FusedConv, are spelt out in
      standard ones, so that their weights are quantized.
    - Custom operators, strings, sequences and metadata pass through. The summary gives the share of the weights that
      such operators keep in float.

    These are refused with an `InputError`, which names the cause and what to give instead:

    - A missing file, a folder, an empty or truncated file, or a Git LFS pointer.
    - A checkpoint (.pt, .pth, .ckpt, .safetensors), another runtime's model, or an archive. A .pt2 or .py file needs
      qcore-fxfront.
    - An opset below 7, or newer than the installed `onnx` knows.
    - A model that is quantized in another form than Q/DQ, with operators such as QLinearConv or MatMulInteger.
    - A weights file that is missing, short, or outside the model's folder.
    - A cycle, a value that is undefined or defined twice, or a function that calls itself.
    """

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
        check_weights(graph, subject)
        graph.sources = (path.absolute(), *weights.files) if path else ()
        graph.source_bytes = sum(file.stat().st_size for file in set(graph.sources))
        return graph

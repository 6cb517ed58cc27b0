"""ONNX files and graphs: shapes, opsets, the Q/DQ form, and sessions in ONNX Runtime."""

from qcore.graph.reading import from_onnx
from qcore.graph.writing import onnx_side_files, to_onnx, write_onnx
from qcore.onnx.fixed_feeds import FixedSizes
from qcore.onnx.fixed_shapes import with_fixed_shapes
from qcore.onnx.formulas import find_formula
from qcore.onnx.opset import convert_opset
from qcore.onnx.qdq import QdqWriter
from qcore.onnx.quantized import Lifted, QdqReader
from qcore.onnx.runner import OnnxRunner, float_file
from qcore.onnx.session import Session
from qcore.onnx.shapes import Shapes

__all__ = [
    "FixedSizes",
    "Lifted",
    "OnnxRunner",
    "QdqReader",
    "QdqWriter",
    "Session",
    "Shapes",
    "convert_opset",
    "find_formula",
    "float_file",
    "from_onnx",
    "onnx_side_files",
    "to_onnx",
    "with_fixed_shapes",
    "write_onnx",
]

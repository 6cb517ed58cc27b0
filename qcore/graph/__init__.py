"""The graph: operations in order, values by name, constants as tensors."""

from qcore.graph.operation import Body
from qcore.graph.paging import map_file, release
from qcore.graph.tensors import Nibbles

__all__ = ["Body", "Nibbles", "map_file", "release"]

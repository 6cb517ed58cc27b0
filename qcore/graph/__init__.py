"""The graph: operations in order, values by name, constants as tensors."""

from qcore.graph.deferred import METADATA, Deferred, rearranged, stored
from qcore.graph.operation import Body
from qcore.graph.paging import MappedFile, map_file, release
from qcore.graph.tensors import Nibbles

__all__ = ["METADATA", "Body", "Deferred", "MappedFile", "Nibbles", "map_file", "rearranged", "release", "stored"]

"""The graph: operations in order, values by name, constants as tensors."""

from qcore.graph.deferred import Deferred, reads_only_metadata, rearranged, stored
from qcore.graph.operation import Body
from qcore.graph.paging import MappedFile, map_file, release, release_freed
from qcore.graph.tensors import Nibbles

__all__ = [
    "Body",
    "Deferred",
    "MappedFile",
    "Nibbles",
    "map_file",
    "reads_only_metadata",
    "rearranged",
    "release",
    "release_freed",
    "stored",
]

"""Running a graph on samples, in float or as its integer form would."""

from qcore.execute.block import GraphBlock
from qcore.execute.frontier import Frontier
from qcore.execute.precision import full_precision, quick_products
from qcore.execute.probe import made_up_feed
from qcore.execute.processes import ProcessGroup
from qcore.execute.store import Store, put_aside
from qcore.execute.windows import Window

__all__ = [
    "Frontier",
    "GraphBlock",
    "ProcessGroup",
    "Store",
    "Window",
    "full_precision",
    "made_up_feed",
    "put_aside",
    "quick_products",
]

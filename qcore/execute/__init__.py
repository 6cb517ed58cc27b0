"""Running a graph on samples, in float or as its integer form would."""

from qcore.execute.frontier import Frontier
from qcore.execute.precision import full_precision
from qcore.execute.processes import ProcessGroup
from qcore.execute.store import Store

__all__ = ["Frontier", "ProcessGroup", "Store", "full_precision"]

"""Old names, until their callers import `qcore.graph.discrete`."""

from qcore.graph.discrete import RANDOM, downstream

__all__ = ["RANDOM", "downstream"]

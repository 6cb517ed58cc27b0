"""Number formats, where in a graph they apply, and the rules of recipes and targets."""

from qcore.quant.config import Port
from qcore.quant.costs import Costs, Work
from qcore.quant.rules import Format, RequestedFormat, Rule

__all__ = ["Costs", "Format", "Port", "RequestedFormat", "Rule", "Work"]

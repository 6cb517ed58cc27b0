"""Number formats, where in a graph they apply, and the rules of recipes and targets."""

from qcore.quant.config import Port
from qcore.quant.costs import Costs, Work
from qcore.quant.rules import Format, RequestedFormat, Rule
from qcore.quant.spec import PAIR_LIMIT

__all__ = ["PAIR_LIMIT", "Costs", "Format", "Port", "RequestedFormat", "Rule", "Work"]

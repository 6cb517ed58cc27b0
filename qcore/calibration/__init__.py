"""Statistics of the values that layers read, and scales that are learned."""

from qcore.calibration.channels import ChannelMoments
from qcore.calibration.learned import LearnedQuantizer
from qcore.calibration.migration import LinearInput

__all__ = ["ChannelMoments", "LearnedQuantizer", "LinearInput"]

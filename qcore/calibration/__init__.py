"""Statistics of the values that layers read, and scales that are learned."""

from qcore.calibration.channels import ChannelMoments, observe_inputs
from qcore.calibration.learned import LearnedQuantizer
from qcore.calibration.migration import InputScaling
from qcore.calibration.rows import input_rows

__all__ = ["ChannelMoments", "InputScaling", "LearnedQuantizer", "input_rows", "observe_inputs"]

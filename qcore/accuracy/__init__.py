"""Measuring a quantized model against its float self, and searching for formats."""

from qcore.accuracy.fidelity import Fidelity, compare
from qcore.accuracy.scorecard import Scorecard
from qcore.accuracy.search.search import FormatSearch
from qcore.accuracy.sensitivity import output_noise
from qcore.accuracy.timing import time_export
from qcore.pipeline.report import describe_outputs

__all__ = ["Fidelity", "FormatSearch", "Scorecard", "compare", "describe_outputs", "output_noise", "time_export"]

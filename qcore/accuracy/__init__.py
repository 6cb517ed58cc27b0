"""Measuring a quantized model against its float self, and searching for formats."""

from qcore.accuracy.layerwise import compare_layer
from qcore.accuracy.probe import Probe, tapped
from qcore.accuracy.search.search import FormatSearch
from qcore.accuracy.search.steps import fallback_formats
from qcore.accuracy.sensitivity import output_noise
from qcore.pipeline.evaluation import Evaluation
from qcore.pipeline.evaluator import Evaluator, compare
from qcore.pipeline.metric import Claim, Example
from qcore.pipeline.requirement import Requirement
from qcore.pipeline.sqnr import Sqnr
from qcore.pipeline.summary import describe_outputs
from qcore.pipeline.trial import Trial

__all__ = [
    "Claim",
    "Evaluation",
    "Evaluator",
    "Example",
    "FormatSearch",
    "Probe",
    "Requirement",
    "Sqnr",
    "Trial",
    "compare",
    "compare_layer",
    "describe_outputs",
    "fallback_formats",
    "output_noise",
    "tapped",
]

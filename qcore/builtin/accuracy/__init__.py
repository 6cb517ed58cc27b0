"""Metrics, the sensitivity of each quantizer, and the search for formats."""

from qcore.plugin.entries import MetricEntry, PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [
        PassEntry("ranges-by-effect", f"{__name__}.ranges:RangesByEffect", "calibrate", after=["calibrate"]),
        PassEntry("step-back", f"{__name__}.step_back:StepBack", "finalize"),
    ]


@hookimpl
def qcore_metrics() -> list[MetricEntry]:
    package = "qcore.accuracy.metrics"
    return [
        MetricEntry("sqnr", "qcore.pipeline.sqnr:Sqnr"),
        MetricEntry("logits", f"{package}.logits:Logits"),
        MetricEntry("boxes", f"{package}.boxes:Boxes"),
        MetricEntry("embedding", f"{package}.embedding:Embedding"),
        MetricEntry("spectrum", f"{package}.spectrum:Spectrum"),
        MetricEntry("none", f"{package}.unjudged:Unjudged"),
    ]

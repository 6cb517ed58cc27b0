"""Metrics, the sensitivity of each quantizer, and the search for formats."""

from qcore.plugin.entries import AdviserEntry, MetricEntry, PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [
        PassEntry("ranges-by-effect", f"{__name__}.ranges:RangesByEffect", "calibrate", after=["calibrate"]),
        PassEntry("step-back", f"{__name__}.step_back:StepBack", "finalize", holds_limits=True),
    ]


@hookimpl
def qcore_advisers() -> list[AdviserEntry]:
    return [AdviserEntry("noise", f"{__name__}.advice:ByNoise")]


@hookimpl
def qcore_metrics() -> list[MetricEntry]:
    package = "qcore.accuracy.metrics"
    return [
        MetricEntry("sqnr", "qcore.pipeline.sqnr:Sqnr"),
        MetricEntry("logits", f"{package}.logits:Logits"),
        MetricEntry("boxes", f"{package}.boxes:Boxes"),
        MetricEntry("masks", f"{package}.masks:Masks"),
        MetricEntry("ctc", f"{package}.ctc:Ctc"),
        MetricEntry("embedding", f"{package}.embedding:Embedding"),
        MetricEntry("spectrum", f"{package}.spectrum:Spectrum"),
        MetricEntry("regression", f"{package}.regression:Regression"),
        MetricEntry("multilabel", f"{package}.multilabel:MultiLabel"),
        MetricEntry("none", f"{package}.unjudged:Unjudged"),
    ]

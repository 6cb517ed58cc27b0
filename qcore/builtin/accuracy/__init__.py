"""Metrics, the sensitivity of each quantizer, and the search for formats."""

from qcore.plugin.entries import MetricEntry, PassEntry, ServiceEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    return [
        PassEntry("ranges-by-effect", f"{__name__}.ranges:RangesByEffect", "calibrate", after=["calibrate"]),
        PassEntry("step-back", f"{__name__}.step_back:StepBack", "finalize"),
    ]


@hookimpl
def qcore_metrics() -> list[MetricEntry]:
    classes = {
        "sqnr": "sqnr:Sqnr",
        "logits": "logits:Logits",
        "boxes": "boxes:Boxes",
        "embedding": "embedding:Embedding",
        "spectrum": "spectrum:Spectrum",
        "none": "sqnr:Unjudged",
    }
    return [MetricEntry(name, f"qcore.accuracy.metrics.{cls}") for name, cls in classes.items()]


@hookimpl
def qcore_services() -> list[ServiceEntry]:
    return [ServiceEntry("judge", "qcore.accuracy.judge:OutputJudge")]

"""Every qcore command imports this module, so it only names the metric, which is imported when it is used."""

import qcore


@qcore.hookimpl
def qcore_metrics() -> list[qcore.MetricEntry]:
    return [qcore.MetricEntry("peak", "qcore_peak.peak:PeakError")]

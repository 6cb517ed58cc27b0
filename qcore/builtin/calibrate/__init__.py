"""Choosing scales, codes and biases."""

from qcore.builtin import implied
from qcore.plugin.entries import ObserverEntry, PassEntry
from qcore.plugin.hookspecs import hookimpl


@hookimpl
def qcore_passes() -> list[PassEntry]:
    at = __name__
    return [
        PassEntry("scale-channels", f"{at}.channel_scaling:ScaleChannels", "transform", adds_operations=True),
        PassEntry("calibrate", f"{at}.calibrate:Calibrate", "calibrate", implied=implied.by_quantizing),
        PassEntry("balance-rounding", f"{at}.rounding:BalanceRounding", "calibrate", after=["calibrate"]),
        PassEntry("bias-correction", f"{at}.bias_correction:BiasCorrection", "tune"),
    ]


@hookimpl
def qcore_observers() -> list[ObserverEntry]:
    classes = {"minmax": "MinMax", "percentile": "Percentile", "mse": "MeanSquaredError", "kl": "KullbackLeibler"}
    return [
        *(ObserverEntry(name, f"{__name__}.observers:{cls}") for name, cls in classes.items()),
        ObserverEntry("diffs", f"{__name__}.voting:Diffs"),
        ObserverEntry("isotone", f"{__name__}.voting:Isotone"),
    ]

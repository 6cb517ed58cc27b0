"""Error analysis and layer saturation. Names are imported on first use, as every qcore command loads this."""

from importlib import import_module
from typing import TYPE_CHECKING

import qcore

if TYPE_CHECKING:
    from qcore_analyze.analysis import Analysis, analyze
    from qcore_analyze.saturation.graphs import graph_saturation
    from qcore_analyze.saturation.plots import PlotWriter
    from qcore_analyze.saturation.spectrum import Saturation
    from qcore_analyze.saturation.tracker import SaturationTracker
    from qcore_analyze.saturation.writers import ConsoleWriter, CovarianceWriter, CsvWriter, NpzWriter

__all__ = [
    "Analysis",
    "ConsoleWriter",
    "CovarianceWriter",
    "CsvWriter",
    "NpzWriter",
    "PlotWriter",
    "Saturation",
    "SaturationTracker",
    "analyze",
    "graph_saturation",
    "qcore_commands",
]

_MODULES = {
    "analysis": ["Analysis", "analyze"],
    "saturation.graphs": ["graph_saturation"],
    "saturation.plots": ["PlotWriter"],
    "saturation.spectrum": ["Saturation"],
    "saturation.tracker": ["SaturationTracker"],
    "saturation.writers": ["ConsoleWriter", "CovarianceWriter", "CsvWriter", "NpzWriter"],
}


@qcore.hookimpl
def qcore_commands() -> list[qcore.CommandEntry]:
    return [qcore.CommandEntry("analyze", "qcore_analyze.command:Analyze", "show which layers lose the accuracy")]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")

"""Plots of saturation, by layer and over training."""

from __future__ import annotations

import html
import os
from collections.abc import Sequence
from statistics import fmean

from plotly.colors import sample_colorscale
from plotly.graph_objects import Figure
from plotly.subplots import make_subplots

import qcore
from qcore_analyze.saturation.spectrum import Saturation
from qcore_analyze.saturation.writers import writable_path

_DASHES = {"train": "solid", "eval": "dash"}


class PlotWriter:
    """One offline HTML file of saturation by layer and over training, with the average. Each period replaces it.

    `figure()` gives the plotly figure.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = writable_path(path)
        #: Saturation by mode, step and layer. The names are escaped, as plotly would read markup in them.
        self._history: dict[str, dict[int, dict[str, float]]] = {}

    def add_records(self, records: Sequence[Saturation], step: int) -> None:
        for record in records:
            period = self._history.setdefault(record.mode, {}).setdefault(int(step), {})
            period[html.escape(record.layer, quote=False)] = record.saturation

    def flush(self) -> None:
        with qcore.FilePlan(force=True).write(self.path) as scratch:
            self.figure().write_html(scratch, include_plotlyjs=True, config={"displaylogo": False})

    def figure(self) -> Figure:
        """The plotly figure, to show in a notebook or to restyle."""
        figure = make_subplots(rows=2, subplot_titles=["By layer", "Over training"], vertical_spacing=0.25)
        for mode, history in self._history.items():
            periods = dict(sorted(history.items()))
            _draw_by_layer(figure, mode, periods)
            _draw_over_training(figure, mode, periods)
        figure.update_xaxes(type="category", row=1)  # a Sequential's names look like numbers
        figure.update_xaxes(title="Step", row=2)
        figure.update_yaxes(title="Saturation (%)", range=[0, 105])
        figure.update_layout(template="plotly_white", height=900, hoverlabel={"namelength": -1})
        return figure


def _draw_by_layer(figure: Figure, mode: str, periods: dict[int, dict[str, float]]) -> None:
    step = max(periods)
    layers, values = list(periods[step]), list(periods[step].values())
    figure.add_bar(x=layers, y=values, name=f"{mode}, step {step}: average {fmean(values):.1f}%", row=1, col=1)


def _draw_over_training(figure: Figure, mode: str, periods: dict[int, dict[str, float]]) -> None:
    def draw(name: str, values: Sequence[float | None], colour: str, width: int) -> None:
        line = {"color": colour, "width": width, "dash": _DASHES[mode]}
        figure.add_scatter(x=list(periods), y=values, name=name, mode="lines+markers", line=line, row=2, col=1)

    draw(f"average of {mode}", [fmean(period.values()) for period in periods.values()], "black", 4)
    layers = list(dict.fromkeys(layer for period in periods.values() for layer in period))
    colours = sample_colorscale("Viridis", [depth / len(layers) for depth in range(len(layers))])
    for layer, colour in zip(layers, colours, strict=True):
        draw(f"{mode}: {layer}", [period.get(layer) for period in periods.values()], colour, 1)

"""Saturation of a graph's layers, in one float sweep."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import qcore
from qcore_analyze.saturation.features import Features, Settings, warning_once
from qcore_analyze.saturation.outputs import last_steps
from qcore_analyze.saturation.spectrum import Saturation

#: Where sequence_lens stands among the inputs of ONNX's recurrent operators.
_LENGTHS = 4


class GraphFeatures:
    """Its method `watch` goes to `Executor.run`. Tables are left out: they multiply nothing."""

    def __init__(
        self, job: qcore.Job, layers: Iterable[qcore.Operation], settings: Settings, notify: Callable[[str], None]
    ) -> None:
        self._layers = {layer.operation: layer for layer in job.executor().layers(layers) if layer.input}
        self._features = {
            operation: Features(layer.name, settings, bool(layer.kernel), notify)
            for operation, layer in self._layers.items()
        }
        self._timesteps = settings.timesteps

    def watch(self, operation: qcore.Operation, inputs: list[Any], outputs: list[Any]) -> None:
        if operation not in self._features or not isinstance(output := outputs[0], Tensor) or not output.ndim:
            return
        layer = self._layers[operation]
        if operation.kind in ("LSTM", "GRU", "RNN"):  # both directions side by side, as a module gives them
            output = (output if operation.attributes.get("layout") else output.permute(2, 0, 1, 3)).flatten(2)
            if self._timesteps == "last":
                output = last_steps(output, inputs[_LENGTHS] if len(inputs) > _LENGTHS else None)
        elif not layer.kernel and layer.layout.output_axis is not None:
            output = output.movedim(layer.layout.output_axis, -1)
        self._features[operation].add(output)

    def results(self) -> list[Saturation]:
        return [record for features in self._features.values() if (record := features.result("eval"))]


def graph_saturation(
    model: Any,
    data: Any,
    threshold: float = 0.99,
    *,
    reduction: str = "channelwise",
    layers: str | Iterable[str] = (),
    max_width: int = 4096,
    timesteps: str = "all",
    covariance: bool = False,
    **settings: Any,
) -> list[Saturation]:
    """The saturation of each layer of any model that qcore reads, as it is, on all the samples.

    `layers` are glob patterns. The other keywords are those of `qcore.quantize`, such as `samples` and `device`.
    """
    chosen = Settings(threshold, reduction, max_width, timesteps, covariance)
    job = qcore.start(model, data, recipe={"extends": "none", "passes": ["fold-constants"]}, **settings)
    job.run_through("prepare")  # a weight behind a Transpose or a Cast is not a constant before
    patterns = [layers] if isinstance(layers, str) else list(layers)
    features = GraphFeatures(job, job.layers(patterns), chosen, warning_once())
    executor = job.executor(quantized=False)
    with torch.no_grad():
        for feed in job.progress(job.samples, "measuring saturation"):
            executor.run(feed, watch=features.watch)
    return features.results()

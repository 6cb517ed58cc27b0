"""Moving difficulty from the input of linear layers into their weights.

The input is divided by a factor for each channel and the weights are multiplied by it. Rounding errors are taken as
independent, so the noise at the output is a sum over channels and no candidate costs a matrix product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qcore.calibration.channels import ChannelMoments, RowDraw
from qcore.execute.layer import Layer
from qcore.execute.padding import real_rows
from qcore.execute.samples import Feed, spread
from qcore.quant.quantizer import Quantizer
from qcore.quant.spec import QuantSpec

#: The formats of a layer's weight and of its input; None is float.
Formats = tuple[QuantSpec | None, QuantSpec | None]

#: The size of a draw from an input's rows, and of one from a weight's outputs.
_ROWS, _COLUMNS = 128, 128
#: Keeps the ratio of two noises finite where nothing is rounded.
_LEAST_NOISE = 1e-30


class InputScaling:
    """The search for a factor on each channel of an input that dense layers share, and the Mul that applies it."""

    def __init__(self, layers: Sequence[Layer], *, dynamic: bool = False) -> None:
        """A `dynamic` range is taken at run time, over the padding too. Only then do the extremes include that."""
        self.layers, self._dynamic = layers, dynamic
        shape = (layers[0].input_channels,)
        #: The moments of all its rows, and of half of them.
        self.whole, self.half = ChannelMoments(shape), ChannelMoments(shape)
        self._drawn, self._batches = RowDraw(_ROWS), 0

    def observe(self, value: Tensor, feed: Feed | None = None) -> None:
        """Take in a batch of the input, as `observe_inputs` shows it."""
        rows, real = value.reshape(-1, value.shape[-1]), real_rows(feed or {}, value)
        if real is not None and real.shape[-1] == 1:
            if self._dynamic:
                self.whole.low = self.whole.low.minimum(rows.amin(0).cpu())
                self.whole.high = self.whole.high.maximum(rows.amax(0).cpu())
            rows = rows[real.expand(*value.shape[:-1], 1).flatten()]
        self.whole.observe(rows)
        self._drawn.observe(rows)
        middle = (len(rows) + 1) // 2
        if len(half := rows[middle:] if self._batches % 2 else rows[:middle]):
            self.half.observe(half)
        self._batches += 1

    def best(self, candidates: Sequence[Tensor], formats: Sequence[Formats], *, centred: bool) -> tuple[int, float]:
        """Which factors leave the least noise in the layers' outputs, and how many dB less than without any.

        `formats` has an entry for each layer. `centred` says that a bias will take the mean of the weights' error.
        """
        noises = self.noises([torch.ones(self.whole.shape), *candidates], formats, centred=centred) + _LEAST_NOISE
        index = int(noises[1:].argmin())
        return index, 10 * float((noises[0] / noises[1 + index]).log10())

    def noises(self, candidates: Sequence[Tensor], formats: Sequence[Formats], *, centred: bool) -> Tensor:
        """For each candidate, the power of the error in one row of all the outputs."""
        power = (self.whole.variance if centred else self.whole.mean_square).float()
        total = torch.zeros(len(candidates), dtype=torch.float64)
        specs = {spec for _, spec in formats if spec}
        rounded = {spec: torch.stack([self._input_noise(factors, spec) for factors in candidates]) for spec in specs}
        for layer, (weight_spec, input_spec) in zip(self.layers, formats, strict=True):
            weight = _drawn_outputs(layer.matrix[0], weight_spec)
            if input_spec:
                total += rounded[input_spec] @ weight.square().sum(1)
            if weight_spec:
                total += torch.stack([_weight_noise(weight, factors, weight_spec) for factors in candidates]) @ power
        return total

    def _input_noise(self, factors: Tensor, spec: QuantSpec) -> Tensor:
        """For each channel, the mean square of the error that rounding the divided input leaves in the undivided."""
        rows, quantizer = self._drawn.rows / factors, Quantizer(spec)
        if spec.granularity != "row":
            # The few rows would understate a range that is taken over a whole batch.
            quantizer.fit(torch.stack([self.whole.low, self.whole.high]).float() / factors)
        # Zero is on every grid, and behind a Relu nearly all values may be zero: 98% in DETR's feed-forward layers.
        errors = _squared_errors(quantizer, rows) * (rows != 0)
        return errors.mean(0) * factors.square()

    def divide(self, factors: Tensor, suffix: str) -> None:
        """Put a Mul before the layers, named after the first of them, and undo it in their weights."""
        first = self.layers[0]
        graph, factors = first.graph, factors.to(first.weight)
        divided = graph.add("Mul", [first.input, 1 / factors], name=f"{first.name}_{suffix}", before=first.operation)
        for layer in self.layers:
            layer.set_weight((layer.weight * layer.per_input(factors)).contiguous())
            graph.set_input(layer.operation, 0, divided.outputs[0])


def _drawn_outputs(weight: Tensor, spec: QuantSpec | None) -> Tensor:
    """Of outputs with scales of their own: those with the largest weights, and a draw that stands for the others."""
    weight = weight.cpu().float()
    if weight.shape[1] <= 2 * _COLUMNS or (spec and spec.granularity == "tensor"):
        return weight
    falling = weight.abs().amax(0).argsort(descending=True, stable=True)
    largest, others = falling[:_COLUMNS], falling[_COLUMNS:]
    drawn = weight[:, others[spread(len(others), _COLUMNS)]] * math.sqrt(len(others) / _COLUMNS)
    return torch.cat([weight[:, largest], drawn], 1)


def _weight_noise(weight: Tensor, factors: Tensor, spec: QuantSpec) -> Tensor:
    """For each input channel, the summed square of the error that rounding leaves in its weights."""
    scaled, spec = weight * factors[:, None], replace(spec, axis=0 if spec.granularity == "block" else 1)
    return _squared_errors(Quantizer(spec).fit(scaled), scaled).sum(1) / factors.square()


def _squared_errors(quantizer: Quantizer, values: Tensor) -> Tensor:
    """On an even grid, a twelfth of the step squared.

    A coarse step that rounds most values to zero errs by less than that, but always the same way, which harms more.
    """
    if quantizer.spec.format.uniform and quantizer.scale is not None:
        return (quantizer.grid(values)[0].square() / 12).expand_as(values)
    return (quantizer(values) - values).square_()
